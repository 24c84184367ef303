"""Sets of rows, written as expressions over values that no packed node computes.

A `Need` is a union of intersections of *atoms*, each of which is a simple set of rows. The passes build needs, and
`select` evaluates them on each call.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile.ops.layout import Layout, Place, tokens_first


@dataclasses.dataclass(frozen=True)
class Ref:
    """A value of the graph, by its position among `select`'s inputs."""

    index: int


def resolve(item: Any, values: Sequence[Any]) -> Any:
    """Returns the value that `item` refers to if it is a `Ref`, and otherwise `item` itself."""
    return values[item.index] if isinstance(item, Ref) else item


def concrete(layout: Layout, values: Sequence[Any]) -> Layout:
    """Returns the layout with this call's sizes in place of its references."""
    return Layout(*(place and Place(place.dim, resolve(place.inner, values)) for place in layout))


@dataclasses.dataclass(frozen=True)
class Marked:
    """The tokens at which some element of `value` differs from `mark`, or equals it."""

    space: int
    value: Ref
    layout: Layout
    mark: int = 0
    equal: bool = False
    least: float = 0.0  # If nonzero, the set is instead the tokens with an element at least this far from zero.

    def read(self, values: Sequence[Any], sequences: int, columns: int) -> Tensor:
        marks, inverted = values[self.value.index], False
        if self.least:
            marks = marks.abs() >= self.least
        elif self.mark or marks.dtype != torch.bool:
            marks = marks == self.mark if self.equal else marks != self.mark
        else:
            inverted = self.equal  # Inverting after the reduction avoids a copy of a dense mask.
        sequence, column = self.layout
        height, width = sequences if sequence else 1, columns if column else 1
        in_order = not (sequence and column) or sequence.dim < column.dim
        if in_order and marks.numel() == height * width:
            marks = marks.reshape(height, width)
        elif (marks := tokens_first(marks, concrete(self.layout, values), sequences, columns)).ndim > 2:
            marks = (marks.all if inverted else marks.any)(list(range(2, marks.ndim)))
        return ~marks if inverted else marks


@dataclasses.dataclass(frozen=True)
class Picked:
    """The tokens that `x[sequence, column]` reads. With no `sequence`, those columns are read in every sequence."""

    space: int
    sequence: Ref | None
    column: Ref

    def read(self, values: Sequence[Any], sequences: int, columns: int) -> Tensor:
        column = values[self.column.index]
        picked = torch.zeros(sequences if self.sequence else 1, columns, dtype=torch.bool, device=column.device)
        picked[values[self.sequence.index] if self.sequence else 0, column.long()] = picked.new_ones(())
        return picked


@dataclasses.dataclass(frozen=True)
class Gathered:
    """The tokens that a `gather` along the columns reads. The index has its sequences in axis `sequence_dim`."""

    space: int
    index: Ref
    sequence_dim: int | None

    def read(self, values: Sequence[Any], sequences: int, columns: int) -> Tensor:
        index = values[self.index.index].long()
        index = index[None] if self.sequence_dim is None else index.movedim(self.sequence_dim, 0)
        picked = torch.zeros(sequences, columns, dtype=torch.bool, device=index.device)
        return picked.scatter_(1, index.flatten(1), True)


@dataclasses.dataclass(frozen=True)
class LooksAhead:
    """Every token of the sequences in which the dense mask `pairs` lets some query see a later key."""

    space: int
    pairs: Ref

    def read(self, values: Sequence[Any], sequences: int, columns: int) -> Tensor:
        return values[self.pairs.index].triu(1).any((1, 2, 3))[:, None]


@dataclasses.dataclass(frozen=True)
class BeforeRun:
    """Each sequence's tokens up to the first of a long run of one id at its end, which is probably padding."""

    space: int
    ids: Ref
    SHORTEST = 4

    def read(self, values: Sequence[Any], sequences: int, columns: int) -> Tensor:
        ids = values[self.ids.index]
        column = torch.arange(columns, device=ids.device)
        start = ((ids != ids[:, -1:]) * (column + 1)).amax(1, keepdim=True)
        return (column <= start) | (start > columns - self.SHORTEST)


Bounds = tuple[Ref | int | None, Ref | int | None, Ref | int | None]


