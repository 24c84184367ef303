"""Runs a program's stretches under CUDA graphs, on a plan from the host, and captures them ahead in a warm-up."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention.dispatch import suits_full_graphs
from ragged_compile.ops.select import Selection
from ragged_compile.runtime.cuda.buckets import Buckets, narrow_size
from ragged_compile.runtime.cuda.decode import DecodeGraph
from ragged_compile.runtime.cuda.lean.call import LeanCall
from ragged_compile.runtime.cuda.lean.fused import Unsuited
from ragged_compile.runtime.cuda.lean.suitability import why_not_lean
from ragged_compile.runtime.cuda.strategies import FullGraph, PiecewiseGraphs, StretchCall
from ragged_compile.runtime.cuda.stretch import Stretch, in_groups, is_stretch
from ragged_compile.runtime.steps import BoundProgram, BoundStep, run_steps
from ragged_compile.runtime.ways import ProgramCall, Results

log = logging.getLogger("ragged_compile")

_STRATEGIES = DecodeGraph(), FullGraph(), PiecewiseGraphs()  # The best comes first.


def why_no_graphs(bound: BoundProgram, options: Options) -> str:
    """Says why a program never runs under CUDA graphs. It is empty if the program does."""
    if bound.program.why_no_capture:
        return bound.program.why_no_capture
    if options.cudagraphs == "off":
        return "cudagraphs is 'off'"
    if not any(step.piece and step.piece.computes for step in bound.body):
        return "its pieces only reshape"
    devices = {spec.device for spec in bound.program.specs.values()}
    return "" if len(devices) == 1 and cuda.of(*devices) else "its pieces aren't all on one CUDA device"


def _recordings(call: StretchCall) -> Iterator[Sequence[BoundStep]]:
    """Yields the replaying steps of each strategy that serves the call. Each is captured only when it is asked for."""
    for strategy in _STRATEGIES:
        if strategy.refusal(call) is None:
            if isinstance(steps := strategy.prepare(call), Remark):
                running.report(steps)
            elif steps is not None:
                yield steps


class CudaGraphs:
    """A program's stretches and buckets.

    Calling it runs a call that is planned on the host, and `lean` one that isn't.
    """

    def __init__(self, bound: BoundProgram, options: Options, work_per_token: int) -> None:
        self._is_step = bool(bound.program.selector.steps)
        gpu = cuda.of(device := next(iter(bound.program.specs.values())).device)
        assert gpu
        self._bound, self._options, self._gpu = bound, options, gpu
        self._buckets = Buckets(options, gpu.least_segments, self._is_step)
        self._parts = self._eager_steps_and_stretches()
        self._stretches = [part for part in self._parts if isinstance(part, Stretch)]
        is_auto = options.cudagraphs == "auto"
        self._asked_for_full = options.cudagraphs == "full" or (is_auto and bool(options.max_segments))
        wants_full = self._asked_for_full or (is_auto and suits_full_graphs(options.kernel, device))
        self._wants_full = wants_full and any(stretch.fits_one_graph for stretch in self._stretches)
        self._lean: LeanCall | str = "it has no full graph"
        try:
            if self._wants_full:
                if why := why_not_lean(bound.program, self._stretches, options.kernel):
                    raise Unsuited(why)
                settings = self._buckets, options.compiler, self._plan_to_fit, work_per_token
                self._lean = LeanCall(bound.program, self._stretches[0], *settings)
        except Unsuited as why:
            self._give_up_lean(why)

    def _eager_steps_and_stretches(self) -> list[list[BoundStep] | Stretch]:
        """Splits the program's body into stretches and the lists of eager steps between them."""
        parts: list[list[BoundStep] | Stretch] = []
        read_later, read_after_next = set[int](), set[int]()
        for steps in reversed(in_groups(self._bound.body)):
            read_later |= {slot for step in steps for slot in step.inputs}
            if not is_stretch(steps):
                parts.append(steps)
            else:
                parts.append(Stretch(self._bound.program, steps, self._gpu, self._buckets.largest, read_after_next))
                read_after_next = set(read_later)
        return parts[::-1]

    def _give_up_lean(self, why: Unsuited) -> str:
        log.info("a graph is planned on the host, as %s", why)
        self._lean = str(why)
        return self._lean

    def lean(self, call: ProgramCall) -> Results | str:
        """Runs the call with its planning on the device, if that serves it."""
        if isinstance(lean := self._lean, str):
            return lean
        if call.admit:
            return "an argument lacks rows, which only the host can compare with those that are needed"
        try:
            return lean(call.arguments) or "no lean graph fits this batch"
        except Unsuited as why:
            return self._give_up_lean(why)

    def __call__(self, call: ProgramCall) -> Results:
        values, selection = call.selected
        self.round_up(selection)
        with self._gpu.turn():  # The turn lasts until the last unpack has read the pool.
            for part in self._parts:
                if not isinstance(part, Stretch):
                    run_steps(part, values, selection.sizes)
                elif steps := next(_recordings(self._call_of(part, values, selection)), None):
                    part.replay(steps, values, selection.sizes)
                else:
                    run_steps(part.steps, values, selection.sizes)
        return call.results(values)

    def _call_of(self, stretch: Stretch, values: list[Any], selection: Selection) -> StretchCall:
        may_capture_a_step = self._is_step and self._options.captures_whole_steps
        return StretchCall(stretch, values, selection, self._asked_for_full, may_capture_a_step)

    def round_up(self, selection: Selection) -> None:
        """Raises each row set's size to its bucket. It must come before any plan is built."""
        selection.sizes = [self._buckets.size_for(count) for count in selection.counts]
        self._size_narrow_sets(selection)
        tokens, sequences = max(selection.counts), max(sequences for sequences, _ in selection.shapes)
        if tokens > self._buckets.largest:
            running.report(Remark(Reason.OVERSIZE_BATCH, f"{tokens} tokens exceed the largest bucket, so no graph ran"))
        elif self._wants_full:
            selection.segments = self._buckets.segments_for(sequences)
            if not selection.segments:
                detail = f"{sequences} sequences exceed max_segments, so it ran piecewise"
                running.report(Remark(Reason.OVERSIZE_BATCH, detail))

    def _size_narrow_sets(self, selection: Selection) -> None:
        for at, space in enumerate(selection.selector.spaces):
            if space.within is not None:
                segments = self._buckets.segments_for(selection.shapes[at][0])
                selection.sizes[at] = narrow_size(selection.counts[at], selection.sizes[space.within], segments)

    def _plan_to_fit(self, arguments: Sequence[Any], sizes: list[int], segments: int) -> list[Any]:
        """Returns the slots as the first stretch would find them, with the batch cut or filled to these sizes."""
        values, selection = self._bound.select(arguments)
        selection.fit(max(sizes), segments)
        selection.sizes = sizes
        run_steps(self._parts[0], values, selection.sizes)  # type: ignore[arg-type]
        return values

    def warm_up(self, arguments: Sequence[Any], most_tokens: int) -> None:
        """Captures the buckets on this batch, cut or filled to fit. The largest goes first, to size the pool.

        No call of this graph has more than `most_tokens`, so the buckets past that count's are left out.
        """
        buckets = [size for size in self._buckets.sizes if size <= self._buckets.size_for(most_tokens)]
        with self._gpu.turn():
            sequences = max(sequences for sequences, _ in self._bound.select(arguments)[1].shapes)
            self._buckets.serve_up_to(sequences)
            for stretch in self._stretches:
                stretch.is_warm = False
            for bucket in _compat.progress(buckets[::-1], "ragged_compile: capturing"):
                self._warm_bucket(arguments, bucket, sequences)
            for stretch in self._stretches:
                stretch.note_warmed(arguments)

    def _warm_bucket(self, arguments: Sequence[Any], bucket: int, sequences: int) -> None:
        wants_full = self._wants_full
        if isinstance(self._lean, LeanCall):
            try:
                wants_full = not self._lean.warm_up(arguments, bucket)
            except Unsuited as why:
                self._give_up_lean(why)
        values, selection = self._bound.select(arguments)
        selection.fit(bucket, (self._options.max_segments or self._buckets.segments_for(sequences)) * wants_full)
        self._size_narrow_sets(selection)
        # The steps after the last stretch are left out, as they may write to the inputs.
        for part in self._parts[: self._parts.index(self._stretches[-1]) + 1]:
            if isinstance(part, Stretch):
                list(_recordings(self._call_of(part, values, selection)))  # A later call may need any of them.
            run_steps(part.steps if isinstance(part, Stretch) else part, values, selection.sizes)
