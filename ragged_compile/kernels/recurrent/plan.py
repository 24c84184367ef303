"""The plan of a recurrence: one run of packed rows for each sequence."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Chunks(NamedTuple):
    """A batch cut into chunks of equal size.

    Sequences go longest first, and chunks by their rank in a sequence. So each step works on a prefix of both.
    """

    order: Tensor  # It lists the sequences that have tokens.
    active: list[int]  # This many of them reach each rank.
    rows: Tensor  # It is [chunks * size], and holds an arbitrary row past a sequence's end.
    inside: Tensor  # It is [chunks, size], and false past a sequence's end.
    real: Tensor  # These are the places in `rows` that are inside.


@dataclasses.dataclass(eq=False)
class RecurrentPlan:
    """The layout of a batch: sequence i is `lengths[i]` rows from `starts[i]`.

    Both tensors are on the host. A row that is in no sequence isn't computed.
    """

    starts: Tensor
    lengths: Tensor
    _derived: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(table: Tensor) -> "RecurrentPlan":
        """Returns the plan of a [2, sequences] table of starts and lengths, as the ops pass it.

        The plan is kept on the table, so all layers share what is derived from it.
        """
        if not hasattr(table, "_plan"):
            table._plan = RecurrentPlan(*table.clone())  # type: ignore[attr-defined]
        return table._plan  # type: ignore[attr-defined]

    @staticmethod
    def whole(sequences: int, columns: int) -> "RecurrentPlan":
        """Returns the plan of a padded batch, in which every sequence has all the columns."""
        starts = torch.arange(sequences, device="cpu") * columns
        return RecurrentPlan(starts, torch.full((sequences,), columns, device="cpu"))

    @functools.cached_property
    def longest(self) -> int:
        return max(self.lengths.tolist(), default=0)

    def derive(self, build: Callable[..., tuple[Any, ...]], size: int, device: torch.device) -> Any:
        """Returns `build(self, size)` with its tensors moved to the device. It is built only once."""
        if (build, size, device) not in self._derived:
            parts = build(self, size)
            moved = (part.to(device, non_blocking=True) if isinstance(part, Tensor) else part for part in parts)
            self._derived[build, size, device] = tuple(moved)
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
    """Returns the rows, sequences and offsets of every sequence's first tokens, up to `most` of each."""
    sequence, offset = (torch.arange(most, device="cpu") < plan.lengths[:, None]).nonzero().unbind(1)
    return plan.starts[sequence] + offset, sequence, offset


def outside(plan: RecurrentPlan, size: int) -> tuple[Tensor]:
    """Returns the rows below `size` that are in no sequence."""
    free = torch.ones(size, dtype=torch.bool, device="cpu").index_fill_(0, tokens(plan, plan.longest)[0], False)
    return (free.nonzero()[:, 0],)
