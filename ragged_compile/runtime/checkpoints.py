"""Wraps the steps that came from one of the model's gradient checkpoints in a checkpoint again."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch.utils.checkpoint import checkpoint

from ragged_compile.runtime.steps import BoundStep, run_steps, summary_of


class Checkpointed:
    """A graph's body. A region keeps only its packed inputs, and its dropout repeats from the saved random state."""

    def __init__(self, steps: Sequence[BoundStep]) -> None:
        groups = ((number, list(group)) for number, group in itertools.groupby(steps, lambda step: step.checkpoint))
        self._regions = [(steps, summary_of(steps) if number else None) for number, steps in groups]

    def run(self, values: list[Any], sizes: Sequence[int]) -> None:
        for steps, summary in self._regions:
            if summary is None:
                run_steps(steps, values, sizes)
            else:
                inputs = (values[slot] for slot in summary.inputs)
                summary.finish(values, checkpoint(_region, steps, summary, sizes, *inputs, use_reentrant=False))


def _region(steps: Sequence[BoundStep], summary: BoundStep, sizes: Sequence[int], *inputs: Any) -> list[Any]:
    values: Any = dict(zip(summary.inputs, inputs, strict=True))
    run_steps(steps, values, sizes)
    return [values[slot] for slot in summary.outputs]
