"""Replays a CUDA graph for each piece, and runs the mixers between them eagerly."""

from ragged_compile.runtime.steps import BoundStep
from ragged_compile.runtime.strategies.base import StretchCall
from ragged_compile.runtime.strategies.capture import Captured, Recorder


class Piecewise(Captured):
    name = "piecewise"

    def capture(self, recorder: Recorder, call: StretchCall) -> list[BoundStep]:
        return [
            recorder.run_uncaptured(step) if step.run else recorder.whole(step, [step]) for step in call.stretch.steps
        ]
