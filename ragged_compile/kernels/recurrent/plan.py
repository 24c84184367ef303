"""The plan of a recurrence: one run of packed rows for each sequence."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Chunks(NamedTuple):
    """Sequences go longest first, and chunks by their rank in a sequence. So each step works on a prefix of both."""

    order: Tensor  # of the sequences that have tokens
    active: list[int]  # how many of them reach each rank
    rows: Tensor  # [chunks * size]; past a sequence's end, any row
    inside: Tensor  # [chunks, size]
    real: Tensor  # the places in `rows` that are inside


@dataclasses.dataclass(eq=False)
class RecurrentPlan:
    """Sequence i is `lengths[i]` rows from `starts[i]`. Both are on the host. Other rows are no work."""

    starts: Tensor
    lengths: Tensor
    _derived: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(table: Tensor) -> "RecurrentPlan":
        """The ops pass them as one [2, sequences] tensor. All layers share what is derived from it."""
        if not hasattr(table, "_plan"):
            table._plan = RecurrentPlan(*table.clone())  # type: ignore[attr-defined]
        return table._plan  # type: ignore[attr-defined]

    @staticmethod
    def whole(rows: int, columns: int) -> "RecurrentPlan":
        return RecurrentPlan(torch.arange(rows, device="cpu") * columns, torch.full((rows,), columns, device="cpu"))

    @functools.cached_property
    def longest(self) -> int:
        return max(self.lengths.tolist(), default=0)

    def derive(self, build: Callable[..., tuple[Any, ...]], size: int, device: torch.device) -> Any:
        """`build(self, size)`, made once and moved to the device."""
        if (build, size, device) not in self._derived:
            parts = (
                part.to(device, non_blocking=True) if isinstance(part, Tensor) else part for part in build(self, size)
            )
            self._derived[build, size, device] = tuple(parts)
        return self._derived[build, size, device]


def chunks(plan: RecurrentPlan, size: int) -> Chunks:
    order = plan.lengths.argsort(descending=True, stable=True)[: int(plan.lengths.count_nonzero())]
    firsts = torch.arange(0, plan.longest, size, device="cpu")
    reaches = firsts[:, None] < plan.lengths[order]
    rank, member = reaches.nonzero().unbind(1)
    offsets = firsts[rank, None] + torch.arange(size, device="cpu")
    inside = offsets < plan.lengths[order[member], None]
    rows = (plan.starts[order[member], None] + offsets * inside).flatten()
    return Chunks(order, reaches.sum(1).tolist(), rows, inside, inside.flatten().nonzero()[:, 0])


def tokens(plan: RecurrentPlan, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Up to `most` first tokens of every sequence: their rows, sequences and offsets."""
    sequence, offset = (torch.arange(most, device="cpu") < plan.lengths[:, None]).nonzero().unbind(1)
    return plan.starts[sequence] + offset, sequence, offset


def outside(plan: RecurrentPlan, size: int) -> tuple[Tensor]:
    """Those of `size` rows that are in no sequence."""
    free = torch.ones(size, dtype=torch.bool, device="cpu").index_fill_(0, tokens(plan, plan.longest)[0], False)
    return (free.nonzero()[:, 0],)
