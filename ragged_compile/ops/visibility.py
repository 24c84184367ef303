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
from ragged_compile.ops.large_scores import require_small_bias, strong_fill
from ragged_compile.ops.row_expressions import ALL, Evaluator, Need, Ref

HIDES = -9000  # An additive term this low hides its key. bf16 rounds the customary -10000 to -9984.
# A dense mask is read in about this many blocks, each of at least this many query-key pairs.
_BLOCKS, _SMALLEST_BLOCK = 32, 1 << 18


class Comparison(NamedTuple):
    """The test `keys[sequence, 0, 0, k] op queries[sequence, 0, q, 0]`, on integers such as document numbers."""

    op: str  # "eq", "le", "lt", "ge" or "gt"
    keys: Any
    queries: Any


@dataclasses.dataclass(frozen=True)
class MaskSpec:
    """The description of one attention mask.

    Query q sees key k if k is in `keys`, q is in `queries`, k - q is within `band`, and the `comparisons` and `pairs`
    allow it too.
    """

    query_space: int
    key_space: int
    keys: Need
    queries: Need
    band: tuple[int | None, int | None]
    comparisons: tuple[Comparison, ...]
    pairs: Ref | None  # A dense mask, [sequences or 1, heads or 1, queries, keys], which is read by value.
    # Each pair is a flag and an additive term. The flag says whether the term is also a bias on this call.
    shifts: tuple[tuple[Ref, Ref], ...]
    # Under a finite fill, a query that sees no key attends to them all, so these rows must each see one.
    must_see_a_key: Need
    fill: float  # The highest fill that hides a key.
    sequence_pitch: Ref | int | None  # This is set if K and V stay padded and are read in place, through `cache_rows`.
    source: str
    kind: str  # The mask in words, for reports.
    limits_scores: bool = False  # Large scores could outweigh the fill, so `large_scores` must watch them.
    has_weak_fill: bool = False  # That holds for a fill of the graph's own, whatever the `shifts` turn out to be.

    @property
    def is_plain(self) -> bool:
        """Whether the mask is only key padding, causal or not."""
        return not (self.pairs or self.comparisons) and self.queries == ALL and self.band in ((None, None), (None, 0))

    def device_facts(self, values: Sequence[Any]) -> list[Tensor]:
        """Returns the tensors that `Visibility` needs on the host, in the order in which it takes them."""
        facts = [values[flag.index] for flag, _ in self.shifts]
        facts += [values[side.index].flatten(1) for each in self.comparisons for side in each[1:]]
        return facts + list(read_pairs(values[self.pairs.index])) if self.pairs else facts


class Runs(NamedTuple):
    """The columns `[first, end)` in which each query's visible keys lie."""

    first: Tensor
    end: Tensor


