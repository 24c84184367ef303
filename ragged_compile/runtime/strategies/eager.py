"""Runs a stretch with no CUDA graph. It serves every call."""

from collections.abc import Sequence

from ragged_compile.runtime.steps import BoundStep
from ragged_compile.runtime.strategies.base import Strategy, StretchCall


class Eager(Strategy):
    name = "eager"

    def prepare(self, call: StretchCall) -> Sequence[BoundStep]:
        return call.stretch.steps
