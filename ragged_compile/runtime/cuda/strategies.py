"""The strategies by which a stretch is captured: as one full graph, or as a graph for each piece.

A third, for a decode step, is in `decode.py`. A stretch that none of them serves runs its steps plainly.
"""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from ragged_compile.core.remarks import Remark
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.ops.select import Selection
from ragged_compile.runtime.cuda.buffers import Lease
from ragged_compile.runtime.cuda.capture import Recorder, UncapturableKernel, checked_capture
from ragged_compile.runtime.cuda.stretch import Recordings, Stretch
from ragged_compile.runtime.steps import BoundStep


@dataclasses.dataclass
class StretchCall:
    """One stretch on one call."""

    stretch: Stretch
    values: list[Any]
    selection: Selection
    asked_for_full: bool
    may_capture_a_step: bool  # It is a decode step, and the options allow one graph for it.

    @property
    def size(self) -> int:
        return self.selection.sizes[self.stretch.summary.row_set]

    @functools.cached_property
    def recordings(self) -> Recordings | None:
        return self.stretch.recordings_for(self.values)


class Strategy(abc.ABC):
    """A way to capture a stretch. It has no state, as what it captures is kept with the stretch."""

    name: str

    @abc.abstractmethod
    def capture(self, recorder: Recorder, call: StretchCall) -> list[BoundStep]:
        """Captures the stretch, and returns the steps that replay it."""

    def key(self, call: StretchCall) -> Hashable:
        """Returns the key of this call's recording, which holds all that a recording is fixed to."""
        return self.name, *[call.selection.sizes[at] for at in call.stretch.row_sets]

    def refusal(self, call: StretchCall) -> str | None:
        """Says why it doesn't apply to this call. That is no fault, so the next strategy is tried in silence."""
        if not 0 < call.size <= call.stretch.largest_bucket:
            return "no bucket fits"
        return "the weights keep moving" if call.recordings is None else None

    def prepare(self, call: StretchCall) -> Sequence[BoundStep] | Remark | None:
        """Returns the steps that replay the stretch, capturing them on first use, or else a remark on what failed.

        A subclass returns None if it finds only here that it doesn't apply.
        """
        stretch, sizes = call.stretch, call.selection.sizes

        def capture() -> tuple[list[BoundStep], list[Any]]:
            values = list(call.values)
            steps = self.capture(Recorder(stretch.program, stretch.gpu, Lease(stretch.buffers), values, sizes), call)
            return steps, [values[slot] for slot in stretch.summary.outputs]

        assert call.recordings is not None
        if (key := self.key(call)) not in call.recordings:
            stretch.make_room_for(call.size)
            call.recordings[key] = checked_capture(self.name, stretch, call.values, sizes, capture)
        return call.recordings[key]


class PiecewiseGraphs(Strategy):
    """Replays a graph for each piece, and runs the mixers between them eagerly."""

    name = "piecewise"

    def capture(self, recorder: Recorder, call: StretchCall) -> list[BoundStep]:
        steps = call.stretch.steps
        return [recorder.whole(step, [step]) if step.piece else recorder.run_uncaptured(step) for step in steps]


def _plans(call: StretchCall) -> list[Plan]:
    return [Plan.of(*(call.values[slot] for slot in slots)) for slots in call.stretch.plan_slots]


class FullGraph(Strategy):
    """Replays the whole stretch, with its mixers, as one graph."""

    name = "full"

    def capture(self, recorder: Recorder, call: StretchCall) -> list[BoundStep]:
        return [recorder.whole(call.stretch.summary, call.stretch.steps)]

    def key(self, call: StretchCall) -> Hashable:
        return super().key(call), call.selection.segments, tuple(plan.pattern for plan in _plans(call))

    def refusal(self, call: StretchCall) -> str | None:
        if not call.selection.segments:
            return "full graphs are off, or the batch is over their bounds"
        if not call.stretch.fits_one_graph:
            return "a mixer reads the host, or something from an eager step"
        if any(plan.indexed for plan in _plans(call)):
            return "a key index has no fixed length"
        if why := super().refusal(call):
            return why
        recorded = call.recordings or {}
        if call.stretch.was_warmed(recorded) and self.key(call) not in recorded:
            return "warm-up didn't meet this pattern, and a capture would stall traffic"
        return None

    def prepare(self, call: StretchCall) -> Sequence[BoundStep] | Remark | None:
        steps = super().prepare(call)
        # Where nobody asked for a full graph, a kernel that can't be in one is no fault.
        return None if isinstance(steps, UncapturableKernel) and not call.asked_for_full else steps
