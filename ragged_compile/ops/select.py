"""Select: finds each row set and each query's run of keys, with the call's one device-to-host read."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile._remarks import Reason, Refusal, Remark
from ragged_compile.ops import transfer
from ragged_compile.ops.layout import Rows
from ragged_compile.ops.rowsets import ALL, Evaluator, Need, Read, Ref, resolve


@dataclasses.dataclass(frozen=True)
class SpaceSpec:
    rows: Ref | int
    columns: Ref | int
    device: torch.device
    packed: Need  # the space's one row set


@dataclasses.dataclass(frozen=True)
class MaskSpec:
    """Query q sees key k if k is in `keys`, q is in `queries`, k - q is within `band`, and `pairs` holds."""

    query_space: int
    key_space: int
    keys: Need
    queries: Need
    band: tuple[int | None, int | None]
    pairs: Ref | None  # [rows or 1, heads or 1, queries, keys], read by value
    must_see_a_key: Need  # a finite fill spreads a blind query over all keys, so these rows can't be blind
    source: str


class Runs(NamedTuple):
    """Each query's visible keys lie in columns [first, end)."""

    first: Tensor
    end: Tensor


def read_runs(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reads a dense mask by value: `Runs`, and whether they miss a gap or a difference between heads."""
    visible = pairs[:, 0]
    seen = visible.any(1)
    as_bytes = visible.to(torch.uint8)
    count = visible.sum(2, dtype=torch.int32)
    first = as_bytes.argmax(2)
    end = (visible.shape[2] - as_bytes.flip(2).argmax(2)) * (count > 0)
    seen_before = torch.nn.functional.pad(seen.cumsum(1), (1, 0))
    irregular = (seen_before.gather(1, end) - seen_before.gather(1, first) != count).any()
    if pairs.shape[1] > 1:
        irregular |= (pairs != pairs[:, :1]).any()
    return first.int(), end.int(), irregular


@dataclasses.dataclass(frozen=True, eq=False)
class Selector:
    """What one rewritten graph asks of `select`."""

    spaces: tuple[SpaceSpec, ...]
    masks: tuple[MaskSpec, ...]
    unpacked: tuple[Need, ...]
    vetoes: tuple[tuple[Ref, Remark], ...]  # the call runs padded if one of these values is true

    @functools.cached_property
    def reads(self) -> tuple[Read, ...]:
        needs = [space.packed for space in self.spaces] + list(self.unpacked)
        needs += [need for mask in self.masks for need in (mask.keys, mask.queries, mask.must_see_a_key)]
        return tuple({atom for need in needs for atom in need.reads()})

    def select(self, *values: Any) -> "Selection":
        return Selection(self, values)


class Selection:
    """One call's row sets, on the host. The dispatcher may raise `sizes` to buckets before anything is planned."""

    def __init__(self, selector: Selector, values: tuple[Any, ...]) -> None:
        self.selector, self._cut = selector, False
        self.shapes = [(resolve(s.rows, values), resolve(s.columns, values)) for s in selector.spaces]
        dense = [mask for mask in selector.masks if mask.pairs]
        facts = [atom.read(values, *self.shapes[atom.space]) for atom in selector.reads]
        facts += [values[ref.index] for ref, _ in selector.vetoes]
        facts += [fact for mask in dense for fact in read_runs(resolve(mask.pairs, values))]
        on_host = iter(transfer.to_host(facts))

        self.evaluate = Evaluator(values, self.shapes, {atom: next(on_host) for atom in selector.reads})
        for _, remark in selector.vetoes:
            if next(on_host):
                raise Refusal(remark.reason, remark.detail, remark.source)
        self._dense_runs: dict[MaskSpec, Runs] = {}
        for mask in dense:
            self._dense_runs[mask] = Runs(next(on_host), next(on_host))
            if next(on_host):
                raise Refusal(Reason.IRREGULAR_MASK, "a query's keys have gaps, or differ by head", mask.source)
        for mask in selector.masks:
            if mask.must_see_a_key.terms:
                self._refuse_blind_queries(mask)

        self._set_members([self.evaluate(space.packed, index) for index, space in enumerate(selector.spaces)])
        self.segments = 0  # if set, every plan has this many, so that it fits a static one

    def _set_members(self, members: list[Tensor]) -> None:
        self.members = members
        self._places = [each.nonzero() for each in members]
        self.sizes = self.counts = [places.shape[0] for places in self._places]

    @property
    def padded_tokens(self) -> int:
        spaces = zip(self.selector.spaces, self.shapes, strict=True)
        return sum(rows * columns for space, (rows, columns) in spaces if space.packed.terms)

    def fit(self, size: int, segments: int) -> None:
        """For warm-up: drops the tokens past `size` and the rows past `segments`. The results mean nothing."""
        kept = [each & (each.flatten().cumsum(0) <= size).view(each.shape) for each in self.members]
        for each in kept if segments else ():
            each[segments:] = False
        self._set_members(kept)
        self.sizes, self.segments, self._cut = [size] * len(kept), segments, True

    def runs(self, mask: MaskSpec) -> Runs:
        (rows, queries), keys = self.shapes[mask.query_space], self.shapes[mask.key_space][1]
        column = torch.arange(queries, device="cpu")
        low, high = mask.band
        first = torch.zeros_like(column) if low is None else (column + low).clamp_(0, keys)
        end = torch.full_like(column, keys) if high is None else (column + high + 1).clamp_(0, keys)
        if dense := self._dense_runs.get(mask):
            first, end = first.maximum(dense.first), end.minimum(dense.end)
        end = (end * self.evaluate(mask.queries, mask.query_space)).maximum(first)
        return Runs(first.expand(rows, queries), end)

    def _refuse_blind_queries(self, mask: MaskSpec) -> None:
        runs = self.runs(mask)
        seen_before = torch.nn.functional.pad(self.evaluate(mask.keys, mask.key_space).cumsum(1), (1, 0))
        blind = seen_before.gather(1, runs.end) == seen_before.gather(1, runs.first)
        if (blind & self.evaluate(mask.must_see_a_key, mask.query_space)).any():
            detail = "a row that the model reads has all its keys hidden by an additive mask"
            raise Refusal(Reason.HIDDEN_ROW, detail, mask.source)

    def rows(self, space: int) -> Rows:
        places, count = self._places[space], self.counts[space]
        if filler := self.sizes[space] - count:
            places = torch.cat([places, (places[:1] if count else places.new_zeros(1, 2)).expand(filler, 2)])
        row, column = transfer.to_device(places, self.selector.spaces[space].device).unbind(1)
        return Rows(*self.shapes[space], count, row, column)

    def unneeded(self, space: int, need: int) -> Tensor | None:
        """The [2, n] rows and columns that are packed for another reader's sake, and may hold anything."""
        extra = (self.members[space] & ~self.evaluate(self.selector.unpacked[need], space)).nonzero()
        return transfer.to_device(extra.t().contiguous(), self.selector.spaces[space].device) if len(extra) else None

    def plan_inputs(self, index: int) -> tuple[list[Tensor], list[int]]:
        """The arguments of `ragged::plan` for one mask."""
        mask = self.selector.masks[index]
        queries, keys = self.members[mask.query_space], self.members[mask.key_space]
        visible = self.evaluate(mask.keys, mask.key_space)
        facts = [queries, keys, visible & keys if self._cut else visible]
        causal = mask.band == (None, 0)
        if mask.pairs or mask.queries != ALL or not (causal or mask.band == (None, None)):
            facts += self.runs(mask)
        return facts, [int(causal), self.sizes[mask.query_space], self.segments]
