"""A stretch is consecutive pieces and mixers over one row set, with no eager step between.

It may end on a narrow row set, and then holds the steps that gather those rows too.

A strategy is chosen for each stretch. Stretches are captured apart, so two towers need the sum of their buckets
rather than the product.
"""

import collections
from collections.abc import Sequence
from typing import Any

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels.cuda import Gpu
from ragged_compile.program import Kind, Program, Slots
from ragged_compile.runtime.cuda.buffers import Buffers
from ragged_compile.runtime.steps import BoundStep, run_steps, summary_of

_WEIGHT_SETS = 32  # Models of one class may share a graph, and each needs its own captures.
_POOL_WORTH_RENEWING = 64 << 20  # This is in bytes.
_WARMED = "warmed"  # This key marks the recordings that a warm-up filled.

Recordings = dict[Any, Any]  # Each value replays a capture, or is a `Remark` on why the capture failed.


def plan_slots_of(program: Program, steps: Sequence[BoundStep]) -> list[Slots]:
    """Returns the slots of each distinct plan that the steps' mixers read."""
    return list(dict.fromkeys(program.plans[step.run.step.plan] for step in steps if step.run))


def row_set_of(slot: int, steps: Sequence[BoundStep]) -> int:
    """Returns the row set of the first step that fills or reads a slot."""
    return next(step.row_set for step in steps if slot in step.outputs or slot in step.inputs)


def is_stretch(steps: Sequence[BoundStep]) -> bool:
    """Tells one of the groups that `in_groups` returns from the other kind, which is a run of eager steps."""
    return steps[0].kind is not Kind.EAGER


def in_groups(steps: Sequence[BoundStep]) -> list[list[BoundStep]]:
    """Splits steps into those of each stretch, and the runs of eager steps between them."""

    def continues(group: list[BoundStep], step: BoundStep) -> bool:
        if not is_stretch(group):
            return step.kind is Kind.EAGER
        if step.narrowing is not None:
            return {step.narrowing, *(slot for earlier in group for slot in earlier.outputs)}.issuperset(step.inputs)
        return step.kind is not Kind.EAGER and any(step.row_set == earlier.row_set for earlier in group)

    groups: list[list[BoundStep]] = []
    for step in steps:
        if not (groups and continues(groups[-1], step)):
            groups.append([])
        groups[-1].append(step)
    return groups


class Stretch:
    """The steps of one stretch, with the CUDA graphs that have been captured for them."""

    def __init__(
        self, program: Program, steps: list[BoundStep], gpu: Gpu, largest_bucket: int, read_after_next: set[int]
    ) -> None:
        """`read_after_next` holds the slots that are still read once another stretch has replayed."""
        self.program, self.steps, self.gpu, self.largest_bucket = program, steps, gpu, largest_bucket
        self.summary, self.plan_slots, self.buffers = summary_of(steps), plan_slots_of(program, steps), Buffers()
        self.row_sets = list(dict.fromkeys(step.row_set for step in steps))
        self._escaping = [slot for slot in self.summary.outputs if slot in read_after_next]
        self.is_warm, self._largest_captured = False, 0
        self.notes: dict[Any, Any] = {}  # Each strategy keeps here what it has worked out about the stretch.
        gpu.tenants.add(self)
        from_outside, runs = set(self.summary.inputs).difference(*self.plan_slots), [step for step in steps if step.run]
        self.fits_one_graph = bool(runs) and all(
            step.run and step.run.step.is_capturable and from_outside.isdisjoint(step.inputs) for step in runs
        )
        self._weights = [slot for slot in self.summary.inputs if slot in program.weights]
        self._latest: tuple[list[int | None], Recordings] | None = None
        self._recordings: collections.OrderedDict[Any, Recordings] = collections.OrderedDict()

    def row_set_of(self, slot: int) -> int:
        """Returns the row set of one of the stretch's inputs or outputs."""
        return row_set_of(slot, self.steps)

    def recordings_for(self, values: Sequence[Any]) -> Recordings | None:
        """Returns the recordings for the weights in `values`, or None if the weights keep moving.

        A graph holds its weights' addresses, so each set of addresses has recordings of its own.
        """
        if running.is_explaining():  # A tool's call captures afresh, as a replay wouldn't tell what each layer did.
            return {}
        if (latest := self._latest) and _compat.are_at(list(values[: len(latest[0])]), latest[0], self._weights):
            return latest[1]
        weights = self.program.weights.intersection(self._weights)
        addresses = [values[slot].data_ptr() if slot in weights else None for slot in range(self.program.arguments)]
        is_new = (key := tuple(addresses)) not in self._recordings
        self._latest = addresses, self._recordings.setdefault(key, {})
        self._recordings.move_to_end(key)
        if not is_new or len(self._recordings) <= _WEIGHT_SETS:
            return self._latest[1]
        self._recordings.popitem(last=False)
        running.report(Remark(Reason.NO_CUDA_GRAPH, "the weights keep moving, so capture waits until they stay put"))
        return None

    def replay(self, steps: Sequence[BoundStep], values: list[Any], sizes: Sequence[int]) -> None:
        """Runs a recording. Results that the next stretch's replay would overwrite too early are copied out."""
        run_steps(steps, values, sizes)
        running.count("replays", sum([step.kind is Kind.EAGER and step.narrowing is None for step in steps]))
        for slot in self._escaping:
            values[slot] = values[slot].clone()

    def note_warmed(self, values: Sequence[Any]) -> None:
        self.is_warm = True
        if (recordings := self.recordings_for(values)) is not None:
            recordings[_WARMED] = True

    def was_warmed(self, recordings: Recordings) -> bool:
        """Tells whether a warm-up has met these weights. A further capture would then stall live traffic."""
        return self.is_warm and _WARMED in recordings

    def make_room_for(self, size: int) -> None:
        """Drops the device's graphs and renews their pool, if it is large and `size` is this stretch's largest yet.

        A graph can reuse the memory of larger graphs, but not that of smaller ones. Nothing is dropped after a warm-up.
        """
        has_outgrown, self._largest_captured = 0 < self._largest_captured < size, max(self._largest_captured, size)
        tenants = list(self.gpu.tenants)
        if has_outgrown and not any(each.is_warm for each in tenants) and self.gpu.pool_bytes() >= _POOL_WORTH_RENEWING:
            for tenant in tenants:
                tenant.buffers = Buffers()
                for recordings in tenant._recordings.values():
                    recordings.clear()
            self.gpu.renew_pool()
