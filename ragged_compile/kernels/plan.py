"""What every kernel is given: a plan of the batch, and the attention's configuration."""

import dataclasses
import enum
import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pattern(enum.IntEnum):
    """What the intervals of every segment amount to."""

    FULL = 0
    CAUSAL = 1  # aligned bottom-right
    INTERVALS = 2


class Config(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, scale: float) -> "Config":
        return Config(q.shape[1], k.shape[1], q.shape[2], v.shape[2], scale, q.dtype, q.device)


class Segment(NamedTuple):
    q_start: int
    q_end: int
    k_start: int
    k_end: int


def aligned(length: int) -> int:
    """Each part of the table starts on 16 bytes, which kernels may assume."""
    return -(-length // 4) * 4


@dataclasses.dataclass(eq=False)
class Plan:
    """Query i sees keys [lo[i], hi[i]), counted through `key_index` if there is one.

    Segments cut queries and keys so that no interval crosses a cut. Rows from the last
    offset to `size` are filler, with empty intervals.

    The ops pass a plan as two int32 tensors. `table`, on the device, holds lo, hi, the query and key
    offsets, and the key index. `header`, on the host, holds pattern, size, indexed, and the offsets again.
    """

    table: Tensor
    pattern: Pattern
    size: int
    indexed: bool
    q_offsets: list[int]
    k_offsets: list[int]
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)  # kernels' own preparations

    @staticmethod
    def of(table: Tensor, header: Tensor) -> "Plan":
        """Parses the header once, for all the layers that share it."""
        plan = getattr(header, "_plan", None)
        if plan is None or plan.table is not table:
            pattern, size, indexed, *offsets = header.tolist()
            half = len(offsets) // 2
            plan = Plan(table, Pattern(pattern), size, bool(indexed), offsets[:half], offsets[half:])
            header._plan = plan  # type: ignore[attr-defined]
        return plan

    @functools.cached_property
    def _parts(self) -> list[Tensor]:
        lengths = [self.size] * 2 + [len(self.q_offsets)] * 2 + [self.k_offsets[-1] * self.indexed]
        starts = itertools.accumulate(map(aligned, lengths), initial=0)
        return [self.table[start : start + length] for start, length in zip(starts, lengths, strict=False)]

    @property
    def intervals(self) -> tuple[Tensor, Tensor]:
        return self._parts[0], self._parts[1]

    @property
    def device_offsets(self) -> tuple[Tensor, Tensor]:
        return self._parts[2], self._parts[3]

    @property
    def key_index(self) -> Tensor | None:
        return self._parts[4] if self.indexed else None

    @functools.cached_property
    def segments(self) -> list[Segment]:
        pairs = zip(itertools.pairwise(self.q_offsets), itertools.pairwise(self.k_offsets), strict=True)
        return [Segment(*queries, *keys) for queries, keys in pairs if queries[0] < queries[1]]

    def visible_rows(self, keys: Tensor) -> Tensor:
        """K or V in the order that intervals count them."""
        return keys if self.key_index is None else keys.index_select(0, self.key_index)
