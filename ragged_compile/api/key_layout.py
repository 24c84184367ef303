"""Where an `AttentionState`'s keys lie, and which of them each query sees."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ragged_compile.ops import attention_plan

_FARTHEST = 1 << 40  # No sequence is this long, and a position plus this can't overflow.

Integers = Tensor | Sequence[int] | Sequence[Sequence[int]]


class Pool(NamedTuple):
    """The layout of a paged KV cache."""

    pages: int
    page_size: int
    pitch: int  # The number of rows from one page's start to the next. Other tensors may lie between pages.


@dataclasses.dataclass(frozen=True)
class Reach:
    """The limits on which keys a query sees: a causal mask, a sliding window, and chunks."""

    causal: bool
    window: int | None
    chunk: int | None

    def bounds(self, position: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the first key that a query at each position sees, and the key after its last."""
        first, end = torch.zeros_like(position), position + 1 if self.causal else length
        if self.window and self.window < _FARTHEST:
            first, end = first.maximum(position - self.window + 1), end.minimum(position + self.window)
        if self.chunk and self.chunk < _FARTHEST:
            start = position // self.chunk * self.chunk
            first, end = first.maximum(start), end.minimum(start + self.chunk)
        return first, end


def _integers(name: str, given: Integers, axes: int, segments: int) -> Tensor:
    """Checks a user's table and returns an int64 copy on the host, because an engine rewrites its tables in place."""
    try:
        values = torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a tensor or an even list of ints ({error})") from None
    if values.numel() and values.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype int32 or int64, not {values.dtype}")
    if values.ndim != axes or len(values) != segments:
        wanted = f"[{segments} segments{', most pages' * (axes - 1)}]"
        raise ValueError(f"{name} has shape {list(values.shape)}, not {wanted}")
    return values.to(torch.int64, copy=True)


def _first(wrong: Tensor) -> list[int] | None:
    """Returns the index of the first true element, or None if there is none."""
    return wrong.nonzero()[0].tolist() if wrong.any() else None


class KeyLayout:
    """The keys of a batch in which each segment's queries are the last of its keys.

    Keys that no query sees aren't read, so their pages may already have been freed.
    """

    def __init__(self, offsets: list[int], kv_lens: Integers | None, page_table: Integers | None, reach: Reach) -> None:
        queries, segments = torch.tensor(offsets, device="cpu").diff(), len(offsets) - 1
        if page_table is not None and kv_lens is None:
            raise ValueError("a page_table needs kv_lens, the number of keys in each segment")
        self._lengths = queries if kv_lens is None else _integers("kv_lens", kv_lens, 1, segments)
        self.pages = None if page_table is None else _integers("page_table", page_table, 2, segments)
        if at := _first(self._lengths < queries):
            counts = f"{int(self._lengths[at[0]])} keys, fewer than its {int(queries[at[0]])} queries"
            raise ValueError(f"segment {at[0]} has {counts}; kv_lens counts the new keys too")
        self.keys = int(self._lengths.sum())
        segment, self._own = torch.repeat_interleave(queries), (queries > 0).nonzero()[:, 0]
        ends = queries.cumsum(0)
        position = torch.arange(offsets[-1], device="cpu") + (self._lengths - ends)[segment]
        first, end = reach.bounds(position, self._lengths[segment])
        # `_own` lists the segments that have queries. Each sees `_counts` keys, from position `_starts` on.
        self._starts = first[(ends - queries)[self._own]]
        self._counts = self._lengths[self._own] - self._starts
        # The plan numbers only the keys that are seen, one segment after another.
        keys_before = self._counts.cumsum(0) - self._counts
        shift = torch.zeros_like(queries).index_copy_(0, self._own, keys_before - self._starts)
        self._intervals = first + shift[segment], end + shift[segment]
        self._queries = queries[self._own]

    def _places(self) -> tuple[Tensor, Tensor]:
        """Returns the segment and the position of each key that some query sees."""
        at = torch.repeat_interleave(self._counts)
        shift = self._starts - self._counts.cumsum(0) + self._counts
        return self._own[at], torch.arange(len(at), device="cpu") + shift[at]

    def _rows_in_pages(self, pool: Pool) -> Tensor:
        """Returns the paged cache's row for each key that some query sees."""
        page_size = pool.page_size
        assert self.pages is not None
        if at := _first(self._lengths > self.pages.shape[1] * page_size):
            room = f"{self.pages.shape[1]} pages of {page_size} hold"
            raise ValueError(f"segment {at[0]} has {int(self._lengths[at[0]])} keys, more than the page_table's {room}")
        segment, position = self._places()
        pages = self.pages[segment, position // page_size]
        if at := _first((pages < 0) | (pages >= pool.pages)):
            place = f"page_table[{int(segment[at[0]])}, {int(position[at[0]]) // page_size}]"
            raise ValueError(f"{place} is {int(pages[at[0]])}, but the cache has {pool.pages} pages")
        return pages * pool.pitch + position % page_size

    def planned(self, pool: Pool | None) -> tuple[Tensor, Tensor]:
        """Returns the plan's table and header. A layout with a page table needs `pool`."""
        rows = None
        if pool:
            rows = self._rows_in_pages(pool)
        elif int(self._counts.sum()) != self.keys:
            segment, position = self._places()
            rows = (self._lengths.cumsum(0) - self._lengths)[segment] + position
        return attention_plan.plan_intervals(*self._intervals, self._queries, self._counts, rows)
