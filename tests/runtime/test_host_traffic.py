"""What a call asks of the host: one read from the device, little Python, and orderly use of streams."""

import collections
import contextlib
import sys
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ragged_compile import _compat
from ragged_compile.kernels.cuda import Gpu
from ragged_compile.ops import host_transfer
from ragged_compile.runtime.cuda import capture
from tests.passes.test_masks import BY_VALUE, SYMBOLIC
from tests.support import simulator
from tests.support.checks import compiled_copy
from tests.support.models import DECODER, ENCODER, Encoder, TwoTowers, batches, stock, tower_batch


class DeviceTracker(TorchDispatchMode):
    """Treats the inputs, and all that is computed from them, as device memory, and notes each read of it."""

    def __init__(self, inputs):
        super().__init__()
        self.on_device = {tensor.untyped_storage().data_ptr(): tensor for tensor in inputs}
        self.reads = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.on_device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if any(map(self.holds, simulator.tensors_in(args))):
            self.reads += [op] * (simulator.reads_back(op, args) or op.overloadpacket is torch.ops.ragged.plan)
            self.on_device |= {t.untyped_storage().data_ptr(): t for t in simulator.tensors_in(result)}
        return result

    def download(self, tensor):
        self.reads.append("download")
        with _disable_current_modes():
            return tensor.clone()


class PythonReads(TorchFunctionMode):
    def __init__(self, tracker):
        self.tracker = tracker

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in simulator.PYTHON_READS and self.tracker.holds(args[0]):
            self.tracker.reads.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (lambda: stock("bert", **ENCODER), batches("left")[0]),
        (lambda: stock("llama", "AutoModelForSequenceClassification", **DECODER), batches()[0]),
        (lambda: Encoder(mask=SYMBOLIC["minus-10000-from-integers"]), batches()[0]),
        (lambda: Encoder(mask=BY_VALUE["prefix-lm"]), batches()[0]),
        (TwoTowers, tower_batch([3, 5], [9, 2])),
    ],
)
def test_one_read_from_the_device_per_call(build, batch, monkeypatch):
    from ragged_compile.runtime.runner import Runner

    tracker, call = DeviceTracker(batch.values()), Runner.__call__

    def tracked(self, *given):
        with tracker, PythonReads(tracker):
            return call(self, *given)

    monkeypatch.setattr(Runner, "__call__", tracked)
    monkeypatch.setattr(host_transfer, "on_host", lambda tensor: not tracker.holds(tensor))
    monkeypatch.setattr(host_transfer, "download", tracker.download)
    compiled_copy(build(), strict=True)(**batch)
    assert tracker.reads == ["download"]


@pytest.mark.parametrize(("options", "per_layer"), [({}, {"launch": 1, "attend": 1}), ({"max_segments": 4}, {})])
def test_a_layer_costs_one_replay_and_one_run(gpu, options, per_layer):
    def calls_into(layers):
        model, batch, counts = (
            compiled_copy(Encoder(layers=layers).half(), kernel="flash", **options),
            batches()[0],
            collections.Counter(),
        )
        model(**batch)

        def count(frame, event, argument):
            code = frame.f_code
            if event == "call" and (code is capture.Replayer.launch.__code__ or code.co_name in ("attend", "forward")):
                counts[code.co_name] += 1

        sys.setprofile(count)
        try:
            model(**batch)
        finally:
            sys.setprofile(None)
        return counts

    assert calls_into(3) - calls_into(2) == per_layer


@pytest.fixture
def cuda(monkeypatch):
    """A mock of torch.cuda that logs its calls in order, for the few lines that only a GPU can run."""
    cuda = mock.MagicMock()
    cuda.is_current_stream_capturing.return_value = False
    cuda.device.side_effect = cuda.stream.side_effect = lambda _: contextlib.nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(_compat, "current_device", lambda: 0)
    monkeypatch.setattr(_compat, "abandon_capture", cuda.abandon_capture)  # A CUDA build's own refuses a mock.
    monkeypatch.setattr(_compat, "current_stream_id", lambda device: id(cuda.current_stream.return_value))
    return cuda


def test_a_turn_on_another_stream_waits_for_the_last_one(cuda):
    device, first, second = Gpu(torch.device("cuda", 0)), mock.Mock(), mock.Mock()
    for stream in (first, first, second):
        cuda.current_stream.return_value = stream
        with device.turn():
            pass
    first.wait_stream.assert_not_called()
    second.wait_stream.assert_called_once_with(first)


def test_captures_share_a_pool_and_always_end(cuda):
    device, graph = Gpu(torch.device("cuda", 0)), cuda.CUDAGraph.return_value
    device.capture(cuda.function)
    steps = [name.rpartition(".")[2] for name, *_ in cuda.mock_calls if "__" not in name]
    order = [step for step in steps if step in ("function", "stream", "capture_begin", "capture_end")]
    assert order == ["function", "stream", "capture_begin", "function", "capture_end"]
    with pytest.raises(KeyError):
        device.capture(mock.Mock(side_effect=[None, KeyError()]))
    assert graph.capture_begin.call_args.args == (graph.pool.return_value,)
    assert graph.capture_end.call_count == 2
    device.capture(cuda.function)
    assert graph.capture_begin.call_args.args == (cuda.graph_pool_handle.return_value,)