@dataclasses.dataclass(frozen=True)
class Embedded:
    """The rows that `inner` needs of `x[:, start:stop:step]`, as rows of `x`."""

    space: int
    bounds: Bounds
    inner: "Need"


@dataclasses.dataclass(frozen=True)
class Sliced:
    """The rows that `outer` needs of `x`, as rows of `x[:, start:stop:step]`."""

    bounds: Bounds
    outer_space: int
    outer: "Need"


@dataclasses.dataclass(frozen=True)
class Shifted:
    """The rows of an operand that a convolution, `pad` or other shift reads, for the rows that `result` needs.

    Column j of the result reads the columns `j * stride + offset + t * dilation`, for each t below `taps`.
    """

    space: int
    result_space: int
    result: "Need"
    offset: Ref | int
    stride: int
    taps: int
    dilation: int
    edge: str  # This is `pad`'s mode. Any mode but "constant" has only one tap.

    def spread(self, needed: Tensor, offset: int, width: int) -> Tensor:
        """Marks the columns of the operand, which is `width` wide, that the `needed` columns of the result read."""
        if self.edge != "constant":
            at, last = torch.arange(needed.shape[1], device=needed.device) + offset, width - 1
            sources = {
                "reflect": last - (last - at.abs()).abs(),
                "replicate": at.clamp(0, last),
                "circular": at % width,
            }
            readers = needed.new_zeros(len(needed), width, dtype=torch.int32)
            return readers.index_add(1, sources[self.edge], needed.int()) > 0
        margin = max(0, -offset)
        span = (needed.shape[1] - 1) * self.stride + 1
        rows = needed.new_zeros(needed.shape[0], margin + max(width, offset + span + (self.taps - 1) * self.dilation))
        for start in range(margin + offset, margin + offset + self.taps * self.dilation, self.dilation):
            rows[:, start : start + span : self.stride] |= needed
        return rows[:, margin : margin + width]


@dataclasses.dataclass(frozen=True)
class Columns:
    """The column numbers that a `Written` writes to, either for all sequences or for each one."""

    space: int
    index: Ref

    def read(self, values: Sequence[Any], sequences: int, columns: int) -> Tensor:
        return values[self.index.index]


@dataclasses.dataclass(frozen=True)
class Written:
    """The rows of `x` that `result` needs, after `result[:, columns] = x`."""

    result: "Need"
    columns: Columns


@dataclasses.dataclass(frozen=True)
class Between:
    """In each sequence, the run from the first token of `first` to the last token of `last`."""

    space: int
    first: "Need"
    last: "Need"

    @functools.cached_property
    def covered(self) -> frozenset[frozenset["Atom"]]:
        """The terms that are known to lie within this run, and that a union with it can therefore drop."""
        first, last = (need.terms.union(*map(_covered_by, need.terms)) for need in (self.first, self.last))
        return first if self.last == ALL else first & last


@dataclasses.dataclass(frozen=True)
class Outside:
    """The rows that aren't in `rows`."""

    space: int
    rows: "Need"


def _covered_by(term: frozenset["Atom"]) -> frozenset[frozenset["Atom"]]:
    atom = next(iter(term), None)
    return atom.covered if len(term) == 1 and isinstance(atom, Between) else frozenset()


Read = Marked | Picked | Gathered | Columns | LooksAhead | BeforeRun  # These atoms are computed on the device.
Atom = Read | Embedded | Sliced | Shifted | Written | Between | Outside


@dataclasses.dataclass(frozen=True)
class Need:
    """A set of rows: the union of its `terms`, each of which is the intersection of some atoms."""

    terms: frozenset[frozenset[Atom]]

    @staticmethod
    def of(*atoms: Atom) -> "Need":
        """Returns the rows that are in all of `atoms`."""
        return Need(frozenset([frozenset(atoms)]))

    @staticmethod
    def _reduced(terms: Iterable[frozenset[Atom]]) -> "Need":
        """Returns the union of the terms, without those that are known to lie within another."""
        terms = set(terms)
        terms -= {covered for term in terms for covered in _covered_by(term) if covered}
        return Need(frozenset(term for term in terms if not any(other < term for other in terms)))

    def __or__(self, other: "Need") -> "Need":
        return self if self == other else Need._reduced(self.terms | other.terms)

    def __and__(self, other: "Need") -> "Need":
        return Need._reduced(a | b for a in self.terms for b in other.terms)


