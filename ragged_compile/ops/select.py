"""Select: finds each row set and reads each mask, with the call's one device-to-host read."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ragged_compile._remarks import Reason, Refusal
from ragged_compile.ops import transfer
from ragged_compile.ops.layout import Rows
from ragged_compile.ops.rowsets import Evaluator, Need, Read, Ref, reads_of, resolve
from ragged_compile.ops.visibility import MaskSpec, Visibility


@dataclasses.dataclass(frozen=True)
class SpaceSpec:
    rows: Ref | int
    columns: Ref | int
    device: torch.device
    packed: Need  # the space's one row set


@dataclasses.dataclass(frozen=True, eq=False)
class Selector:
    """What one rewritten graph asks of `select`."""

    spaces: tuple[SpaceSpec, ...]
    masks: tuple[MaskSpec, ...]
    kept: tuple[Need, ...]  # the rows that padded readers get, where the others are zeroed

    @functools.cached_property
    def reads(self) -> tuple[Read, ...]:
        of_masks = (need for mask in self.masks for need in (mask.keys, mask.queries, mask.must_see_a_key))
        return reads_of([*(space.packed for space in self.spaces), *self.kept, *of_masks])

    def select(self, *values: Any) -> "Selection":
        return Selection(self, values)


class Selection:
    """One call's row sets, on the host. The dispatcher may raise `sizes` to buckets before anything is planned."""

    def __init__(self, selector: Selector, values: tuple[Any, ...]) -> None:
        self.selector, self.values, self._cut = selector, values, False
        self.shapes = [(resolve(s.rows, values), resolve(s.columns, values)) for s in selector.spaces]
        facts = [atom.read(values, *self.shapes[atom.space]) for atom in selector.reads]
        facts += [fact for mask in selector.masks for fact in mask.device_facts(values)]
        on_host = iter(transfer.to_host(facts))

        self.evaluate = Evaluator(values, self.shapes, {atom: next(on_host) for atom in selector.reads})
        self.masks = [Visibility(mask, values, on_host, self.evaluate) for mask in selector.masks]
        for mask in self.masks:
            if mask.blinds_a_needed_query():
                detail = "a row that the model reads has all its keys hidden"
                raise Refusal(Reason.HIDDEN_ROW, detail, mask.spec.source)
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

    def positions(self, space: int) -> Tensor:
        """[rows, columns]: where each member lies among the packed rows."""
        members = self.members[space]
        return members.flatten().cumsum(0).view(members.shape) - 1

    def rows(self, space: int) -> Rows:
        places, count = self._places[space], self.counts[space]
        if filler := self.sizes[space] - count:
            places = torch.cat([places, (places[:1] if count else places.new_zeros(1, 2)).expand(filler, 2)])
        return Rows(*self.shapes[space], count, self._to_device(places, space))

    def _to_device(self, tensor: Tensor, space: int) -> Tensor:
        return transfer.to_device(tensor, self.selector.spaces[space].device)

    def unneeded(self, space: int, need: int) -> Tensor | None:
        """The [n, 2] places that are packed for another reader's sake, and may hold anything."""
        extra = (self.members[space] & ~self.evaluate(self.selector.kept[need], space)).nonzero()
        return self._to_device(extra, space) if len(extra) else None

    def dropped(self, space: int, need: int) -> Tensor:
        return self._to_device(~self.evaluate(self.selector.kept[need], space), space)

    def bias(self, mask: int, *terms: Tensor) -> Tensor | None:
        return self.masks[mask].bias(terms)

    def plan_inputs(self, index: int) -> tuple[list[Tensor], list[int]]:
        """The arguments of `ragged::plan` for one mask."""
        mask, spec = self.masks[index], self.selector.masks[index]
        queries, keys = self.members[spec.query_space], self.members[spec.key_space]
        facts = [queries, keys, mask.keys & keys if self._cut else mask.keys, *(() if spec.is_plain else mask.runs)]
        return facts, [int(spec.band == (None, 0)), self.sizes[spec.query_space], self.segments]
