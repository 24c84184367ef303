"""The plan of a batch, which all layers and all kernels share."""

import dataclasses
import enum
import functools
import itertools
import operator
from typing import Any, NamedTuple

from torch import Tensor


class Pattern(enum.IntEnum):
    """What the intervals of every segment amount to."""

    FULL = 0
    CAUSAL = 1  # the last query lines up with the last key, and a segment with keys has at least one per query
    WINDOW = 2  # likewise; query i sees keys i - left to i + right
    INTERVALS = 3


class Segment(NamedTuple):
    q_start: int
    q_end: int
    k_start: int
    k_end: int


def aligned(length: int) -> int:
    """Each part of the table starts on 16 bytes, which kernels may assume."""
    return -(-length // 4) * 4


def _parse(header: Tensor) -> tuple[Pattern, tuple[int, int], int, bool, list[int], list[int]]:
    pattern, left, right, size, indexed, *offsets = header.tolist()
    half = len(offsets) // 2
    return Pattern(pattern), (left, right), size, bool(indexed), offsets[:half], offsets[half:]


@dataclasses.dataclass(eq=False)
class Plan:
    """Query i sees keys [lo[i], hi[i]), counted through `key_index` if there is one.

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
    static: bool = False  # see StaticPlan
    replayed_by_user: bool = False
    choices: dict[Any, Any] = dataclasses.field(default_factory=dict)  # of kernel, by option and Config
    resources: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what kernels keep for this plan
    derived: dict[Any, Any] = dataclasses.field(default_factory=dict)  # and for its current layout

    @staticmethod
    def of(table: Tensor, header: Tensor) -> "Plan":
        """Parses the header once, for all the layers that share it."""
        plan = getattr(header, "_plan", None)
        if plan is None or (plan.table is not table and plan.table.data_ptr() != table.data_ptr()):
            plan = header._plan = Plan(table, *_parse(header))  # type: ignore[attr-defined]
        return plan

    def with_parts(self, parts: list[Tensor]) -> Tensor:
        """For a table that is laid out otherwise. Returns a header that `of` takes for this plan."""
        self._parts, header = parts, self.table.new_empty(0, device="cpu")
        header._plan = self  # type: ignore[attr-defined]
        return header

    def reread(self, header: Tensor) -> None:
        *_, self.q_offsets, self.k_offsets = _parse(header)
        self.derived.clear()

    def transient(self) -> "Plan":
        return dataclasses.replace(self, static=False, replayed_by_user=False)

    def check_rows(self, queries: int, keys: int, capturing: bool) -> None:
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
        """Of lo, hi, query offsets and key index, which is 0 if there is none."""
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
        """Those that have queries."""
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
        """One query a segment, which sees all its keys in a cache."""
        return self.indexed and not self.static and self.pattern is Pattern.FULL and self.longest[0] == 1

    @property
    def has_blind_segment(self) -> bool:
        return self.q_offsets != self.k_offsets and any(s.k_start == s.k_end for s in self.segments)

    def visible_rows(self, keys: Tensor) -> Tensor:
        """K or V in the order that intervals count them."""
        return keys if self.key_index is None else keys.index_select(0, self.key_index)
