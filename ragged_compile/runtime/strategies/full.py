"""Replays a whole stretch, mixers included, as one CUDA graph."""

from collections.abc import Sequence
from typing import Any

from ragged_compile.core.remarks import Remark
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.runtime.steps import BoundStep
from ragged_compile.runtime.strategies.base import StretchCall
from ragged_compile.runtime.strategies.capture import Captured, Recorder, UncapturableKernel


def _plans(call: StretchCall) -> list[Plan]:
    return [Plan.of(*(call.values[slot] for slot in slots)) for slots in call.stretch.plan_slots]


class Full(Captured):
    name = "full"

    def key(self, call: StretchCall) -> Any:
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
        """Where nobody asked for a full graph, a kernel that can't be in one is no fault."""
        steps = super().prepare(call)
        return None if isinstance(steps, UncapturableKernel) and not call.asked_for_full else steps

    def capture(self, recorder: Recorder, call: StretchCall) -> list[BoundStep]:
        return [recorder.whole(call.stretch.summary, call.stretch.steps)]
