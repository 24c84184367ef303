"""Works out, on each call, the run of keys that each query sees."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.ops import host_transfer
from ragged_compile.ops.large_scores import strong_fill
from ragged_compile.ops.row_expressions import ALL, Evaluator, Need, Ref

HIDES = -9000  # an additive term this low hides its key; bf16 rounds the customary -10000 to -9984
_BLOCKS, _SMALLEST_BLOCK = 32, 1 << 18  # the latter in pairs


class Comparison(NamedTuple):
    """`keys[row, 0, 0, k] op queries[row, 0, q, 0]`, on integers such as chunk or document numbers."""

    op: str  # "eq", "le", "lt", "ge" or "gt"
    keys: Any
    queries: Any


@dataclasses.dataclass(frozen=True)
class MaskSpec:
    """Query q sees key k if k is in `keys`, q is in `queries`, k - q is within `band`, and the rest hold."""

    query_space: int
    key_space: int
    keys: Need
    queries: Need
    band: tuple[int | None, int | None]
    comparisons: tuple[Comparison, ...]
    pairs: Ref | None  # [sequences or 1, heads or 1, queries, keys], read by value
    shifts: tuple[tuple[Ref, Ref], ...]  # additive terms, each after the flag that it is also a bias on this call
    must_see_a_key: Need  # a finite fill spreads a blind query over all keys, so these rows can't be blind
    fill: float  # the highest that hides a key
    row_pitch: Ref | int | None  # if K and V are read padded, in place: see `cache_rows`
    source: str
    kind: str  # in words
    limits_scores: bool = False  # see `large_scores`

    @property
    def is_plain(self) -> bool:
        """Key padding, causal or not."""
        return not (self.pairs or self.comparisons) and self.queries == ALL and self.band in ((None, None), (None, 0))

    def device_facts(self, values: Sequence[Any]) -> list[Tensor]:
        """What `Visibility` needs on the host, in the order that it takes them."""
        facts = [values[flag.index] for flag, _ in self.shifts]
        facts += [values[side.index].flatten(1) for each in self.comparisons for side in each[1:]]
        return facts + list(read_pairs(values[self.pairs.index])) if self.pairs else facts


class Runs(NamedTuple):
    """Each query's visible keys lie in columns [first, end)."""

    first: Tensor
    end: Tensor


