"""Plans a decode step: which of a cache's keys each live sequence sees, and where its new entry goes.

Real steps and the dummy ones of a warm-up are planned alike.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.kernels.attention.cascade import Cascade
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.ops import host_transfer
from ragged_compile.ops.attention_plan import plan_groups
from ragged_compile.ops.decode.rooms import active_step
from ragged_compile.ops.decode.shared_keys import Shared
from ragged_compile.ops.large_scores import limit_for, strong_fill
from ragged_compile.ops.layout import Rows
from ragged_compile.ops.row_expressions import Ref, resolve
from ragged_compile.ops.visibility import HIDES

_WEAK_FILLS = HIDES, -1e8, -math.inf  # A fill between two of these counts as the higher one.


@dataclasses.dataclass(frozen=True)
class StepSpec:
    """The description of one mask of a decode step."""

    space: int
    mask: Ref | None  # The mask as attention takes it, which is read by value.
    column: Ref | None  # The column at which a static cache takes the new entry. None means the last column.
    blind_rows_are_zero: bool
    source: str
    score_limit: float = 0.0  # The limit on scores, from `large_scores`, for a fill that the graph itself holds.

    def full_mask(self, values: Sequence[Any]) -> Tensor | None:
        """Returns this call's mask with four axes, or None if there is no mask."""
        mask = resolve(self.mask, values)
        return mask if mask is None or mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]

    def device_facts(self, values: Sequence[Any]) -> list[Tensor]:
        """Returns the tensors that `Sight` needs on the host, in the order in which it takes them."""
        facts = [] if self.column is None else [values[self.column.index].int()]
        if (mask := self.full_mask(values)) is None:
            return facts
        if mask.dtype == torch.bool:
            return [*facts, mask.any(1)[:, 0] if mask.shape[1] > 1 else mask[:, 0, 0]]
        hidden = (mask <= mask.amax(3, keepdim=True) + HIDES).all(1, keepdim=True)
        weak = [(hidden & (mask > max(fill, strong_fill(mask.dtype)))).any() for fill in _WEAK_FILLS[1:]]
        return [*facts, ~hidden[:, 0, 0], mask.masked_fill(hidden, 0).any(), *weak]


class Sight:
    """What the host knows of one mask on one decode step: the keys that it shows, and any bias or limit on scores."""

    def __init__(self, spec: StepSpec, values: Sequence[Any], facts: Iterator[Tensor]) -> None:
        mask, self.spec = spec.full_mask(values), spec
        self.column = None if spec.column is None else int(next(facts))
        self.keys = None if mask is None else next(facts)  # [sequences or 1, columns or 1]
        is_bias = mask is not None and (mask.shape[1] > 1 if mask.dtype == torch.bool else bool(next(facts)))
        self.bias = mask if is_bias else None
        self.score_limit = spec.score_limit
        if mask is not None and mask.dtype != torch.bool:
            limits = [limit_for(fill, torch.float32) for fill in _WEAK_FILLS[:-1] if next(facts)]
            self.score_limit = min(filter(None, [spec.score_limit, *limits]), default=0.0)
        self._blind_rows_are_zero = spec.blind_rows_are_zero and (mask is None or mask.dtype == torch.bool)

    def check(self, live: Tensor) -> None:
        """Refuses the call if a live sequence sees no key, unless the model's attention gives zeros for such a row."""
        if self._blind_rows_are_zero or self.keys is None:
            return
        is_boolean = self.bias is not None and self.bias.dtype == torch.bool
        if (live & ~self.keys.any(1)).any() or (is_boolean and not self.bias.any(3).all()):  # type: ignore[union-attr]
            raise Refusal(Reason.HIDDEN_ROW, "a row that the model reads has all its keys hidden", self.spec.source)

    @property
    def hides_a_key(self) -> bool:
        return self.keys is not None and not self.keys.all()


class CachePlan(NamedTuple):
    """A step's plan for the caches of one width and pitch.

    Key (sequence, column) is row `sequence * pitch + column`.
    """

    table: Tensor
    header: Tensor
    column: int
    scores: dict[str, Any]  # The arguments that `ragged::run` needs for a bias, or for a weak fill.
    cascade: Cascade | None
    weakly_hidden: Tensor | None  # The rows of the keys that only a finite fill hides from a live sequence.

    @property
    def plan(self) -> Plan:
        return Plan.of(self.table, self.header)


