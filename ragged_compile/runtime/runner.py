"""Runs a program on one call, in the first way that serves it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from ragged_compile.core import running
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels import cuda
from ragged_compile.ops.select import Selection, Tally
from ragged_compile.program import Program
from ragged_compile.runtime.cpu.native_layers import with_native_layers
from ragged_compile.runtime.cpu.shared_prefix import run_sharing_prefixes
from ragged_compile.runtime.cuda.graphs import CudaGraphs, why_no_graphs
from ragged_compile.runtime.steps import BoundProgram
from ragged_compile.runtime.ways import InOrder, ProgramCall, Way


class Outcome(NamedTuple):
    """The results of one run of a program, and the name of the way that ran it."""

    outputs: tuple[Any, ...]
    selection: Selection | Tally  # It tells the rows that the outputs were computed on.
    way: str
    passed_over: dict[str, str]  # It says why each earlier way didn't serve.


class Runner:
    """A program with the ordered list of ways to run it."""

    def __init__(
        self,
        program: Program,
        options: Options,
        show: Callable[[str, fx.GraphModule], None] = lambda label, module: None,
        work_per_token: int = 0,
    ) -> None:
        """`show` is given each module that will run, for a debugger. `work_per_token` counts multiplications."""
        self.program, self.bound = program, BoundProgram(program, options.compiler, show)
        self.gpus = list(filter(None, map(cuda.of, {space.device for space in program.selector.spaces})))
        no_graphs = why_no_graphs(self.bound, options)
        self.graphs = None if no_graphs else CudaGraphs(self.bound, options, work_per_token)
        self._shortfall = None
        if program.why_no_capture and options.cudagraphs in ("piecewise", "full"):
            self._shortfall = Remark(Reason.NO_CUDA_GRAPH, program.why_no_capture)
        may_share = any(space.inputs for space in program.selector.spaces)
        joined = list(with_native_layers(self.bound.body, program.specs))
        is_native = len(joined) < len(self.bound.body)
        # The best comes first. A clause stands in place of a way that can never serve this program.
        self._ways: dict[str, Way | str] = {
            "lean call": self.graphs.lean if self.graphs else no_graphs,
            "shared prefix": run_sharing_prefixes if may_share else "it needs causal attention, inferring on a CPU",
            "CUDA graphs": self.graphs or no_graphs,
            "native layers": InOrder(joined) if is_native else "no two steps in a row have C++ kernels",
            "plain steps": InOrder(self.bound.body),
        }

    def __call__(self, arguments: Sequence[Any], admit: Callable[[Selection], None] | None = None) -> Outcome:
        call, passed_over = ProgramCall(self.bound, arguments, admit), dict[str, str]()
        for name, way in self._ways.items():
            if not isinstance(results := way if isinstance(way, str) else way(call), str):
                if self._shortfall:
                    running.report(self._shortfall)
                return Outcome(*results, name, passed_over)
            passed_over[name] = results
        raise AssertionError("plain steps serve every call")

    def call_in_detail(self, arguments: Sequence[Any], admit: Callable[[Selection], None] | None = None) -> Outcome:
        """Runs a call for a tool, which needs a whole `Selection` even where the rows were found on the device."""
        if not self.graphs:
            return self(arguments, admit)
        _, on_host = self.bound.select(arguments)  # This comes first, as the call may write to its arguments.
        if isinstance((outcome := self(arguments, admit)).selection, Selection):
            return outcome
        self.graphs.round_up(on_host)
        return outcome._replace(selection=on_host)
