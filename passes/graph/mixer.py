"""The interface of a mixer: an op whose result for one token reads other tokens.

The passes know mixers only through it, and call its methods in the order in which they stand here.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from torch import fx

from ragged_compile.core.remarks import Remark
from ragged_compile.ops.decode.plan import StepSpec
from ragged_compile.ops.row_expressions import ALL, Need
from ragged_compile.ops.visibility import MaskSpec
from ragged_compile.passes.graph.nodes import Builder

if TYPE_CHECKING:
    from ragged_compile.passes.axes.track import Axes, Space, Tokens
    from ragged_compile.passes.masks.terms import MaskReader
    from ragged_compile.passes.needs.known_zeros import Zeros
    from ragged_compile.passes.needs.propagate import Needs
    from ragged_compile.passes.needs.row_expressions import SelectInputs
    from ragged_compile.passes.pack.builder import PackedBuilder
    from ragged_compile.passes.pack.row_sets import RowSets

Sides = tuple[tuple["Tokens", Need], ...]  # of a tensor over (query, key) pairs: only their crossings are read


class Port(NamedTuple):
    """A tensor of the mixer that has its sequences in axis 0 and its columns in axis `dim`.

    A `dim` of 0 means a decode step, whose sequences are taken for the columns of a single row.
    """

    node: fx.Node
    dim: int
    is_key: bool = False  # its tokens are read by the result's, and may lie in another space


class RowRead(NamedTuple):
    """The packed mixer reads these rows of `source`. With no `tokens`, it reads it padded and whole."""

    source: fx.Node
    tokens: Tokens | None = None
    need: Need = ALL


class PairRead(NamedTuple):
    """It reads `source` padded, where the rows of both sides cross."""

    source: fx.Node
    sides: Sides


class Packing(NamedTuple):
    rows: Need  # those of the result that the mixer computes, which may be more than are needed
    reads: Sequence[RowRead | PairRead]


class PlanSpec:
    """What a plan is made from. Subclasses are frozen dataclasses, and mixers with equal specs share one plan."""

    has_mask: ClassVar[bool] = False  # `select` reads a mask for it

    def extra_rows(self, needs: Needs, mixers: Sequence[Mixer]) -> dict[Space, Need]:
        """The rows that must be packed for the plan's sake, whether or not a packed node needs them."""
        return {}

    def mask_spec(self, row_sets: RowSets, mixers: Sequence[Mixer]) -> MaskSpec:
        raise NotImplementedError(f"{type(self).__name__} has no mask")

    def step_spec(self, row_sets: RowSets, mixers: Sequence[Mixer]) -> StepSpec | None:
        """What `select` reads for it, if it is a decode step's."""
        return None


class Mixer(abc.ABC):
    kind: ClassVar[str]  # its name in reports
    has_masks: ClassVar[bool] = False  # only such a mixer starts a space of tokens, and can make padding in it
    takes_narrow_keys: ClassVar[bool] = False  # Its keys may lie in a smaller row set than its queries.

    node: fx.Node  # the op
    output: fx.Node  # its result with a row per token: `node`, or an item of it
    problem: Remark | None = None  # why it can never be packed

    @classmethod
    @abc.abstractmethod
    def find(cls, build: Builder) -> list[Self]:
        """Every mixer of this kind. It may add nodes, to give the operands a standard form."""

    @property
    def results(self) -> tuple[fx.Node, ...]:
        return (self.output,)

    @abc.abstractmethod
    def ports(self) -> list[Port]:
        """The output's comes first."""

    # Masks

    def read_masks(self, reader: MaskReader) -> None:  # noqa: B027
        """Called once, unless there is a `problem`."""

    @property
    def mask_source(self) -> fx.Node | None:
        """Mixers that share this node have the same keys, even if no data flows between them."""
        return None

    @property
    def read_by_select(self) -> list[fx.Node]:
        """The values that its plan is made from, on each call."""
        return []

    def visible(self, space: Space, inputs: SelectInputs) -> Need | None:
        """The keys in `space` that input values don't hide from it. None if it has no masks over that space."""
        return None

    @property
    def may_be_causal(self) -> bool:
        """Whether its masks may hide each token's successors from it, so that a row predicts the next token."""
        return False

    def may_narrow(self, axes: Axes) -> bool:
        """Whether, with no padding mask, some rows of its output may still need fewer than all its tokens."""
        return False

    def describe(self) -> str:
        """Its masks, in words."""
        return ""

    # Needs

    def nonzero_rows(self, zeros: Zeros, depth: int) -> Need:
        """Outside these rows the output is zero."""
        return ALL

    def refusal(self, needs: Needs) -> Remark | None:
        """Why it stays padded, however few of its rows are needed."""
        return self.problem

    @abc.abstractmethod
    def reads(self, need: Need, needs: Needs) -> Packing | None:
        """What it takes to compute the rows `need` of the output packed. None if it is to run padded."""

    @property
    def intermediates(self) -> list[fx.Node]:
        """Nodes inside a spelled-out mixer that the model may also read, such as attention's weights."""
        return []

    def reads_for(self, intermediate: fx.Node, need: Need, needs: Needs) -> PairRead | None:
        """What it takes to compute some rows of one of those, padded. None if it takes everything."""
        return None

    # Packing

    @property
    def caches_read_by_mask(self) -> dict[fx.Node, list[fx.Node]]:
        """In a decode step, the arguments of which only its visible keys are read, each with what that grows into."""
        return {}

    @abc.abstractmethod
    def plan(self, row_sets: RowSets) -> PlanSpec: ...

    @property
    def shares_prefixes(self) -> bool:
        """Whether sequences that begin alike may have that beginning computed once."""
        return False

    @abc.abstractmethod
    def emit(self, builder: PackedBuilder, plan: Any) -> fx.Node:
        """Adds the ragged op, given this mixer's `PlanSpec`. Returns the packed output."""

    def flops(self, size: Callable[[Any], int], packs: bool, ran: Any) -> tuple[int, int] | None:
        """For reports: its operations padded, and as it `ran`. None if only the ops around it are to count."""
        return None
