"""The interface of a mixer: an op whose result for one token reads other tokens.

The passes know mixers only through this interface, and call its methods in the order in which they are defined here.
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

# The rows needed along each side of a tensor over (query, key) pairs. Only the elements where they cross are read.
Sides = tuple[tuple["Tokens", Need], ...]


class Port(NamedTuple):
    """An operand or result of a mixer, with its sequences in axis 0 and its columns in axis `dim`.

    A `dim` of 0 means a decode step, whose sequences are treated as the columns of a single sequence.
    """

    node: fx.Node
    dim: int
    is_key: bool = False  # If so, the result's tokens read this tensor's, which may lie in another space.


class RowRead(NamedTuple):
    """The rows of `source` that a packed mixer reads. With no `tokens`, it reads all of `source`, padded."""

    source: fx.Node
    tokens: Tokens | None = None
    need: Need = ALL


class PairRead(NamedTuple):
    """A read of a padded tensor over (query, key) pairs, at the elements where the rows of both sides cross."""

    source: fx.Node
    sides: Sides


class Packing(NamedTuple):
    """What a mixer computes when it runs packed, and what it reads to do so."""

    rows: Need  # The mixer computes these rows of its result, which may be more than are needed.
    reads: Sequence[RowRead | PairRead]


class PlanSpec:
    """What a plan is made from. Subclasses are frozen dataclasses, and mixers with equal specs share one plan."""

    has_mask: ClassVar[bool] = False  # If so, `select` reads a mask for this plan.

    def extra_rows(self, needs: Needs, mixers: Sequence[Mixer]) -> dict[Space, Need]:
        """Returns the rows that must be packed for the plan's sake, whether or not a packed node needs them."""
        return {}

    def mask_spec(self, row_sets: RowSets, mixers: Sequence[Mixer]) -> MaskSpec:
        """Describes the mask that `select` reads for this plan. Only a spec with `has_mask` defines it."""
        raise NotImplementedError(f"{type(self).__name__} has no mask")

    def step_spec(self, row_sets: RowSets, mixers: Sequence[Mixer]) -> StepSpec | None:
        """Describes what `select` reads for a decode step's plan. Returns None for any other plan."""
        return None


class Mixer(abc.ABC):
    """One op of the graph whose result for a token reads other tokens, such as one layer's attention."""

    kind: ClassVar[str]  # Reports call the mixer by this name.
    has_masks: ClassVar[bool] = False  # Only a mixer with masks starts a space of tokens, and can make padding in it.
    takes_narrow_keys: ClassVar[bool] = False  # If so, its keys may lie in a smaller row set than its queries.

    node: fx.Node  # This is the op itself.
    output: fx.Node  # This result has a row for each token. It is `node`, or an item of it.
    problem: Remark | None = None  # If set, this says why the mixer can never be packed.

    @classmethod
    @abc.abstractmethod
    def find(cls, build: Builder) -> list[Self]:
        """Finds every mixer of this kind in the graph. It may add nodes, to give the operands a standard form."""

    @property
    def results(self) -> tuple[fx.Node, ...]:
        return (self.output,)

    @abc.abstractmethod
    def ports(self) -> list[Port]:
        """Returns the tensors that hold the mixer's tokens, with the output first."""

    # Masks

    def read_masks(self, reader: MaskReader) -> None:  # noqa: B027
        """Takes the mixer's masks apart with `reader`. It is called once, unless the mixer has a `problem`."""

    @property
    def mask_source(self) -> fx.Node | None:
        """The node that its mask comes from.

        Mixers that share it have the same keys, even if no data flows between them.
        """
        return None

    @property
    def read_by_select(self) -> list[fx.Node]:
        """The values that `select` reads on each call, to make the mixer's plan."""
        return []

    def visible(self, space: Space, inputs: SelectInputs) -> Need | None:
        """Returns the keys in `space` that input values don't hide, or None if the mixer has no masks over `space`."""
        return None

    @property
    def may_be_causal(self) -> bool:
        """Whether its masks may hide each token's successors from it, so that a row predicts the next token."""
        return False

    def may_narrow(self, axes: Axes) -> bool:
        """Returns whether some rows of the output may need only some of the tokens, even with no padding mask."""
        return False

    def describe(self) -> str:
        """Describes the mixer's masks in words."""
        return ""

    # Needs

    def nonzero_rows(self, zeros: Zeros, depth: int) -> Need:
        """Returns the rows outside which the output is known to be zero."""
        return ALL

    def refusal(self, needs: Needs) -> Remark | None:
        """Returns why the mixer stays padded however few of its rows are needed, or None if it may pack."""
        return self.problem

    @abc.abstractmethod
    def reads(self, need: Need, needs: Needs) -> Packing | None:
        """Returns what it takes to compute the rows `need` of the output packed, or None if it must run padded."""

    @property
    def intermediates(self) -> list[fx.Node]:
        """Nodes inside a spelled-out mixer that the model may also read, such as attention's weights."""
        return []

    def reads_for(self, intermediate: fx.Node, need: Need, needs: Needs) -> PairRead | None:
        """Returns what is read to compute the rows `need` of an intermediate, padded. None means everything."""
        return None

    # Packing

    @property
    def caches_read_by_mask(self) -> dict[fx.Node, list[fx.Node]]:
        """The arguments of which a decode step reads only the visible keys, each with the nodes that it grows into."""
        return {}

    @abc.abstractmethod
    def plan(self, row_sets: RowSets) -> PlanSpec:
        """Returns what the mixer's plan is made from."""

    @property
    def shares_prefixes(self) -> bool:
        """Whether a prefix that several sequences have in common may be computed only once."""
        return False

    @abc.abstractmethod
    def emit(self, builder: PackedBuilder, plan: Any) -> fx.Node:
        """Adds the ragged op to the packed graph, and returns its output. `plan` is this mixer's `PlanSpec`."""

    def flops(self, size: Callable[[Any], int], packs: bool, ran: Any) -> tuple[int, int] | None:
        """Returns the mixer's FLOP counts for reports: when padded, and as it `ran`.

        None means that only the ops around it are to be counted.
        """
        return None
