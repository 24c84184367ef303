"""Caches with room to grow, so that a decode step adds its column without copying the others.

A view of one isn't contiguous, and shares its memory with the last step's. So only an integration that owns the cache
for the time being makes rooms, and offers them to a call as a `Step`.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.core import stats
from ragged_compile.ops.shared_keys import Shared

_LEAST_SPARE = 64  # columns


class Room:
    """Its cache is the columns from `start` to `end`. Those after are zero."""

    alike = 0  # before this column, the beams of a prompt are equal

    def __init__(self, cache: Tensor) -> None:
        self._move_in(cache)

    def _move_in(self, cache: Tensor) -> None:
        rows, heads, columns, size = cache.shape
        self._memory = cache.new_empty(rows, heads, columns + max(_LEAST_SPARE, columns // 4), size)
        self._memory[:, :, :columns], self._memory[:, :, columns:] = cache, 0
        self.start, self.end, self._address, self._strides = 0, columns, self._memory.data_ptr(), self._memory.stride()
        self._features, self._column_bytes, self._columns = (
            (rows, heads, size),
            size * cache.itemsize,
            self._memory.shape[2],
        )

    def cache(self) -> Tensor:
        """Detached, or Dynamo would guard on the whole room too."""
        (rows, heads, size), start = self._features, self.start
        return self._memory.as_strided((rows, heads, self.end - start, size), self._strides, start * size).detach()

    def takes_back(self, cache: Tensor) -> bool:
        """Whether this is its cache, less any columns that a window has left behind."""
        rows, heads, columns, size = cache.shape
        is_own = cache.data_ptr() == self._address + (self.end - columns) * self._column_bytes and columns <= self.end
        if is_own := is_own and (rows, heads, size) == self._features and cache.stride() == self._strides:
            self.start = self.end - columns
        return is_own

    @property
    def is_full(self) -> bool:
        """Dynamo would compile apart for a cache that filled it, and so was contiguous."""
        return self.end + 2 >= self._columns

    def enlarge(self) -> None:
        self.alike = max(0, self.alike - self.start)
        self._move_in(self.cache())

    def reorder(self, sources: Tensor) -> None:
        """Each sequence takes the entries of another beam of its prompt."""
        differing = self._memory[:, :, max(self.start, self.alike) : self.end]
        differing.copy_(differing.index_select(0, sources.to(differing.device)))


@dataclasses.dataclass
class Step:
    """What the caller of one decode step vouches for."""

    live: Tensor | None = None  # [sequences]: nothing reads the results of those that are zero here, now or later
    rooms: dict[int, Room] = dataclasses.field(default_factory=dict)  # by the address of each one's cache
    shared: Shared | None = None
    grown: set[int] = dataclasses.field(default_factory=set)  # the addresses of the caches that grew in their rooms


def active_step() -> Step | None:
    call = stats.active_call()
    return call.step if call else None


def extended(cache: Tensor) -> Tensor:
    """The cache with one more column, of zeros. It is a copy unless it has a room."""
    step, address = active_step(), cache.data_ptr()
    room = step.rooms.pop(address, None) if step else None
    if not (step and room and room.takes_back(cache)):
        return F.pad(cache, (0, 0, 0, 1)).contiguous(memory_format=torch.contiguous_format)
    room.end += 1
    step.grown.add(address)
    return room.cache()
