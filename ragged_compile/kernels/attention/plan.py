"""The plan of a batch, which all layers and all kernels share."""

import dataclasses
import enum
import functools
import itertools
import operator
from typing import Any, NamedTuple

from torch import Tensor


class Pattern(enum.IntEnum):
    """The simplest mask that describes the intervals of every segment."""

    FULL = 0
    CAUSAL = 1  # The last query lines up with the last key, and a segment with keys has at least one per query.
    WINDOW = 2  # They line up as for CAUSAL, and query i sees the keys from i - left to i + right.
    INTERVALS = 3


class Segment(NamedTuple):
    """A range of queries and a range of keys that no attention crosses, such as one sequence."""

    q_start: int
    q_end: int
    k_start: int
    k_end: int


def aligned(length: int) -> int:
    """Rounds a count of int32s up to 16 bytes. Kernels may assume that each part of the table starts on 16 bytes."""
    return -(-length // 4) * 4


def _parse(header: Tensor) -> tuple[Pattern, tuple[int, int], int, bool, list[int], list[int]]:
    pattern, left, right, size, indexed, *offsets = header.tolist()
    half = len(offsets) // 2
    return Pattern(pattern), (left, right), size, bool(indexed), offsets[:half], offsets[half:]


@dataclasses.dataclass(eq=False)
class Plan:
    """The layout of one batch: query i sees keys [lo[i], hi[i]), counted through `key_index` if there is one.

    Segments cut queries and keys so that no interval crosses a cut. Rows from the last
    offset to `size` are filler, with empty intervals.

    The ops pass a plan as two int32 tensors. `table`, on the device, holds lo, hi, the query and key
    offsets, and the key index. `header`, on the host, holds the fields from `pattern` to `k_offsets`.
    """

    table: Tensor
    pattern: Pattern
    window: tuple[int, int]
    size: int
    indexed: bool
    q_offsets: list[int]
    k_offsets: list[int]
    static: bool = False  # It stays at one address and takes new layouts, so that a captured graph can read it.
    replayed_by_user: bool = False  # It is static, and the user's own graph replays it.
    choices: dict[Any, Any] = dataclasses.field(default_factory=dict)  # The kernels are kept by option and Config.
    resources: dict[Any, Any] = dataclasses.field(default_factory=dict)  # Kernels keep these as long as the plan.
    derived: dict[Any, Any] = dataclasses.field(default_factory=dict)  # These last until its layout changes.

    @staticmethod
    def of(table: Tensor, header: Tensor) -> "Plan":
        """Returns the plan of a table and a header. It is kept on the header, so all the layers share one parse."""
        plan = getattr(header, "_plan", None)
        if plan is None or (plan.table is not table and plan.table.data_ptr() != table.data_ptr()):
            plan = header._plan = Plan(table, *_parse(header))  # type: ignore[attr-defined]
        return plan

    def with_parts(self, parts: list[Tensor]) -> Tensor:
        """Sets the five parts of a table that has another layout, and returns a header that `of` maps to this plan."""
        self._parts, header = parts, self.table.new_empty(0, device="cpu")
        header._plan = self  # type: ignore[attr-defined]
        return header

    def reread(self, header: Tensor) -> None:
        """Takes the offsets of a new layout, and drops what was derived from the old one."""
        *_, self.q_offsets, self.k_offsets = _parse(header)
        self.derived.clear()

    def transient(self) -> "Plan":
        """Returns a copy of this plan that isn't static."""
        return dataclasses.replace(self, static=False, replayed_by_user=False)

    def check_rows(self, queries: int, keys: int, capturing: bool) -> None:
        """Raises `ValueError` unless the plan suits these numbers of queries and keys."""
        fewest = self.q_offsets[-1] if self.static and not capturing else self.size
        if not fewest <= queries <= self.size:
            expected = self.size if fewest == self.size else f"{fewest} to {self.size}"
            why = " (a capture needs max_tokens rows, to serve later layouts)" if capturing else ""
            raise ValueError(f"the plan is for {expected} tokens{why}, but q has {queries}")
        if keys < self.k_offsets[-1] and not self.indexed:
            raise ValueError(f"the plan is for {self.k_offsets[-1]} keys, but k has {keys}")

    @functools.cached_property
    def _parts(self) -> list[Tensor]:
        lengths = [self.size] * 2 + [len(self.q_offsets)] * 2 + [self.k_offsets[-1] * self.indexed]
        starts = itertools.accumulate(map(aligned, lengths), initial=0)
        return [self.table[start : start + length] for start, length in zip(starts, lengths, strict=False)]

    @property
    def addresses(self) -> tuple[int, int, int, int]:
        """The addresses of lo, hi, the query offsets and the key index. The last is 0 if there is no index."""
        lo, bounds, offsets = self.table.data_ptr(), 4 * aligned(self.size), 4 * aligned(len(self.q_offsets))
        return lo, lo + bounds, lo + 2 * bounds, (lo + 2 * bounds + 2 * offsets) * self.indexed

    @property
    def intervals(self) -> tuple[Tensor, Tensor]:
        return self._parts[0], self._parts[1]

    @property
    def device_offsets(self) -> tuple[Tensor, Tensor]:
        return self._parts[2], self._parts[3]

    @property
    def key_index(self) -> Tensor | None:
        return self._parts[4] if self.indexed else None

    @property
    def segments(self) -> list[Segment]:
        """The segments that have queries."""
        if "segments" not in self.derived:
            pairs = zip(itertools.pairwise(self.q_offsets), itertools.pairwise(self.k_offsets), strict=True)
            self.derived["segments"] = [Segment(*queries, *keys) for queries, keys in pairs if queries[0] < queries[1]]
        return self.derived["segments"]

    @property
    def longest(self) -> tuple[int, int]:
        """The most queries and the most keys in any segment."""
        if "longest" not in self.derived:
            lengths = (map(operator.sub, offsets[1:], offsets) for offsets in (self.q_offsets, self.k_offsets))
            self.derived["longest"] = tuple(max(each, default=0) for each in lengths)
        return self.derived["longest"]

    @property
    def is_decode(self) -> bool:
        """Whether each segment has at most one query, which sees all of that segment's keys in a cache."""
        return self.indexed and not self.static and self.pattern is Pattern.FULL and self.longest[0] == 1

    @property
    def has_blind_segment(self) -> bool:
        """Whether some segment has queries but no keys."""
        return self.q_offsets != self.k_offsets and any(s.k_start == s.k_end for s in self.segments)

    def visible_rows(self, keys: Tensor) -> Tensor:
        """Returns the rows of K or V in the order that intervals count them. With a key index, that is a copy."""
        return keys if self.key_index is None else keys.index_select(0, self.key_index)
