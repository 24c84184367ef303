"""Runs one call: select, dispatch, then the program's body, under CUDA graphs where it can."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx

from ragged_compile import _compat
from ragged_compile.core import stats
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels import cuda
from ragged_compile.ops.select import Selection
from ragged_compile.program import Kind, Program
from ragged_compile.runtime.checkpoints import Checkpointed
from ragged_compile.runtime.steps import BoundStep, StepMaker, run_steps
from ragged_compile.runtime.strategies.base import Strategy, StretchCall
from ragged_compile.runtime.strategies.eager import Eager
from ragged_compile.runtime.strategies.full import Full
from ragged_compile.runtime.strategies.piecewise import Piecewise
from ragged_compile.runtime.strategies.stretch import Stretch

STRATEGIES: tuple[Strategy, ...] = (Full(), Piecewise(), Eager())  # the best first


def _usable(call: StretchCall) -> Iterator[tuple[Strategy, Sequence[BoundStep]]]:
    """Steps down the strategies. Each is prepared only when it is asked for."""
    for strategy in STRATEGIES:
        if strategy.refusal(call) is None:
            if isinstance(steps := strategy.prepare(call), Remark):
                stats.report(steps)
            else:
                yield strategy, steps


def _with_stretches(
    program: Program, body: list[BoundStep], gpu: cuda.Gpu, largest_bucket: int
) -> list[list[BoundStep] | Stretch]:
    by_row_set = itertools.groupby(body, lambda step: None if step.kind is Kind.EAGER else step.row_set)
    groups = [(row_set, list(steps)) for row_set, steps in by_row_set]
    parts: list[list[BoundStep] | Stretch] = []
    read_later: set[int] = set()
    read_after_next: set[int] = set()
    for row_set, steps in reversed(groups):
        parts.append(steps if row_set is None else Stretch(program, steps, gpu, largest_bucket, read_after_next))
        read_later |= {slot for step in steps for slot in step.inputs}
        if row_set is not None:
            read_after_next = set(read_later)
    return parts[::-1]


class Runner:
    def __init__(
        self,
        program: Program,
        options: Options,
        show: Callable[[str, fx.GraphModule], None] = lambda label, module: None,
    ) -> None:
        """`show` is given each module that will run, for a debugger."""
        self.program, self._buckets, no_graphs = program, options.token_buckets, program.why_no_capture
        maker = StepMaker(program, options.compiler, show)
        self.steps = [maker.bind(number, step) for number, step in enumerate((*program.head, *program.body))]
        self._head, body = self.steps[: len(program.head)], self.steps[len(program.head) :]
        devices = {spec.device for spec in program.specs.values()}
        computes = any(step.piece and step.piece.computes for step in body)
        captures = computes and not no_graphs and options.cudagraphs != "off" and len(devices) == 1
        self._gpu = cuda.of(devices.pop()) if captures else None
        self._parts = _with_stretches(program, body, self._gpu, self._buckets[-1]) if self._gpu else [body]
        self._plain = Checkpointed(body)
        self._max_segments = options.max_segments if options.cudagraphs in ("auto", "full") else None
        self._shortfall = None
        if no_graphs and options.cudagraphs in ("piecewise", "full"):
            self._shortfall = Remark(Reason.NO_CUDA_GRAPH, no_graphs)
        elif options.cudagraphs == "full" and options.max_segments is None:
            self._shortfall = Remark(Reason.NO_SEGMENT_BOUND, "a full graph needs a segment bound, so it ran piecewise")

    def __call__(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], Selection]:
        """The graph's outputs, and the row sets that they were computed on."""
        values, selection = self.select(arguments)
        if self._shortfall:
            stats.report(self._shortfall)
        if selection.shares_prefixes:
            values = self._run_sharing(values, selection)
        elif self._gpu is None:
            self._plain.run(values, selection.sizes)
        else:
            self.dispatch(selection)
            with self._gpu.turn():  # until the last unpack has read the pool
                for part in self._parts:
                    if isinstance(part, Stretch):
                        stretch_call = StretchCall(part, values, selection)
                        strategy, steps = next(_usable(stretch_call))
                        strategy.run(stretch_call, steps)
                    else:
                        run_steps(part, values, selection.sizes)
        return tuple([values[slot] for slot in self.program.outputs]), selection

    def _run_sharing(self, values: list[Any], selection: Selection) -> list[Any]:
        """A zero weight doesn't cancel NaN, so a later token's can reach a shared row, and then other sequences."""
        start, body = list(values), self.steps[len(self._head) :]
        for step in body:
            results = step.compute(values, selection.sizes)
            if step.run and results[0].sum().isnan():
                selection.stop_sharing()
                run_steps(body, start, selection.sizes)
                return start
            step.finish(values, results)
        return values

    def select(self, arguments: Sequence[Any]) -> tuple[list[Any], Selection]:
        """Nothing has been written yet, so the call may still run padded instead."""
        values = [*arguments, *self.program.initial]
        run_steps(self._head, values, ())
        return values, values[self._head[-1].outputs[0]]

    def dispatch(self, selection: Selection) -> None:
        """Sizes are settled here, before any plan is built."""
        buckets, largest = self._buckets, max(selection.counts)
        selection.sizes = [
            buckets[bisect.bisect_left(buckets, count)] if 0 < count <= buckets[-1] else count
            for count in selection.counts
        ]
        rows = max(rows for rows, _ in selection.shapes)
        if largest > buckets[-1]:
            stats.report(Remark(Reason.OVERSIZE_BATCH, f"{largest} tokens exceed the largest bucket, so no graph ran"))
        elif self._max_segments and rows > self._max_segments:
            stats.report(Remark(Reason.OVERSIZE_BATCH, f"{rows} sequences exceed max_segments, so it ran piecewise"))
        elif self._max_segments:
            selection.segments = self._max_segments

    def warm_up(self, arguments: Sequence[Any]) -> None:
        """Captures every bucket on this batch, cut or filled to fit. The largest goes first, to size the pool."""
        if self._gpu is None:
            return
        last = max(index for index, part in enumerate(self._parts) if isinstance(part, Stretch))
        with self._gpu.turn():
            for bucket in _compat.progress(self._buckets[::-1], "ragged_compile: capturing"):
                values, selection = self.select(arguments)
                selection.fit(bucket, self._max_segments or 0)
                for part in self._parts[: last + 1]:  # what follows may write to the inputs
                    if isinstance(part, Stretch):
                        part.is_warm = False
                        list(_usable(StretchCall(part, values, selection)))  # every strategy that this size may need
                        part.is_warm = True
                    run_steps(part.steps if isinstance(part, Stretch) else part, values, selection.sizes)
