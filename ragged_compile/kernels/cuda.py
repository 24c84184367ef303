"""All that the package asks of CUDA itself. Tests put a simulator here, so this is all that only a GPU can run."""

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


class Gpu:
    """One device: its graphs' shared memory pool, and the turns that calls take at using it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.name = device, torch.cuda.get_device_name(device)
        self.capability = torch.cuda.get_device_capability(device)
        self.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self._lock = threading.RLock()
        self._last_stream: Any = None
        self._capture_stream: Any = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Shared memory is used by one thread at a time, and after the last user's stream is done with it."""
        with self._lock, self.current():
            if not self.is_capturing():
                stream = torch.cuda.current_stream()
                if self._last_stream is not None and stream != self._last_stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    def fence(self) -> Callable[[], None]:
        """Returns a function that waits on the host for the work queued so far."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def launch(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Launches a kernel that torch's dispatcher doesn't see."""
        with self.current():
            kernel(*args, **kwargs)

    def capture(self, function: Callable[[], Sequence[Tensor]]) -> tuple[Replay, Sequence[Tensor]]:
        """Warms `function` up, and captures it. The results lie in the pool, and hold nothing until a replay."""
        # Not on the capture stream: cuBLAS would put that stream's workspace outside the pool, and torch
        # frees such workspaces while graphs still hold their address.
        function()
        sibling = next(iter(self._graphs), None)  # a pool dies with its last graph
        pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
        if not sibling:  # torch hands streams out in rotation, and servers rarely ask for this priority
            self._capture_stream = torch.cuda.Stream(self.device, priority=-1)
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        torch.cuda.current_stream().synchronize()
        gc.disable()  # freeing another graph during a capture is illegal
        try:
            with torch.cuda.stream(self._capture_stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    results = function()
                finally:
                    graph.capture_end()
        except Exception:
            _compat.abandon_capture(self.device, pool)
            self._graphs.clear()  # later captures start on a new pool and stream
            raise
        finally:
            if collecting:
                gc.enable()
        self._graphs.add(graph)
        return graph.replay, results


_creating = threading.Lock()
_cuda_gpu = functools.cache(Gpu)


def of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    with _creating:
        return _cuda_gpu(device)
