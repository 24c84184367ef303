"""The manual's code runs, and its links lead somewhere. `tests/cuda/` runs the code of the GPU's page."""

import re

import pytest
import torch
import transformers

from tests.models.test_examples import first_layer_of
from tests.support.manual import PAGES, run_code_of

WITH_CODE = [page for page in PAGES if page.parent.name == "docs" and "```python\n" in page.read_text()]


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors_of(path)), f"{target}#{anchor}"


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*pad-rows-read:ragged_compile.FallbackWarning")
@pytest.mark.parametrize("page", [page for page in WITH_CODE if page.stem != "gpu"], ids=lambda page: page.name)
def test_code(page, monkeypatch, tmp_path):
    load = transformers.PreTrainedModel.from_pretrained.__func__
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(first_layer_of(load)))
    monkeypatch.chdir(tmp_path)
    with torch.enable_grad():
        run_code_of(page)
