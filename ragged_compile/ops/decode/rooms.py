"""Caches with room to grow, so that a decode step adds its column without copying the others.

Such a cache isn't contiguous, and shares its memory with the last step's. So only an integration that owns the cache
for the time being makes rooms, and offers them to a call as a `StepOffer`.
"""

import contextvars
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.decode.shared_keys import Shared

_LEAST_SPARE = 64  # A new room has at least this many spare columns.


class Room:
    """The memory in which one cache grows. The cache is the columns from `start` to `end`, and those after are zero."""

    alike = 0  # Before this column, all the beams of a prompt are equal.

    def __init__(self, cache: Tensor) -> None:
        self._move_in(cache)

    def _move_in(self, cache: Tensor) -> None:
        sequences, heads, columns, size = cache.shape
        self._columns = columns + max(_LEAST_SPARE, columns // 4)
        self._memory = cache.new_empty(sequences, heads, self._columns, size)
        self._memory[:, :, :columns], self._memory[:, :, columns:] = cache, 0
        self._features, self._strides = (sequences, heads, size), self._memory.stride()
        self.start, self.end = 0, columns - 1
        self.grow()

    def grow(self) -> Tensor:
        """Widens the cache by one column, and returns it.

        It is detached, or Dynamo would guard on the whole room too.
        """
        (sequences, heads, size), start = self._features, self.start
        self.end += 1
        shape = sequences, heads, self.end - start, size
        self.cache = self._memory.as_strided(shape, self._strides, start * size).detach()
        return self.cache

    def takes_back(self, cache: Tensor) -> bool:
        """Adopts `cache` if it is this room's, less any columns that a window has dropped, and tells whether it did."""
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
        """Whether the room must be enlarged. A cache that filled it would be contiguous, and make Dynamo recompile."""
        return self.end + 2 >= self._columns

    def enlarge(self) -> None:
        self.alike = max(0, self.alike - self.start)
        self._move_in(self.cache)

    def reorder(self, sources: Tensor) -> None:
        """Gives each sequence the entries of the one that `sources` names, which must be a beam of the same prompt."""
        differing = self._memory[:, :, max(self.start, self.alike) : self.end]
        differing.copy_(differing.index_select(0, sources.to(differing.device)))


@dataclasses.dataclass
class StepOffer:
    """What the caller of one decode step vouches for: which sequences are live, and the caches' rooms and prefixes."""

    live: Tensor | None = None  # This is [sequences], and zero for each one whose results nothing reads, now or later.
    rooms: dict[int, Room] = dataclasses.field(default_factory=dict)  # The key is the id of each room's cache.
    shared: Shared | None = None
    grown: set[int] = dataclasses.field(default_factory=set)  # The ids of the caches that have grown in a room.


# The offer that the running graph has accepted, if there is one.
ACCEPTED: contextvars.ContextVar[StepOffer | None] = contextvars.ContextVar("ragged_step", default=None)
active_step = ACCEPTED.get


def extended(cache: Tensor) -> Tensor:
    """Returns the cache with one more column, of zeros. The result is a copy unless the cache has a room."""
    step = active_step()
    room = step.rooms.pop(id(cache), None) if step else None
    if not (step and room and room.cache is cache):
        return F.pad(cache, (0, 0, 0, 1)).contiguous(memory_format=torch.contiguous_format)
    step.grown.add(id(cache := room.grow()))
    return cache
