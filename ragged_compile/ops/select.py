"""The select step, which finds each row set and reads each mask, with the call's one device-to-host read."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.ops import host_transfer, large_scores, prefixes
from ragged_compile.ops.boundary import Boundary, TokenRows
from ragged_compile.ops.decode.plan import DecodePlan, Sight, StepSpec
from ragged_compile.ops.late_gradients import PaddedBackward
from ragged_compile.ops.layout import Layout, Rows, tokens_first
from ragged_compile.ops.row_expressions import Evaluator, Need, Read, Ref, concrete, reads_of, resolve
from ragged_compile.ops.visibility import MaskSpec, Visibility

# A plan is worth making for a decode step only if it skips this many keys a sequence, and this share of them.
_FEWEST_SKIPPED, _LEAST_SKIPPED_SHARE = 32, 0.25


@dataclasses.dataclass(frozen=True)
class SpaceSpec:
    """The description of one row set.

    A space of tokens has one, and may have a second, narrow one for its last layers.
    """

    sequences: Ref | int
    columns: Ref | int
    device: torch.device
    packed: Need
    within: int | None = None  # A narrow row set has the index of the one that it is a part of.
    # If any are given, sequences share a prefix for as long as all these inputs are equal.
    inputs: tuple[tuple[Ref, Layout], ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Selector:
    """What one rewritten graph asks of `select`."""

    spaces: tuple[SpaceSpec, ...]
    masks: tuple[MaskSpec, ...]
    kept: tuple[Need, ...]  # The other sets of rows that the graph names, such as those that a padded reader gets.
    decodes: bool = False  # All that packs is one query a sequence, over a cache.
    steps: tuple[StepSpec, ...] = ()  # The masks of a decode step that packs its live sequences.
    boundary: Boundary = dataclasses.field(default_factory=Boundary)

    @functools.cached_property
    def reads(self) -> tuple[Read, ...]:
        """The atoms that must be computed on the device for any of its needs."""
        of_masks = (need for mask in self.masks for need in (mask.keys, mask.queries, mask.must_see_a_key))
        at_boundary = (each.rows for each in (*self.boundary.omitted, *self.boundary.needed))
        return reads_of([*(space.packed for space in self.spaces), *self.kept, *of_masks, *at_boundary])

    def select(self, *values: Any) -> "Selection":
        return Selection(self, values)


class Tally(NamedTuple):
    """All that the host learns of a call that was planned on the device."""

    sequences: int
    columns: int
    tokens: int | None  # This is None if the batch was too small for the count to be worth waiting for.
    sizes: Sequence[int]
    # It has the marks and the layout for each of `Boundary.kinds_omitted`. The marks may still be on the device.
    omitted: Sequence[tuple[Tensor, Layout]]

    @property
    def runs_every_token(self) -> bool:
        return self.tokens == self.sequences * self.columns


class Selection:
    """One call's row sets and masks, on the host. Making one raises `Refusal` if the call must run padded.

    For each row set, `members` marks its tokens, `counts` has the number that are computed, and `sizes` the number of
    packed rows. The runtime may raise `sizes` to buckets before anything is planned.

    A rewritten graph calls its methods with indices: `space` into the selector's `spaces`, and `need` into its `kept`.
    """

    def __init__(self, selector: Selector, values: tuple[Any, ...]) -> None:
        self.selector, self.values, self._cut = selector, values, False
        self.shapes = [(resolve(s.sequences, values), resolve(s.columns, values)) for s in selector.spaces]
        facts = [atom.read(values, *self.shapes[atom.space]) for atom in selector.reads]
        facts += [fact for mask in selector.masks for fact in mask.device_facts(values)]
        facts += [fact for step in selector.steps for fact in step.device_facts(values)]
        on_host = iter(host_transfer.to_host(facts))

        self.evaluate = Evaluator(values, self.shapes, {atom: next(on_host) for atom in selector.reads})
        self.masks = [Visibility(mask, values, on_host, self.evaluate) for mask in selector.masks]
        self._sights = [Sight(step, values, on_host) for step in selector.steps]
        if selector.decodes and not any(map(_skips_enough, self.masks)):
            raise Refusal(Reason.ONE_COLUMN, "there is one query in a sequence, and it sees most of the keys")
        for mask in self.masks:
            if mask.blinds_a_needed_query():
                detail = "a row that the model reads has all its keys hidden"
                raise Refusal(Reason.HIDDEN_ROW, detail, mask.spec.source)
        self.members = [self.evaluate(space.packed, index) for index, space in enumerate(selector.spaces)]
        for sight in self._sights:
            sight.check(self.members[sight.spec.space][0])
        self.computed = list(self.members)  # These leave out the members that repeat another sequence's prefix.
        self._positions: dict[int, Tensor] = {}
        for index, space in enumerate(selector.spaces):
            if space.inputs:
                self._share_prefixes(index)
        self._count()
        self.segments = 0  # If this is set, every plan has this many segments, so that it fits a static plan.
        self._backward = PaddedBackward()
        limited = [mask.key_space for mask in selector.masks if mask.limits_scores]
        limited += [sight.spec.space for sight in self._sights if sight.score_limit]
        self._watches = list(map(large_scores.ScoreWatch, {selector.spaces[at].device for at in limited}))

    def _count(self) -> None:
        self._places = [each.nonzero() for each in self.computed]
        self.sizes = self.counts = [places.shape[0] for places in self._places]

    def _share_prefixes(self, space: int) -> None:
        members, shape = self.members[space], self.shapes[space]
        if shape[0] < 2:
            return
        given = self.selector.spaces[space].inputs
        inputs = [tokens_first(self.values[ref.index], concrete(layout, self.values), *shape) for ref, layout in given]
        inputs += [mask.keys for mask in self.masks if mask.spec.key_space == space]
        if (sources := prefixes.find_sources(members, inputs)) is not None:
            is_own = sources == torch.arange(len(sources), device="cpu")
            self.computed[space] = members.masked_scatter(members, is_own)
            self._positions[space] = members.long().masked_scatter(members, (is_own.cumsum(0) - 1)[sources])

    def _shares(self, space: int) -> bool:
        return self.computed[space] is not self.members[space]

    @property
    def tokens(self) -> tuple[int, int]:
        """The number of tokens before packing, and the number after."""
        spaces = zip(self.selector.spaces, self.shapes, self.counts, strict=True)
        counts = [(math.prod(shape), kept) for s, shape, kept in spaces if s.packed.terms and s.within is None]
        return sum(before for before, _ in counts), sum(after for _, after in counts)

    @property
    def runs_every_token(self) -> bool:
        spaces = zip(self.selector.spaces, self.shapes, self.counts, strict=True)
        return all(count == math.prod(shape) for space, shape, count in spaces if space.packed.terms)

    @property
    def shares_prefixes(self) -> bool:
        return any(map(self._shares, range(len(self.shapes))))

    def stop_sharing(self) -> None:
        self.computed, self._positions = list(self.members), {}
        self._count()

    @property
    def skips_nothing(self) -> bool:
        """Whether every row is computed and every key of a cache is read.

        Skipping other keys saves too little to count.
        """
        if not self.runs_every_token or any(sight.hides_a_key for sight in self._sights):
            return False
        masks = enumerate(self.selector.masks)
        return all(self._keys_read(at).all() for at, mask in masks if self._is_over_a_cache(mask))

    def _is_over_a_cache(self, mask: MaskSpec) -> bool:
        has_past = not mask.is_plain and self.shapes[mask.key_space][1] > self.shapes[mask.query_space][1]
        return mask.sequence_pitch is not None and (self.selector.decodes or has_past)

    def fit(self, size: int, segments: int) -> None:
        """Forces a warm-up's batch into a bucket, by dropping the tokens past `size` and the sequences past `segments`.

        The call's results then mean nothing.
        """
        self.members = [each & (each.flatten().cumsum(0) <= size).view(each.shape) for each in self.members]
        for at, space in enumerate(self.selector.spaces):
            if space.within is not None:
                self.members[at] &= self.members[space.within]
        self.computed = self.members
        for each in self.members if segments else ():
            each[segments:] = False
        self._count()
        self.sizes, self.segments, self._cut = [size] * len(self.members), segments, True

    def positions(self, space: int) -> Tensor:
        """Returns the packed row that holds each member's values, as [sequences, columns]."""
        if space not in self._positions:
            self._positions[space] = self.members[space].flatten().cumsum(0).view(self.shapes[space]) - 1
        return self._positions[space]

    def rows(self, space: int) -> Rows:
        """Returns the row set as `pack` and `unpack` take it, with filler rows up to its size."""
        places, count, repeats = self._places[space], self.counts[space], None
        if filler := self.sizes[space] - count:
            within = self.selector.spaces[space].within
            first = self._places[space if within is None else within][:1]
            places = torch.cat([places, (first if len(first) else places.new_zeros(1, 2)).expand(filler, 2)])
        if self._shares(space):
            repeated = self.members[space] & ~self.computed[space]
            repeats = torch.cat([repeated.nonzero(), self.positions(space)[repeated][:, None]], 1)
        sequences, columns = self.shapes[space]
        is_whole = count == sequences * columns and not filler
        return Rows(sequences, columns, count, self._to_device(places, space), repeats, is_whole=is_whole)

    def rows_within(self, space: int, need: int) -> Rows:
        """Returns the row set with each token that is outside `need` replaced by one inside it.

        It serves only calls that have no filler.
        """
        places, kept = self._places[space], self.kept(space, need)
        inside = kept[places.unbind(1)]
        if kept.any():
            places = torch.where(inside[:, None], places, kept.nonzero()[0])
        return Rows(*self.shapes[space], len(places), self._to_device(places, space))

    def _to_device(self, tensor: Tensor, space: int) -> Tensor:
        return host_transfer.to_device(tensor, self.selector.spaces[space].device)

    def kept(self, space: int, need: int) -> Tensor:
        """Returns the [sequences, columns] marks of a need, on the host."""
        return self.evaluate(self.selector.kept[need], space)

    def tokens_at(self, tokens: TokenRows) -> tuple[Tensor, Layout]:
        """Returns these tokens' [sequences, columns] marks, and the layout that their tensor has on this call."""
        return self.evaluate(tokens.rows, tokens.space), concrete(tokens.layout, self.values)

    def keys_in_sight(self, step: int) -> Tensor | None:
        """Returns the keys that a decode step's mask shows, or None if the step has no mask."""
        return self._sights[step].keys

    def require_small_scores(self, *attended: Tensor) -> None:
        """Refuses the call if attention's scores were large enough to outweigh a mask's fill.

        It takes the last attention's result only so that it runs after that.
        """
        if any(watch.has_passed_a_limit() for watch in self._watches):
            weak = [mask.spec for mask in self.masks if mask.may_be_outweighed()]
            if sources := [spec.source for spec in weak] + [x.spec.source for x in self._sights if x.score_limit]:
                raise large_scores.refusal(sources[0])

    def require_no_outliers(self, space: int, need: int, mask: int | None, source: str) -> None:
        """Refuses the call if `need`, the hidden rows with large inputs, has any, and the mask's fill may be weak."""
        if (mask is None or self.masks[mask].may_be_outweighed()) and self.kept(space, need).any():
            raise large_scores.refusal(source)

    def padded_backward(self) -> PaddedBackward:
        return self._backward

    def narrowing(self, wide: int, narrow: int) -> Tensor:
        """Returns the index of each of the narrow set's tokens among the wide set's rows, and 0 for each filler."""
        index = self.positions(wide)[self.members[narrow]]
        filler = self.sizes[narrow] - self.counts[narrow]
        return self._to_device(F.pad(index, (0, filler)) if filler else index, wide)

    def unneeded(self, space: int, need: int) -> Tensor | None:
        """Returns the [n, 2] places that are packed but lie outside `need`, or None if there are none.

        They are packed for another reader's sake, and may hold anything.
        """
        extra = (self.members[space] & ~self.kept(space, need)).nonzero()
        return self._to_device(extra, space) if len(extra) else None

    def places_in(self, space: int, need: int) -> Tensor:
        return self._to_device(self.kept(space, need).nonzero(), space)

    def dropped(self, space: int, need: int) -> Tensor:
        return self._to_device(~self.kept(space, need), space)

    def marked(self, space: int, need: int) -> Tensor:
        return self._to_device(self.kept(space, need).contiguous(), space)

    def recurrence_inputs(self, space: int, need: int) -> tuple[Tensor, Tensor]:
        """Returns the arguments of `ragged::plan_recurrence`."""
        return self.kept(space, need) & self.members[space], self.positions(space)

    def decode_plan(self, index: int, rows: Rows) -> DecodePlan:
        sight = self._sights[index]
        return DecodePlan(sight, self.members[sight.spec.space][0], self.sizes[sight.spec.space], rows)

    def bias(self, mask: int, *terms: Tensor) -> Tensor | None:
        return self.masks[mask].bias(terms)

    def _keys_read(self, index: int) -> Tensor:
        mask, spec = self.masks[index], self.selector.masks[index]
        if spec.sequence_pitch is not None:
            return mask.keys_seen_by(self.computed[spec.query_space])
        return mask.keys & self.members[spec.key_space] if self._cut else mask.keys

    def key_places(self, index: int) -> Tensor:
        return self._to_device(self._keys_read(index).nonzero().contiguous(), self.selector.masks[index].key_space)

    def plan_inputs(self, index: int) -> tuple[list[Tensor], list[int], Tensor | None]:
        """Returns the arguments of `ragged::plan` for one mask."""
        mask, spec = self.masks[index], self.selector.masks[index]
        keys, key_rows = self.members[spec.key_space], None
        if spec.sequence_pitch is not None:
            sequences, columns = (torch.arange(size, device="cpu") for size in self.shapes[spec.key_space])
            key_rows = sequences[:, None] * resolve(spec.sequence_pitch, self.values) + columns
        elif self._shares(spec.key_space):
            key_rows = self.positions(spec.key_space)
        facts = [self.computed[spec.query_space], keys, self._keys_read(index), *(() if spec.is_plain else mask.runs)]
        return facts, [int(spec.band == (None, 0)), self.sizes[spec.query_space], self.segments], key_rows


def _skips_enough(mask: Visibility) -> bool:
    sequences, columns = mask.keys.shape
    if columns <= _FEWEST_SKIPPED:
        return False
    seen = mask.keys if mask.spec.is_plain else mask.keys_seen_by(mask.keys.new_ones(sequences, 1))
    return columns - int(seen.sum()) / sequences >= max(_FEWEST_SKIPPED, _LEAST_SKIPPED_SHARE * columns)