def reads_of(needs: Iterable[Need]) -> tuple[Read, ...]:
    """Finds the atoms that are computed on the device, however deeply the needs nest them."""
    atoms: set[Atom] = set()
    pending = list(needs)
    while pending:
        for atom in frozenset().union(*pending.pop().terms) - atoms:
            atoms.add(atom)
            pending += [field for field in vars(atom).values() if isinstance(field, Need)]
            atoms.update([atom.columns] if isinstance(atom, Written) else [])
    return tuple(atom for atom in atoms if isinstance(atom, Read))


ALL = Need.of()
NONE = Need(frozenset())


def up_to(need: Need, space: int) -> Need:
    """Returns a need that has, in each sequence, at least the tokens up to the last one of `need`.

    Applying it to its own result adds nothing.
    """

    def closed(term: frozenset[Atom]) -> frozenset[Atom]:
        whole = {
            atom for atom in term if isinstance(atom, LooksAhead) or (isinstance(atom, Between) and atom.first == ALL)
        }
        return frozenset(whole or [Between(space, ALL, Need(frozenset([term])))]) if term else term

    return Need._reduced(map(closed, need.terms))


_CONSTANTS = {ALL.terms: torch.tensor(True, device="cpu"), NONE.terms: torch.tensor(False, device="cpu")}


def _whole_columns(width: int, bounds: tuple[int | None, ...], device: torch.device | str = "cpu") -> Tensor:
    columns = torch.zeros(1, width, dtype=torch.bool, device=device)
    columns[:, slice(*bounds)].fill_(True)
    return columns


_known_columns = functools.lru_cache(maxsize=256)(_whole_columns)


class Evaluator:
    """Turns needs into [sequences, columns] boolean tensors. Equal needs give the same tensor.

    It works on the host, unless `traced_on` names a device that it is being traced for.
    """

    def __init__(
        self, values: Sequence[Any], shapes: list[tuple[int, int]], reads: Mapping[Read, Tensor],
        traced_on: torch.device | None = None,
    ) -> None:  # fmt: skip
        self._values, self._shapes, self._reads, self._traced_on = values, shapes, reads, traced_on
        self._known: dict[tuple[Need, int], Tensor] = {}

    def __call__(self, need: Need, space: int) -> Tensor:
        rows = self._known.get((need, space))
        if rows is None:
            rows = self._rows(need)
            if rows.shape != self._shapes[space]:
                rows = rows.expand(self._shapes[space])
            self._known[need, space] = rows
        return rows

    def _rows(self, need: Need) -> Tensor:
        if need.terms in _CONSTANTS:
            device = self._traced_on
            return torch.full((), need == ALL, device=device) if device else _CONSTANTS[need.terms]
        terms = (functools.reduce(operator.and_, map(self._atom, term)) for term in need.terms)
        return functools.reduce(operator.or_, terms)

    def _atom(self, atom: Atom) -> Tensor:
        if isinstance(atom, Shifted):
            offset, width = resolve(atom.offset, self._values), self._shapes[atom.space][1]
            return atom.spread(self(atom.result, atom.result_space), offset, width)
        if isinstance(atom, Written):
            needed = self(atom.result, atom.columns.space)
            written = self._reads[atom.columns].long()
            return needed[:, written] if written.ndim == 1 else needed.gather(1, written)
        if isinstance(atom, Outside):
            return ~self(atom.rows, atom.space)
        if isinstance(atom, Between):
            first, last = self(atom.first, atom.space), self(atom.last, atom.space)
            return first.cummax(1).values & last.flip(1).cummax(1).values.flip(1)
        if not isinstance(atom, Embedded | Sliced):
            return self._reads[atom]
        bounds = tuple(resolve(bound, self._values) for bound in atom.bounds)
        if isinstance(atom, Embedded) and atom.inner == ALL:
            width, device = self._shapes[atom.space][1], self._traced_on
            return _whole_columns(width, bounds, device) if device else _known_columns(width, bounds)
        columns = slice(*bounds)
        if isinstance(atom, Sliced):
            return self(atom.outer, atom.outer_space)[:, columns]
        rows = torch.zeros(self._shapes[atom.space], dtype=torch.bool, device=self._traced_on or "cpu")
        rows[:, columns] = self._rows(atom.inner)
        return rows
