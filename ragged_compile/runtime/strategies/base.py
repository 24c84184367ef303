"""The interface of a strategy."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ragged_compile.core.remarks import Remark
from ragged_compile.ops.select import Selection
from ragged_compile.runtime.steps import BoundStep, run_steps
from ragged_compile.runtime.strategies.stretch import Recordings, Stretch


@dataclasses.dataclass
class StretchCall:
    """One stretch on one call."""

    stretch: Stretch
    values: list[Any]
    selection: Selection
    asked_for_full: bool
    may_capture_a_step: bool = False  # it is a decode step, and the options allow one graph for it

    @property
    def size(self) -> int:
        return self.selection.sizes[self.stretch.summary.row_set]

    @functools.cached_property
    def recordings(self) -> Recordings | None:
        return self.stretch.recordings_for(self.values)


class Strategy(abc.ABC):
    """A way to run a stretch. It keeps no state: what it prepares is kept with the stretch."""

    name: str

    def refusal(self, call: StretchCall) -> str | None:
        """Why it doesn't apply to this call. That is no fault, and the next strategy is tried in silence."""
        return None

    @abc.abstractmethod
    def prepare(self, call: StretchCall) -> Sequence[BoundStep] | Remark | None:
        """The steps for `run`, made when they are first needed; or what went wrong; or None for a late refusal.

        It changes no slot.
        """

    def run(self, call: StretchCall, steps: Sequence[BoundStep]) -> None:
        run_steps(steps, call.values, call.selection.sizes)
