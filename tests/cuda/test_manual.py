"""The code of the GPU's page runs."""

import pytest
import transformers

from tests.models.test_examples import first_layer_of
from tests.null_gpu import device
from tests.support.manual import ROOT, run_code_of


@pytest.mark.slow
def test_the_page_runs(gpu, monkeypatch):
    if gpu.capability < (8, 0):
        pytest.skip("its AttentionState is in bf16")
    load, gpu.tokens = transformers.PreTrainedModel.from_pretrained.__func__, 17
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(first_layer_of(load)))
    with device.Values():
        run_code_of(ROOT / "docs/gpu.md")
