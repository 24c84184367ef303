"""Runs one call: select, dispatch, then the program's body, under CUDA graphs where it can."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

from ragged_compile import _compat
from ragged_compile.core import stats
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels import cuda
from ragged_compile.ops.select import Selection
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.split.partition import Kind
from ragged_compile.program import Program
from ragged_compile.runtime.checkpoints import Checkpointed
from ragged_compile.runtime.steps import Step, run_steps
from ragged_compile.runtime.strategies.stretch import Stretch


def _with_stretches(program: Program, device: cuda.Gpu) -> list[list[Step] | Stretch]:
    by_row_set = itertools.groupby(program.body, lambda step: None if step.kind is Kind.EAGER else step.row_set)
    groups = [(row_set, list(steps)) for row_set, steps in by_row_set]
    parts: list[list[Step] | Stretch] = []
    read_later: set[int] = set()
    read_after_next: set[int] = set()
    for row_set, steps in reversed(groups):
        parts.append(steps if row_set is None else Stretch(program, steps, device, read_after_next))
        read_later |= {slot for step in steps for slot in step.inputs}
        if row_set is not None:
            read_after_next = set(read_later)
    return parts[::-1]


def why_no_graphs(analysis: Analysis) -> str | None:
    devices = {space.device for space in analysis.axes.spaces}
    if len(devices) != 1 or cuda.of(devices.pop()) is None:
        return "CUDA graphs need all tokens on one CUDA device"
    return "a call with gradients or dropout isn't captured" if analysis.learned or analysis.is_random else None


class Runner:
    def __init__(self, program: Program, options: Options, no_graphs: str | None) -> None:
        """`no_graphs` is `why_no_graphs`."""
        self.program, self._buckets = program, options.token_buckets
        computes = any(step.piece and step.piece.computes for step in program.body)
        captures = computes and not no_graphs and options.cudagraphs != "off" and len(program.devices) == 1
        self._gpu = cuda.of(program.devices[0]) if captures else None
        self._parts = _with_stretches(program, self._gpu) if self._gpu else [program.body]
        self._plain = Checkpointed(program.body)
        self._max_segments = options.max_segments if options.cudagraphs in ("auto", "full") else None
        self._shortfall = None
        if no_graphs and options.cudagraphs in ("piecewise", "full"):
            self._shortfall = Remark(Reason.NO_CUDA_GRAPH, no_graphs)
        elif options.cudagraphs == "full" and options.max_segments is None:
            self._shortfall = Remark(Reason.NO_SEGMENT_BOUND, "a full graph needs a segment bound, so it ran piecewise")

    def __call__(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        values, selection = self.program.select(arguments)
        if (call := stats.active_call()) and call.explaining:
            call.selection = selection
        if self._shortfall:
            stats.report(self._shortfall)
        if self._gpu is None:
            self._plain.run(values, selection.sizes)
        else:
            self.dispatch(selection)
            with self._gpu.turn():  # until the last unpack has read the pool
                for part in self._parts:
                    if not isinstance(part, Stretch):
                        run_steps(part, values, selection.sizes)
                    elif 0 < selection.sizes[part.row_set] <= self._buckets[-1]:
                        part.run(values, selection.sizes, full=bool(selection.segments))
                    else:
                        part.run_plainly(values, selection.sizes)
        for name, count in zip(("padded_tokens", "packed_tokens"), selection.tokens, strict=True):
            stats.count(name, count)
        return self.program.outputs(values)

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
                values, selection = self.program.select(arguments)
                selection.fit(bucket, self._max_segments or 0)
                for part in self._parts[: last + 1]:  # what follows may write to the inputs
                    if isinstance(part, Stretch):
                        part.warm_up(values, selection.sizes, full=bool(selection.segments))
                    else:
                        run_steps(part, values, selection.sizes)
