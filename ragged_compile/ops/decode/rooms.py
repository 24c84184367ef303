"""Caches with room to grow, so that a decode step adds its column without copying the others.

A view of one isn't contiguous, and shares its memory with the last step's. So only an integration that owns the cache
for the time being makes rooms, and offers them to a call as a `StepOffer`.
"""

import contextvars
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.decode.shared_keys import Shared

_LEAST_SPARE = 64  # columns


class Room:
    """Its cache is the columns from `start` to `end`. Those after are zero."""

    alike = 0  # before this column, the beams of a prompt are equal

    def __init__(self, cache: Tensor) -> None:
        self._move_in(cache)

    def _move_in(self, cache: Tensor) -> None:
        rows, heads, columns, size = cache.shape
        self._columns = columns + max(_LEAST_SPARE, columns // 4)
        self._memory = cache.new_empty(rows, heads, self._columns, size)
        self._memory[:, :, :columns], self._memory[:, :, columns:] = cache, 0
        self._features, self._strides = (rows, heads, size), self._memory.stride()
        self.start, self.end = 0, columns - 1
        self.grow()

    def grow(self) -> Tensor:
        """By a column. Its cache is detached, or Dynamo would guard on the whole room too."""
        (rows, heads, size), start = self._features, self.start
        self.end += 1
        self.cache = self._memory.as_strided(
            (rows, heads, self.end - start, size), self._strides, start * size
        ).detach()
        return self.cache

    def takes_back(self, cache: Tensor) -> bool:
        """Whether this is its cache, less any columns that a window has left behind."""
        if cache is self.cache:
            return True
        if cache.ndim != 4 or (start := self.end - cache.shape[2]) < 0:
            return False
        own = self._memory[:, :, start : self.end]
        if is_own := (cache.data_ptr(), cache.shape, cache.stride()) == (own.data_ptr(), own.shape, own.stride()):
            self.start, self.cache = start, cache
        return is_own

    @property
    def is_full(self) -> bool:
        """Dynamo would compile apart for a cache that filled it, and so was contiguous."""
        return self.end + 2 >= self._columns

    def enlarge(self) -> None:
        self.alike = max(0, self.alike - self.start)
        self._move_in(self.cache)

    def reorder(self, sources: Tensor) -> None:
        """Each sequence takes the entries of another beam of its prompt."""
        differing = self._memory[:, :, max(self.start, self.alike) : self.end]
        differing.copy_(differing.index_select(0, sources.to(differing.device)))


@dataclasses.dataclass
class StepOffer:
    """What the caller of one decode step vouches for."""

    live: Tensor | None = None  # [sequences]: nothing reads the results of those that are zero here, now or later
    rooms: dict[int, Room] = dataclasses.field(default_factory=dict)  # by the id of each one's cache
    shared: Shared | None = None
    grown: set[int] = dataclasses.field(default_factory=set)  # the ids of the caches that have grown in them


# The offer that the running graph has accepted, if there is one.
ACCEPTED: contextvars.ContextVar[StepOffer | None] = contextvars.ContextVar("ragged_step", default=None)
active_step = ACCEPTED.get


def extended(cache: Tensor) -> Tensor:
    """The cache with one more column, of zeros. It is a copy unless it has a room."""
    step = active_step()
    room = step.rooms.pop(id(cache), None) if step else None
    if not (step and room and room.cache is cache):
        return F.pad(cache, (0, 0, 0, 1)).contiguous(memory_format=torch.contiguous_format)
    step.grown.add(id(cache := room.grow()))
    return cache
