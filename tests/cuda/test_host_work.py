"""What a warm call asks of the device."""

import pytest
import torch

import ragged_compile
from tests.cuda.support import batch, call, on_gpu, warm_call
from tests.null_gpu import device
from tests.support.models import DECODER, ENCODER, Encoder, stock

ONE_LAYER = dict(num_hidden_layers=1)
HALF = torch.tensor(0.5)


def products(trace):
    return sum(event.endswith("gemm") for event in trace.captured)


@pytest.mark.parametrize(
    "family, settings, launches, layers",
    [pytest.param("bert", ENCODER, 7, 4, marks=pytest.mark.slow), ("qwen3", DECODER | dict(use_cache=False), 5, 5)],
)
@pytest.mark.parametrize("pad_rows", ["auto", "zero"])
def test_a_call_is_one_replay_one_sync_and_a_few_launches_at_any_shape(
    gpu, family, settings, launches, layers, pad_rows
):
    model = on_gpu(stock(family, **settings | ONE_LAYER), torch.bfloat16, compiler="inductor", pad_rows=pad_rows)
    copies = 2 + len(list(model.buffers())) if pad_rows == "auto" else 0  # A partial output keeps its call's inputs.
    call(gpu, model, batch([20, 9, 7]))
    for given in batch([20, 9, 7]), batch([11, 8, 5, 9, 3], 17):
        trace = call(gpu, model, given)
        assert (len(trace.replays), len(trace.syncs)) == (1, 1) and len(trace.launches) <= launches + copies, trace
    assert products(trace) == layers and not any(
        "captured copy" in event or "clone" in event for event in trace.captured
    )
    assert ragged_compile.stats(model).captures == 1


def test_a_small_call_never_waits(gpu):
    gpu.work_of_a_read = 10**9
    model = on_gpu(Encoder(layers=1), torch.float16)
    trace = warm_call(gpu, model, batch([9, 3]))
    assert (len(trace.replays), trace.syncs) == (1, [])


@pytest.mark.parametrize("mode", ["auto", "piecewise"])
def test_a_scalar_on_the_host_costs_no_sync(gpu, mode):
    model = on_gpu(Encoder(between=lambda x, keep: x * HALF * torch.tensor(2.0)), torch.float16, cudagraphs=mode)
    assert len(warm_call(gpu, model, batch([9, 3])).syncs) == 1


def test_a_pinned_input_is_copied_before_the_call_returns(gpu):
    gpu.work_of_a_read, scale = 10**9, torch.ones(32).pin_memory()
    model = on_gpu(Encoder(between=lambda x, keep: x * scale.to(x.device, x.dtype), layers=1), torch.float16)
    warm_call(gpu, model, batch([9, 3]))
    assert ragged_compile.stats(model).packed_calls == 2  # by uncompiled steps, which copy it on the host first


@pytest.mark.parametrize(
    "family, settings",
    [
        ("mpnet", {}),
        pytest.param("deberta-v2", dict(relative_attention=True, pos_att_type=["p2c", "c2p"]), marks=pytest.mark.slow),
    ],
)
def test_a_bias_that_is_made_on_the_host_costs_only_the_sync_that_checks_it(gpu, family, settings):
    model = on_gpu(stock(family, **ENCODER | ONE_LAYER | settings), torch.float16)
    trace = warm_call(gpu, model, batch([9, 3]))
    assert len(trace.syncs) == 2 and trace.replays  # One reads the mask, and one sees that the bias hides no row.


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float32, torch.bfloat16))],
)
def test_experts_are_captured(gpu, dtype):
    model = on_gpu(stock("mixtral", **DECODER | ONE_LAYER, num_local_experts=4), dtype)
    trace = warm_call(gpu, model, batch([9, 3]), use_cache=False)
    assert (len(trace.replays), len(trace.syncs)) == (1, 1)


def test_flash_writes_its_result_in_place(gpu):
    model = on_gpu(Encoder(layers=1), torch.float16, kernel="flash")
    trace = warm_call(gpu, model, batch([9, 7]))
    (at,) = (at for at, event in enumerate(trace) if "flash_fwd" in event)
    assert torch.__version__ < "2.13" or (trace[at - 1].startswith("captured") and trace[at + 1] == "replay")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["flash", "triton"])
def test_a_training_step_launches(gpu, kernel):
    model = on_gpu(Encoder(head=lambda x, keep: x[:, 0], heads=2), torch.float16, kernel=kernel)
    with torch.enable_grad(), device.Values(), device.traced() as trace:
        model(**batch([40, 3, 17])).sum().backward()
    assert any({"flash": "flash_bwd", "triton": "attention_backward"}[kernel] in event for event in trace)
