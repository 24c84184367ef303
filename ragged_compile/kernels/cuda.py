"""What the package asks of a CUDA device: captures, streams, timings and reads."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat

Replay = Callable[[], None]
_IDLE = contextlib.nullcontext()
_capture_lock = threading.RLock()  # Only one capture may run at a time, on any device.


class Gpu:
    """One CUDA device, with the memory pool that its graphs share and the lock by which calls take turns at it."""

    # A full graph has room for at least this many segments. About one wave of idle blocks costs next to nothing.
    least_segments = 64

    def __init__(self, device: torch.device) -> None:
        self.device, self.name = device, torch.cuda.get_device_name(device)
        self.capability = torch.cuda.get_device_capability(device)
        self.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        # This many half-precision multiplications fit into the wait for one read, which is reckoned at 25 us.
        self.work_of_a_read = 40_000_000 * self.multiprocessors
        self.tenants: weakref.WeakSet[Any] = weakref.WeakSet()  # These objects have graphs in the pool.
        self._turn, self._mailboxes = _Turn(self), list[Tensor]()
        self._capture_stream: Any = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which this is the current device."""
        return _IDLE if _compat.current_device() == self.device.index else torch.cuda.device(self.device)

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which the caller has the device's shared memory to itself.

        One thread holds it at a time, and that thread's stream first waits for the last holder's.
        """
        return self._turn

    def fence(self) -> Callable[[], None]:
        """Returns a function that waits on the host for the work queued so far."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def seconds(self, function: Callable[[], Any], repeats: int = 5) -> float:
        """Returns the device's time for one call of `function`.

        The launches queue up behind a spinning kernel, so the host's time doesn't count.
        """
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with self.current():
            _compat.spin(400_000 * repeats)
            start.record()
            for _ in range(repeats):
                function()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / repeats

    def holds(self, condition: Tensor) -> bool:
        """Reads the verdict of a comparison of kernels' results. A stand-in GPU with no real values overrides this."""
        return bool(condition)

    def mailbox(self, *shape: int) -> Tensor:
        """Returns pinned integers on the host that a kernel can write, so that reading them takes no copy."""
        # It is never freed, as torch can't know that a queued kernel will write to it.
        self._mailboxes.append(mailbox := torch.zeros(shape, dtype=torch.int32, device="cpu").pin_memory())
        return mailbox

    def read(self, mailbox: Tensor) -> Any:
        """Waits for the kernels of the latest turn, and returns a mailbox's contents as lists."""
        self._turn.stream.synchronize()
        return mailbox.tolist()

    def launch(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Launches a kernel that torch's dispatcher doesn't see."""
        with self.current():
            return kernel(*args, **kwargs)

    def capture(self, function: Callable[[], Sequence[Tensor]]) -> tuple[Replay, Sequence[Tensor]]:
        """Warms `function` up, and captures it. The results lie in the pool, and hold nothing until a replay."""
        # The warm-up avoids the capture stream: cuBLAS would put that stream's workspace outside the pool, and torch
        # frees such workspaces while graphs still hold their address.
        function()
        sibling = next(iter(self._graphs), None)  # A pool dies with its last graph.
        pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
        if not sibling:  # torch hands streams out in rotation, and servers rarely ask for this priority.
            self._capture_stream = torch.cuda.Stream(self.device, priority=-1)
        with _capture_lock, _compat.holding_device_syncs(_capture_lock), _without_collection():
            torch.cuda.current_stream().synchronize()
            try:
                graph, results = self._captured(function, pool)
            except Exception:
                _compat.abandon_capture(self.device, pool)
                self._graphs.clear()  # Later captures start on a new pool and stream.
                raise
        self._graphs.add(graph)
        return graph.replay, results

    def _captured(self, function: Callable[[], Sequence[Tensor]], pool: Any) -> tuple[Any, Sequence[Tensor]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            with _compat.sparing_the_generator(self.device):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return graph, function()
            finally:
                graph.capture_end()

    def pool_bytes(self) -> int:
        if torch.cuda.get_allocator_backend() != "native":  # The asynchronous allocator has no snapshots.
            return 0
        pools = {tuple(graph.pool()) for graph in self._graphs}
        return sum(part["total_size"] for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] in pools)

    def renew_pool(self) -> None:
        """Gives the pool's memory back to the device. Its tenants must have dropped their graphs first."""
        self._graphs.clear()
        with _capture_lock:
            torch.cuda.empty_cache()


class _Turn:
    """The context that `Gpu.turn` returns. Every call enters it, so it is a class, which is faster than a generator."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock, self._contexts = gpu, threading.RLock(), list[Any]()
        self.stream: Any = None  # It is the stream of the latest turn.
        self._stream_id: int | None = None

    def __enter__(self) -> None:
        context = self._gpu.current()
        context.__enter__()
        self._lock.acquire()
        self._contexts.append(context)
        if (stream_id := _compat.current_stream_id(self._gpu.device)) != self._stream_id:
            try:
                self._follow(stream_id)
            except BaseException:
                self.__exit__()
                raise

    def _follow(self, stream_id: int) -> None:
        """Makes the current stream wait for the last turn's, unless a graph is being captured."""
        if not self._gpu.is_capturing():
            stream = torch.cuda.current_stream()
            if self.stream is not None:
                stream.wait_stream(self.stream)
            self.stream, self._stream_id = stream, stream_id

    def __exit__(self, *error: object) -> None:
        context = self._contexts.pop()
        self._lock.release()
        context.__exit__(None, None, None)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pauses the garbage collector, which might free another graph. That is illegal during a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


_creating = threading.Lock()
_cuda_gpu = functools.cache(Gpu)


def is_rocm() -> bool:
    """Tells whether torch's "cuda" devices are AMD's. Their capabilities look like NVIDIA's, but mean other things."""
    return torch.version.hip is not None


def of(device: torch.device) -> Gpu | None:
    """Returns the one `Gpu` of a CUDA device, or None for any other device."""
    if device.type != "cuda":
        return None
    with _creating:
        return _cuda_gpu(device)