class DecodePlan:
    """The plans of one decode step under one mask, each made when a layer first asks for it.

    `live` is [sequences], on the host. The packed rows from its count up to `size` are filler.
    """

    def __init__(self, sight: Sight, live: Tensor, size: int, rows: Rows) -> None:
        self.sight, self._live, self._size, self._rows = sight, live, size, rows
        self.count, self.is_whole, self._device = rows.count, rows.count == len(live), rows.places.device
        self._step, self._plans = active_step(), dict[tuple[int, int, bool], CachePlan]()

    @functools.cached_property
    def sequences(self) -> Tensor:
        """The sequence of each packed row but the filler, on the device."""
        return self._rows.column[: self.count].contiguous()

    def may_share(self, keys: Tensor, values: Tensor) -> bool:
        """Tells whether the offer's shared prefixes hold for these caches, which must have grown in their rooms."""
        step = self._step
        return bool(step and step.shared and id(keys) in step.grown and id(values) in step.grown)

    def of(self, keys: Tensor, values: Tensor, pitch: int) -> CachePlan:
        """Returns the plan for these caches."""
        step, may_share = self._step, self.may_share(keys, values)
        if (key := (keys.shape[2], pitch, may_share)) not in self._plans:
            self._plans[key] = self._plan(key[0], pitch, step.shared if step and may_share else None)
        return self._plans[key]

    def _plan(self, width: int, pitch: int, shared: Shared | None) -> CachePlan:
        column = width - 1 if self.sight.column is None else self.sight.column
        if not 0 <= column < width:
            raise Refusal(Reason.UNSUPPORTED_GRAPH, f"column {column} lies outside the cache", self.sight.spec.source)
        running.count("plans")
        live = self._live[:, None]
        seen = (live if self.sight.keys is None else self.sight.keys & live).expand(len(live), width)
        counts, places = seen.sum(1)[self._live].tolist(), seen.nonzero()
        key_rows, scores, cascade = torch.add(places[:, 1], places[:, 0], alpha=pitch), dict[str, Any](), None
        if self.sight.bias is not None:
            asking = self._rows.places.flip(1).contiguous()
            scores = {"bias": self.sight.bias, "q_places": asking, "k_places": self._upload(places.contiguous())}
        elif shared and all(counts) and not self.sight.score_limit:
            key_rows, cascade = self._cascade(shared, seen, places, key_rows, pitch)
        weakly_hidden = None
        if self.sight.score_limit:
            scores["score_limit"], (sequences, columns) = self.sight.score_limit, (live & ~seen).nonzero().T
            weakly_hidden = self._upload(torch.add(columns, sequences, alpha=pitch))
        table, header = plan_groups([1] * len(counts), counts, self._size, key_rows)
        return CachePlan(self._upload(table), header, column, scores, cascade, weakly_hidden)

    def _upload(self, tensor: Tensor) -> Tensor:
        return host_transfer.to_device(tensor, self._device)

    def _cascade(
        self, shared: Shared, seen: Tensor, places: Tensor, key_rows: Tensor, pitch: int
    ) -> tuple[Tensor, Cascade | None]:
        """Returns new key rows and, if live sequences share a prefix, a cascade that attends to each prefix only once.

        The new key rows read each prefix from its leader's cache, which saves time even where the cascade doesn't.
        """
        leaders, starts, lengths = shared
        column = torch.arange(seen.shape[1], device="cpu")
        in_prefix = (column >= starts[:, None]) & (column < (starts + lengths)[:, None]) & self._live[:, None]
        if (in_prefix & ~seen).any():
            return key_rows, None
        firsts, is_shared = leaders * pitch + starts[leaders], in_prefix[seen]
        redirected = torch.where(is_shared, (firsts - starts)[places[:, 0]] + places[:, 1], key_rows)
        groups, order = torch.where(lengths > 0, leaders, len(leaders))[self._live].sort(stable=True)
        named, members = (each.tolist() for each in groups.unique_consecutive(return_counts=True))
        spans = [(int(firsts[leader]), int(lengths[leader])) if leader < len(leaders) else (0, 0) for leader in named]
        if not any(count > 1 and length for count, (_, length) in zip(members, spans, strict=True)):
            return redirected, None
        prefixes = torch.cat([torch.arange(first, first + length, device="cpu") for first, length in spans])
        own_counts = (seen & ~in_prefix).sum(1)[self._live].tolist()
        plans = (
            plan_groups(members, [length for _, length in spans], self.count, prefixes),
            plan_groups([1] * self.count, own_counts, self._size, key_rows[~is_shared]),
        )
        together, apart = (Plan.of(self._upload(table), header) for table, header in plans)
        return redirected, Cascade(together, apart, self._upload(order), self._upload(order.argsort()))