def _queries_per_block(sequences: int, heads: int, queries: int, keys: int) -> int:
    """Returns how many queries of a dense mask to read at once. The work on a block takes several times its memory."""
    return max(1, queries // _BLOCKS, _SMALLEST_BLOCK // (sequences * heads * keys))


def read_pairs(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reads a dense mask by value, and returns each query's `first` and `end` column, and a flag.

    The flag says that these runs don't describe the mask exactly, as they cover a gap or a difference between heads.
    """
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
    """Finds each query's run of keys under a comparison. Returns None if the visible keys' numbers ever decrease."""
    keys = keys.long().expand_as(visible)
    rising = keys.masked_fill(~visible, torch.iinfo(torch.int64).min).cummax(1).values
    if ((rising != keys) & visible).any():
        return None
    queries = queries.long().expand(len(keys), -1).contiguous()
    before, through = (torch.searchsorted(rising, queries, right=right) for right in (False, True))
    first = {"eq": before, "ge": before, "gt": through}.get(op, torch.zeros_like(before))
    return Runs(first, {"eq": through, "le": through, "lt": before}.get(op, torch.full_like(before, keys.shape[1])))


class Visibility:
    """The keys that one mask shows to each query, on one call."""

    def __init__(self, spec: MaskSpec, values: Sequence[Any], facts: Iterator[Tensor], evaluate: Evaluator) -> None:
        self.spec, self._evaluate = spec, evaluate
        self.keys = evaluate(spec.keys, spec.key_space)
        self._shifts = [values[term.index] for _, term in spec.shifts if next(facts)]
        self._additive = [values[term.index] for _, term in spec.shifts]
        self._runs: list[Runs] = []
        self.gaps: list[Tensor] = []  # The dense masks that the runs enclose but don't describe exactly.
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
        """Each query's run of keys, under all the parts of the mask together."""
        asking, width = self._evaluate(self.spec.queries, self.spec.query_space), self.keys.shape[1]
        column = torch.arange(asking.shape[1], device="cpu")
        reach = width + len(column)  # A larger edge, such as sys.maxsize, would overflow.
        low, high = (edge and max(-reach, min(edge, reach)) for edge in self.spec.band)
        first = torch.zeros_like(column) if low is None else (column + low).clamp_(0, width)
        end = torch.full_like(column, width) if high is None else (column + high + 1).clamp_(0, width)
        for runs in self._runs:
            first, end = first.maximum(runs.first), end.minimum(runs.end)
        return Runs(first.expand_as(asking), (end * asking).maximum(first))

    def keys_seen_by(self, queries: Tensor) -> Tensor:
        """Returns the visible keys, less those that lie before or after all these queries' runs.

        That drops a cache's unwritten tail, and the keys that a window has left behind.
        """
        (first, end), column = self.runs, torch.arange(self.keys.shape[1], device="cpu")
        idle = ~queries | (first >= end)
        first, end = first.masked_fill(idle, len(column)).amin(1, True), end.masked_fill(idle, 0).amax(1, True)
        return self.keys & (column >= first) & (column < end)

    def blinds_a_needed_query(self, *more_gaps: Tensor) -> bool:
        """Tells whether the mask hides every key from a query that must see one."""
        if not self.spec.must_see_a_key.terms:
            return False
        first, end = self.runs
        if dense := [*self.gaps, *more_gaps]:  # This case is rare enough to afford a second read from the device.
            device = dense[0].device
            first, end, keys = (host_transfer.to_device(x.contiguous(), device) for x in (first, end, self.keys))
            column = torch.arange(keys.shape[1], device=device)
            parts, heads = [], max(gap.shape[1] for gap in dense)
            step = _queries_per_block(len(first), heads, first.shape[1], len(column))
            for start in range(0, first.shape[1], step):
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
        """Tells whether large scores could outweigh the mask's fill on this call.

        A fill that is known only by value is looked at here, since it usually turns out to be the lowest that its type
        holds.
        """
        weak = ((x <= HIDES) & (x > strong_fill(x.dtype)) for x in self._additive)
        return self.spec.has_weak_fill or any(bool(x.any()) for x in weak)

    def bias(self, terms: Sequence[Tensor]) -> Tensor | None:
        """Returns the sum of `terms` and whatever of the mask the runs can't express, as [sequence, head, query, key].

        With nothing to add, the result is boolean and marks the visible pairs, since floats would take four times the
        memory.
        """
        is_computed, terms = bool(terms), [*terms, *self._shifts]
        allowed = functools.reduce(torch.logical_and, self.gaps) if self.gaps else None
        if not terms:
            return allowed
        total = functools.reduce(torch.add, terms)
        require_small_bias(total, self.spec.fill, self.spec.source)
        may_blind = is_computed and self.spec.must_see_a_key.terms and total.numel() and total.amin() <= HIDES
        if may_blind and self.blinds_a_needed_query(total > HIDES):
            raise Refusal(Reason.HIDDEN_ROW, "a bias hides every key of a row that the model reads", self.spec.source)
        return total if allowed is None else torch.where(allowed, total, float("-inf"))
