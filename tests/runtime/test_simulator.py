"""The simulator catches the faults that a GPU would let through, in small cases and in a sabotaged runner."""

import pytest
import torch

import ragged_compile
from ragged_compile.kernels.attention.static_plan import StaticPlan
from ragged_compile.ops import attention, unpack
from ragged_compile.runtime.cuda.stretch import Stretch
from tests.support.checks import compiled_copy, run_both
from tests.support.models import Encoder, batch_of, batches, keep_of
from tests.support.plans import padding
from tests.support.simulator import CaptureError


def test_a_capture_computes_nothing_and_a_replay_runs_no_python(gpu):
    x, total, factor = torch.ones(3), torch.zeros(3), [2]

    def function():
        total.add_(x)
        return x * factor[0]

    replay, result = gpu.capture_as_user(function)
    assert result.isnan().all() and not total.any()
    x.fill_(5)
    factor[0] = 100
    replay()
    assert result.tolist() == [10] * 3 and total.tolist() == [5] * 3


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: x.sum().item(), lambda x: x.tolist(), lambda x: bool(x[0]), lambda x: x.nonzero()),
        *(lambda x: x[x > 0], lambda x: x + torch.tensor([1.0]), lambda x: padding([2]).plan()),
    ],
)
def test_host_work_is_refused(gpu, function):
    x = torch.ones(3)
    with pytest.raises(CaptureError, match="host"):
        gpu.capture_as_user(lambda: function(x))


def test_a_moved_buffer_is_caught(gpu):
    weight = torch.nn.Parameter(torch.ones(3))
    replay, _ = gpu.capture_as_user(lambda: weight * 2)
    weight.data = torch.ones(3)
    with pytest.raises(CaptureError, match="freed or moved"):
        replay()


def test_a_runner_that_ignored_moved_weights_would_be_caught(gpu, monkeypatch):
    recordings = {}
    monkeypatch.setattr(Stretch, "recordings_for", lambda self, values: recordings)
    model, batch = compiled_copy(Encoder(), kernel="torch", strict=True), batches()[0]
    model(**batch)
    model.token.weight.data = model.token.weight.data.clone()
    with pytest.raises(ragged_compile.NotPackedError, match="freed or moved"):
        model(**batch)


def test_a_runner_that_kept_a_stale_plan_would_be_caught(gpu, monkeypatch):
    eager = Encoder(heads=1).half()
    model = compiled_copy(eager, kernel="flash", max_segments=2)
    first, second = (batch_of(keep_of(lengths)) for lengths in ([9, 3], [3, 9]))
    run_both(eager, model, [first], tolerance=2e-2)
    monkeypatch.setattr(StaticPlan, "load", lambda self, table, header: setattr(self, "_fresh", True))
    with pytest.raises(AssertionError, match="is off by"):
        run_both(eager, model, [second], tolerance=2e-2)


def test_a_captured_plan_that_is_not_static_is_caught(gpu):
    case = padding([5, 3])
    operands, plan = case.operands(dtype=torch.float16), [*case.plan()]
    flash = torch.ops.aten._flash_attention_forward
    offsets = attention.Plan.of(*plan).device_offsets
    replay, _ = gpu.capture_as_user(lambda: flash(*operands, *offsets, 5, 5, 0.0, False, False, scale=0.1))
    plan, offsets = [*padding([3, 5]).plan()], None
    with pytest.raises(CaptureError, match="freed or moved"):
        replay()


def test_an_output_that_aliased_the_pool_would_be_caught(gpu, monkeypatch):
    def aliasing(packed, rows, unneeded, places, shape, order):
        return packed[: rows.count].view(shape)

    monkeypatch.setattr(unpack, "unpack", aliasing)
    eager, nothing_padded = Encoder(), [batch_of(keep_of([5, 5]))]
    run_both(eager, compiled_copy(eager, kernel="torch", cudagraphs="off"), nothing_padded)
    with pytest.raises(AssertionError, match="is off by nan"):
        run_both(eager, compiled_copy(eager, kernel="torch"), nothing_padded)


def test_a_replay_outside_a_turn_is_caught(gpu):
    x = torch.ones(3)
    replay, _ = gpu.capture(lambda: [x * 2])
    with pytest.raises(CaptureError, match="interleave"):
        replay()
