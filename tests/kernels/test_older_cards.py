"""Cards with neither Triton nor flash attention, on the stand-in for torch's memory-efficient kernel."""

import pytest
import torch

import ragged_compile
from ragged_compile import FallbackWarning, NotPackedError
from ragged_compile.kernels.attention import oracle
from tests.support.checks import check_packs, check_trains, compiled_copy, run_both
from tests.support.models import Encoder, batches, causal
from tests.support.plans import CASES, SEGMENT_CASES, check_backward, check_kernel, check_nan_stays_in_its_sequence


@pytest.fixture(autouse=True)
def t4(gpu):
    gpu.capability = (7, 5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", [*SEGMENT_CASES, "window"])
def test_every_layout_forward_and_backward(name, dtype):
    check_kernel("efficient", CASES[name], dtype, head_dim=20, value_dim=36)
    check_backward("efficient", CASES[name], dtype, head_dim=20)


def test_nan_stays_in_its_sequence():
    check_nan_stays_in_its_sequence("efficient", torch.float16)


def test_a_model_packs_under_piecewise_graphs():
    model = check_packs(Encoder().half(), batches(), share=1, tolerance=2e-2, token_buckets=[16, 24, 32, 48, 64])
    assert ragged_compile.stats(model).replays
    assert "kernel: efficient" in str(ragged_compile.explain(model, **batches()[0]))


def test_a_model_trains():
    check_trains(Encoder(causal, head=lambda x, keep: (x * keep[..., None]).square().mean()), batches(), share=0.8)


@pytest.mark.parametrize("why", ["bf16", "ROCm"])
def test_a_model_that_only_the_slow_loop_could_serve_runs_padded_and_says_why(monkeypatch, why):
    monkeypatch.setattr(torch.version, "hip", "7.0" if why == "ROCm" else None)
    eager = Encoder().to(torch.bfloat16 if why == "bf16" else torch.float16)
    model = compiled_copy(eager)
    with pytest.warns(FallbackWarning, match="no-kernel.*sm_80"):
        run_both(eager, model, batches()[:1], real=None, tolerance=0)
    with monkeypatch.context() as later:
        later.delattr(oracle, "attend_segment")  # Later calls don't try again.
        run_both(eager, model, batches()[1:], real=None, tolerance=0)
    stats = ragged_compile.stats(model)
    assert (stats.packed_calls, stats.fallbacks) == (0, {"no-kernel": 3})
    with pytest.raises(NotPackedError, match="no-kernel"):
        compiled_copy(eager, strict=True)(**batches()[0])
