"""What a part runs on: the GPU, or its rehearsal on the CPU."""

import contextlib
import dataclasses
import json
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import ragged_compile
from ragged_compile.kernels import cuda
from tests.support import simulator, standins


class Skipped(Exception):
    pass


@dataclasses.dataclass
class Context:
    part: str
    rehearsal: bool
    results: Path

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.rehearsal else torch.device("cuda", torch.cuda.current_device())

    @property
    def compiler(self) -> str:
        return "eager" if self.rehearsal else "inductor"  # the simulator can't see Inductor's kernels

    @property
    def gpu(self) -> Any:
        return cuda.of(self.device)

    def record(self, name: str, status: str, detail: str = "") -> None:
        append_result(self.results, self.part, name, status, detail)

    def check(self, name: str, function: Callable[..., str | None], *args: Any, **kwargs: Any) -> None:
        """Runs one check, which may return figures. Any fallback warning fails it."""
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("error", ragged_compile.FallbackWarning)
                figures = function(*args, **kwargs)
            self.synchronize()
        except Skipped as why:
            self.record(name, "skipped", str(why))
        except Exception:
            self.record(name, "failed", traceback.format_exc(limit=-4))
        else:
            self.record(name, "passed", figures or "")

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
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.rehearsal:
                stack.enter_context(simulator.installed())
                stack.enter_context(standins.varlen_flash())
            yield

    def flashinfer(self) -> contextlib.AbstractContextManager[Any]:
        try:
            import flashinfer  # noqa: F401
        except ImportError as error:
            raise Skipped(f"FlashInfer can't be imported ({error})") from error
        return standins.flashinfer(self.gpu) if self.rehearsal else contextlib.nullcontext()


def append_result(path: Path, part: str, name: str, status: str, detail: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps({"part": part, "name": name, "status": status, "detail": detail}), file=file)
    print(f"{status:8}{part}: {name}  {detail.strip().splitlines()[-1] if detail else ''}", flush=True)
