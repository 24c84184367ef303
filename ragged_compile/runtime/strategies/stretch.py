"""A stretch is consecutive pieces and mixers over one row set, with no eager step between.

A strategy is chosen for each stretch. Stretches are captured apart, so two towers need the sum of their buckets
rather than the product.
"""

import collections
from collections.abc import Sequence
from typing import Any

from ragged_compile.core import stats
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels.cuda import Gpu
from ragged_compile.program import Program, Slots
from ragged_compile.runtime.steps import BoundStep, summary_of
from ragged_compile.runtime.strategies.buffers import Buffers

_WEIGHT_SETS = 32  # models of one class may share a graph, and each needs its own captures

Recordings = dict[Any, list[BoundStep] | Remark]  # the steps that replay a capture, or why it failed


def plan_slots_of(program: Program, steps: Sequence[BoundStep]) -> list[Slots]:
    return list(dict.fromkeys(program.plans[step.run.step.plan] for step in steps if step.run))


class Stretch:
    def __init__(
        self, program: Program, steps: list[BoundStep], gpu: Gpu, largest_bucket: int, read_after_next: set[int]
    ) -> None:
        """`read_after_next` holds the slots that are still read once another stretch has replayed."""
        self.program, self.steps, self.gpu, self.largest_bucket = program, steps, gpu, largest_bucket
        self.summary, self.plan_slots, self.buffers = summary_of(steps), plan_slots_of(program, steps), Buffers()
        self.escaping = [slot for slot in self.summary.outputs if slot in read_after_next]
        self.is_warm = False
        from_outside, runs = set(self.summary.inputs).difference(*self.plan_slots), [step for step in steps if step.run]
        self.fits_one_graph = bool(runs) and all(
            step.run and step.run.step.is_capturable and from_outside.isdisjoint(step.inputs) for step in runs
        )
        self._weights = [slot for slot in self.summary.inputs if slot in program.weights]
        self._recordings: collections.OrderedDict[Any, Recordings] = collections.OrderedDict()

    def recordings_for(self, values: list[Any]) -> Recordings | None:
        """A graph holds its weights' addresses, so weights that move leave their graphs behind."""
        addresses = tuple([values[slot].data_ptr() for slot in self._weights])
        if addresses in self._recordings:
            self._recordings.move_to_end(addresses)
            return self._recordings[addresses]
        self._recordings[addresses] = {}
        if len(self._recordings) <= _WEIGHT_SETS:
            return self._recordings[addresses]
        self._recordings.popitem(last=False)
        stats.report(Remark(Reason.NO_CUDA_GRAPH, "the weights keep moving, so capture waits until they stay put"))
        return None
