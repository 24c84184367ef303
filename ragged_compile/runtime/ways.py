"""What the ways of running a program have in common, and the plainest way: its steps, one after another.

A *way* is a function of a `ProgramCall`. It returns the call's results, or else a clause that says why it doesn't
serve this call. One that refuses has changed nothing, so the runner can go on to the next.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.checkpoint import checkpoint

from ragged_compile.ops.select import Selection, Tally
from ragged_compile.runtime.steps import BoundProgram, BoundStep, run_steps, summary_of

# These are a graph's outputs, and the rows that they were computed on.
Results = tuple[tuple[Any, ...], Selection | Tally]


@dataclasses.dataclass
class ProgramCall:
    """One call of a program, as each way is given it."""

    bound: BoundProgram
    arguments: Sequence[Any]
    admit: Callable[[Selection], None] | None  # It is shown the rows before any work is done, and may raise.

    @functools.cached_property
    def selected(self) -> tuple[list[Any], Selection]:
        """The slots after `select`, and the rows. The first way that plans on the host finds them, for all."""
        values, selection = self.bound.select(self.arguments)
        if self.admit:
            self.admit(selection)
        return values, selection

    def results(self, values: list[Any]) -> Results:
        return tuple([values[slot] for slot in self.bound.program.outputs]), self.selected[1]


Way = Callable[[ProgramCall], Results | str]


class InOrder:
    """Runs the given steps in order. Those that came from a gradient checkpoint are wrapped in one again."""

    def __init__(self, steps: Sequence[BoundStep]) -> None:
        groups = ((number, list(group)) for number, group in itertools.groupby(steps, lambda step: step.checkpoint))
        self._regions = [(steps, summary_of(steps) if number else None) for number, steps in groups]

    def __call__(self, call: ProgramCall) -> Results:
        values, selection = call.selected
        for steps, summary in self._regions:
            if summary is None:
                run_steps(steps, values, selection.sizes)
            else:
                region = functools.partial(_run_region, steps, summary, selection.sizes)
                inputs = (values[slot] for slot in summary.inputs)
                summary.finish(values, checkpoint(region, *inputs, use_reentrant=False))
        return call.results(values)


def _run_region(steps: Sequence[BoundStep], summary: BoundStep, sizes: Sequence[int], *inputs: Any) -> list[Any]:
    values: Any = dict(zip(summary.inputs, inputs, strict=True))
    run_steps(steps, values, sizes)
    return [values[slot] for slot in summary.outputs]
