"""Runs one call: select, dispatch, then the program's body, under CUDA graphs where it can."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention.dispatch import suits_full_graphs
from ragged_compile.ops.select import Selection, Tally
from ragged_compile.program import Kind, Program
from ragged_compile.runtime.buckets import Buckets
from ragged_compile.runtime.checkpoints import Checkpointed
from ragged_compile.runtime.lean.call import LeanCall
from ragged_compile.runtime.lean.fused import Unsuited
from ragged_compile.runtime.lean.suitability import why_not_lean
from ragged_compile.runtime.native_layers import with_native_layers
from ragged_compile.runtime.steps import BoundStep, StepMaker, run_steps
from ragged_compile.runtime.strategies.base import Strategy, StretchCall
from ragged_compile.runtime.strategies.decode import Decode
from ragged_compile.runtime.strategies.eager import Eager
from ragged_compile.runtime.strategies.full import Full
from ragged_compile.runtime.strategies.piecewise import Piecewise
from ragged_compile.runtime.strategies.stretch import Stretch

log = logging.getLogger("ragged_compile")

STRATEGIES: tuple[Strategy, ...] = (Decode(), Full(), Piecewise(), Eager())  # the best first


def _usable(call: StretchCall) -> Iterator[tuple[Strategy, Sequence[BoundStep]]]:
    """Steps down the strategies. Each is prepared only when it is asked for."""
    for strategy in STRATEGIES:
        if strategy.refusal(call) is None:
            if isinstance(steps := strategy.prepare(call), Remark):
                running.report(steps)
            elif steps is not None:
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
        work_per_token: int = 0,
    ) -> None:
        """`show` is given each module that will run, for a debugger. `work_per_token` is in multiplications."""
        self.program, self._options, no_graphs = program, options, program.why_no_capture
        maker = StepMaker(program, options.compiler, show)
        self.steps = [maker.bind(number, step) for number, step in enumerate((*program.head, *program.body))]
        self._head, body = self.steps[: len(program.head)], self.steps[len(program.head) :]
        devices = {spec.device for spec in program.specs.values()}
        self.gpus = list(filter(None, map(cuda.of, {space.device for space in program.selector.spaces})))
        computes = any(step.piece and step.piece.computes for step in body)
        captures = computes and not no_graphs and options.cudagraphs != "off" and len(devices) == 1
        self._gpu = cuda.of(devices.pop()) if captures else None
        self._buckets = Buckets(options, self._gpu.least_segments if self._gpu else 0, bool(program.selector.steps))
        self._parts: Sequence[list[BoundStep] | Stretch]
        self._parts = _with_stretches(program, body, self._gpu, self._buckets.largest) if self._gpu else [body]
        self._plain = Checkpointed(list(with_native_layers(body)))
        self._shortfall = None
        if no_graphs and options.cudagraphs in ("piecewise", "full"):
            self._shortfall = Remark(Reason.NO_CUDA_GRAPH, no_graphs)

        self._stretches = [part for part in self._parts if isinstance(part, Stretch)]
        self._asked_for_full = options.cudagraphs == "full" or (
            options.cudagraphs == "auto" and bool(options.max_segments)
        )
        wants_full = self._asked_for_full or (options.cudagraphs == "auto" and suits_full_graphs(options.kernel))
        self._wants_full = wants_full and any(stretch.fits_one_graph for stretch in self._stretches)
        self._lean = self._lean_form(work_per_token) if self._wants_full else None

    def _lean_form(self, work_per_token: int) -> LeanCall | None:
        try:
            if why := why_not_lean(self.program, self._stretches, self._options.kernel):
                raise Unsuited(why)
            compiler, (stretch,) = self._options.compiler, self._stretches
            return LeanCall(self.program, stretch, self._buckets, compiler, self._plan_to_fit, work_per_token)
        except Unsuited as why:
            self._give_up_lean(why)
            return None

    def _give_up_lean(self, why: Unsuited) -> None:
        log.info("a graph is planned on the host, as %s", why)
        self._lean = None

    def __call__(
        self, arguments: Sequence[Any], admit: Callable[[Selection], None] | None = None
    ) -> tuple[tuple[Any, ...], Selection | Tally]:
        """The graph's outputs, and the row sets that they were computed on. `admit` is shown those before any work."""
        if (lean := self._lean) and not admit:
            try:
                if done := lean(arguments):
                    return done
            except Unsuited as why:
                self._give_up_lean(why)
        values, selection = self.select(arguments)
        if admit:
            admit(selection)
        if self._shortfall:
            running.report(self._shortfall)
        if selection.shares_prefixes:
            values = self._run_sharing(values, selection)
        elif self._gpu is None:
            self._plain.run(values, selection.sizes)
        else:
            self.dispatch(selection)
            with self._gpu.turn():  # until the last unpack has read the pool
                for part in self._parts:
                    if isinstance(part, Stretch):
                        stretch_call = self._call_of(part, values, selection)
                        strategy, steps = next(_usable(stretch_call))
                        strategy.run(stretch_call, steps)
                    else:
                        run_steps(part, values, selection.sizes)
        return tuple([values[slot] for slot in self.program.outputs]), selection

    def _call_of(self, stretch: Stretch, values: list[Any], selection: Selection) -> StretchCall:
        may_capture_a_step = bool(self.program.selector.steps) and self._options.captures_whole_steps
        return StretchCall(stretch, values, selection, self._asked_for_full, may_capture_a_step)

    def call_in_detail(
        self, arguments: Sequence[Any], admit: Callable[[Selection], None] | None = None
    ) -> tuple[tuple[Any, ...], Selection]:
        """For tools. A lean call's rows are found again on the host."""
        spare = self.select(arguments)[1] if self._lean else None
        outputs, selection = self(arguments, admit)
        if isinstance(selection, Selection):
            return outputs, selection
        assert spare
        self.dispatch(spare)
        return outputs, spare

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
        selection.sizes = [self._buckets.size_for(count) for count in selection.counts]
        largest, rows = max(selection.counts), max(rows for rows, _ in selection.shapes)
        if largest > self._buckets.largest:
            running.report(
                Remark(Reason.OVERSIZE_BATCH, f"{largest} tokens exceed the largest bucket, so no graph ran")
            )
        elif self._wants_full and not self._buckets.segments_for(rows):
            running.report(Remark(Reason.OVERSIZE_BATCH, f"{rows} sequences exceed max_segments, so it ran piecewise"))
        elif self._wants_full:
            selection.segments = self._buckets.segments_for(rows)

    def _plan_to_fit(self, arguments: Sequence[Any], size: int, segments: int) -> list[Any]:
        """The slots as the first stretch finds them."""
        values, selection = self.select(arguments)
        selection.fit(size, segments)
        run_steps(self._parts[0], values, selection.sizes)  # type: ignore[arg-type]
        return values

    def warm_up(self, arguments: Sequence[Any]) -> None:
        """Captures every bucket on this batch, cut or filled to fit. The largest goes first, to size the pool."""
        if self._gpu is None:
            return
        with self._gpu.turn():
            rows = max(rows for rows, _ in self.select(arguments)[1].shapes)
            self._buckets.serve_up_to(rows)
            for stretch in self._stretches:
                stretch.is_warm = False
            for bucket in _compat.progress(self._buckets.sizes[::-1], "ragged_compile: capturing"):
                self._warm_bucket(arguments, bucket, rows)
            for stretch in self._stretches:
                stretch.note_warmed(arguments)

    def _warm_bucket(self, arguments: Sequence[Any], bucket: int, rows: int) -> None:
        wants_full = self._wants_full
        if self._lean:
            try:
                wants_full = not self._lean.warm_up(arguments, bucket)
            except Unsuited as why:
                self._give_up_lean(why)
        values, selection = self.select(arguments)
        selection.fit(bucket, (self._options.max_segments or self._buckets.segments_for(rows)) * wants_full)
        for part in self._parts[: self._parts.index(self._stretches[-1]) + 1]:  # what follows may write to the inputs
            if isinstance(part, Stretch):  # every strategy that this size may need
                list(_usable(self._call_of(part, values, selection)))
            run_steps(part.steps if isinstance(part, Stretch) else part, values, selection.sizes)