def _queries_per_block(sequences: int, heads: int, queries: int, keys: int) -> int:
    """A dense mask is read in blocks, as the work on a block takes several times its size."""
    return max(1, queries // _BLOCKS, _SMALLEST_BLOCK // (sequences * heads * keys))


def read_pairs(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reads a dense mask by value: `Runs`, and whether they cover a gap or a difference between heads."""
    (sequences, _, queries, keys), keys_seen = pairs.shape, pairs.any((1, 2))[:, None]
    first, end = torch.empty(2, sequences, queries, dtype=torch.long, device=pairs.device)
    column, irregular = torch.arange(keys, device=pairs.device), pairs.new_zeros(())
    for start in range(0, queries, step := _queries_per_block(*pairs.shape)):
        own = slice(start, start + step)
        block = pairs[:, :, own]
        as_bytes = (block[:, 0] if block.shape[1] == 1 else block.any(1)).view(torch.uint8)
        sees, first[:, own] = as_bytes.max(2)
        end[:, own] = (keys - as_bytes.flip(2).argmax(2)) * sees
        regular = (column >= first[:, own, None]) & (column < end[:, own, None]) & keys_seen
        irregular |= (block != regular[:, None]).any()
    return first, end, irregular


def _search(op: str, keys: Tensor, queries: Tensor, visible: Tensor) -> Runs | None:
    """The runs of a comparison, if the visible keys' numbers never decrease."""
    keys = keys.long().expand_as(visible)
    rising = keys.masked_fill(~visible, torch.iinfo(torch.int64).min).cummax(1).values
    if ((rising != keys) & visible).any():
        return None
    queries = queries.long().expand(len(keys), -1).contiguous()
    before, through = (torch.searchsorted(rising, queries, right=right) for right in (False, True))
    first = {"eq": before, "ge": before, "gt": through}.get(op, torch.zeros_like(before))
    return Runs(first, {"eq": through, "le": through, "lt": before}.get(op, torch.full_like(before, keys.shape[1])))


class Visibility:
    """One mask on one call."""

    def __init__(self, spec: MaskSpec, values: Sequence[Any], facts: Iterator[Tensor], evaluate: Evaluator) -> None:
        self.spec, self._evaluate = spec, evaluate
        self.keys = evaluate(spec.keys, spec.key_space)
        self._shifts = [values[term.index] for _, term in spec.shifts if next(facts)]
        self._additive = [values[term.index] for _, term in spec.shifts]
        self._runs: list[Runs] = []
        self.gaps: list[Tensor] = []  # dense masks that the runs only enclose
        for op, keys, queries in spec.comparisons:
            if runs := _search(op, next(facts), next(facts), self.keys):
                self._runs.append(runs)
            else:
                self.gaps.append(getattr(torch, op)(values[keys.index], values[queries.index]))
        if spec.pairs:
            self._runs.append(Runs(next(facts), next(facts)))
            if next(facts):
                self.gaps.append(values[spec.pairs.index])

    @functools.cached_property
    def runs(self) -> Runs:
        asking, width = self._evaluate(self.spec.queries, self.spec.query_space), self.keys.shape[1]
        column = torch.arange(asking.shape[1], device="cpu")
        reach = width + len(column)  # a larger edge, such as sys.maxsize, would overflow
        low, high = (edge and max(-reach, min(edge, reach)) for edge in self.spec.band)
        first = torch.zeros_like(column) if low is None else (column + low).clamp_(0, width)
        end = torch.full_like(column, width) if high is None else (column + high + 1).clamp_(0, width)
        for runs in self._runs:
            first, end = first.maximum(runs.first), end.minimum(runs.end)
        return Runs(first.expand_as(asking), (end * asking).maximum(first))

    def keys_seen_by(self, queries: Tensor) -> Tensor:
        """Without those before or after all these queries' runs: a cache's unwritten tail, or a window's past."""
        (first, end), column = self.runs, torch.arange(self.keys.shape[1], device="cpu")
        idle = ~queries | (first >= end)
        first, end = first.masked_fill(idle, len(column)).amin(1, True), end.masked_fill(idle, 0).amax(1, True)
        return self.keys & (column >= first) & (column < end)

    def blinds_a_needed_query(self, *more_gaps: Tensor) -> bool:
        if not self.spec.must_see_a_key.terms:
            return False
        first, end = self.runs
        if dense := [*self.gaps, *more_gaps]:  # rare enough to afford a second read
            device = dense[0].device
            first, end, keys = (host_transfer.to_device(x.contiguous(), device) for x in (first, end, self.keys))
            column = torch.arange(keys.shape[1], device=device)
            parts, heads = [], max(gap.shape[1] for gap in dense)
            for start in range(
                0, first.shape[1], step := _queries_per_block(len(first), heads, first.shape[1], len(column))
            ):
                block = slice(start, start + step)
                inside = (column >= first[:, block, None]) & (column < end[:, block, None]) & keys[:, None]
                gaps = (gap.expand(-1, -1, first.shape[1], -1)[:, :, block] for gap in dense)
                parts.append(functools.reduce(torch.logical_and, gaps, inside[:, None]).any(3).all(1))
            (sees,) = host_transfer.to_host([torch.cat(parts, 1)])
        else:
            seen_before = F.pad(self.keys.cumsum(1), (1, 0))
            sees = seen_before.gather(1, end) > seen_before.gather(1, first)
        return bool((self._evaluate(self.spec.must_see_a_key, self.spec.query_space) & ~sees).any())

    def may_be_outweighed(self) -> bool:
        """Where the fill is known only by value, it usually turns out to be the lowest that its type holds."""
        if not (self._additive and self.spec.fill == HIDES):
            return self.spec.limits_scores
        return any(bool(((x <= HIDES) & (x > strong_fill(x.dtype))).any()) for x in self._additive)

    def bias(self, terms: Sequence[Tensor]) -> Tensor | None:
        """`terms` plus whatever of this call's mask the runs can't express, as [sequence, head, query, key].

        With no term it stays boolean, and shows the pairs that are seen: floats would take four times the memory.
        """
        is_computed, terms = bool(terms), [*terms, *self._shifts]
        allowed = functools.reduce(torch.logical_and, self.gaps) if self.gaps else None
        if not terms:
            return allowed
        total = functools.reduce(torch.add, terms)
        if self.spec.fill > strong_fill(total.dtype) and total.numel() and total.max() > -self.spec.fill / 2:
            raise Refusal(Reason.UNSUPPORTED_ATTENTION, "a bias is large enough to undo the mask", self.spec.source)
        may_blind = is_computed and self.spec.must_see_a_key.terms and total.numel() and total.amin() <= HIDES
        if may_blind and self.blinds_a_needed_query(total > HIDES):
            raise Refusal(Reason.HIDDEN_ROW, "a bias hides every key of a row that the model reads", self.spec.source)
        return total if allowed is None else torch.where(allowed, total, float("-inf"))
