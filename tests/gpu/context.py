"""What the checks run on: the GPU, or its rehearsal on the CPU's simulator."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import pytest
import torch

from ragged_compile.kernels import cuda
from ragged_compile.kernels.triton_support import interpreting
from tests.support import simulator, standins

REHEARSAL = interpreting()  # `make gpu-check` alone turns Triton's interpreter off


class Context:
    rehearsal = REHEARSAL

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.rehearsal else torch.device("cuda", torch.cuda.current_device())

    @property
    def compiler(self) -> str:
        return "eager" if self.rehearsal else "inductor"  # the simulator can't see Inductor's kernels

    @property
    def gpu(self) -> Any:
        return cuda.of(self.device)

    def on_device(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def synchronize(self) -> None:
        if not self.rehearsal:
            torch.cuda.synchronize()

    def new_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.rehearsal else torch.cuda.stream(torch.cuda.Stream())

    def capture_as_user(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        if self.rehearsal:
            return self.gpu.capture_as_user(function)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function()
        return graph.replay, result

    @contextlib.contextmanager
    def entered(self, times: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.rehearsal:
                stack.enter_context(simulator.installed())
                stack.enter_context(standins.library_kernels())
            if not times:  # or every call of the checks' small models would count as too small
                stack.enter_context(mock.patch.object(self.gpu, "work_of_a_read", 0))
            yield

    def flashinfer(self) -> contextlib.AbstractContextManager[Any]:
        pytest.importorskip("flashinfer", exc_type=ImportError)
        return standins.flashinfer(self.gpu) if self.rehearsal else contextlib.nullcontext()
