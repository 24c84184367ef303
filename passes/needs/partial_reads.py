"""Tells which rows are read by the ops that run padded, yet read only some of an operand's rows.

    x[:, 0]                =>   column 0
    x * keep[..., None]    =>   where keep != 0
    cross_entropy(x, y)    =>   where y != ignore_index

To add such an op, give `Reader` a method for it, and list that in `_READERS`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ragged_compile._compat import aten, size_hint
from ragged_compile.ops.row_expressions import ALL, Embedded, Gathered, Need, Picked
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Space, Tokens, carry, is_whole_axis
from ragged_compile.passes.graph.nodes import argument, arguments, is_tensor, operand, packet, shape, value
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.row_expressions import SelectInputs

_NO_SECOND_STEP = 2**40  # A slice with this step takes one column.


def has_one_number_per_token(node: fx.Node, space: Space) -> bool:
    return rules.quotient(math.prod(shape(node)), space.sequences * space.columns) == 1


class Reader:
    """Works out which rows of `source` the padded `node` reads.

    Each method in `_READERS` handles one kind of op. It takes the node's own need, and returns the rows read, or None
    if that may be all of them.
    """

    def __init__(self, node: fx.Node, source: fx.Node, analysis: Analysis, inputs: SelectInputs) -> None:
        self.node, self.source, self.analysis, self.inputs = node, source, analysis, inputs
        self.tokens = analysis.axes.tokens[source]
        self.space = inputs.index(self.tokens.space)
        space, (sequence, column) = self.tokens
        # Each of these is None unless the sequences, or the columns, have an axis to themselves.
        self.sequence_dim = sequence.dim if sequence and is_whole_axis(source, sequence, space.sequences) else None
        self.column_dim = column.dim if column and is_whole_axis(source, column, space.columns) else None

    def rows_read(self, need: Need) -> Need:
        """Returns the rows of the source that are read to compute the rows `need` of the node."""
        if self.source in self.analysis.axes.shifts.get(self.node, ()):
            return self.shifted(need)
        rule = _READERS.get(packet(self.node))
        return (rule and rule(self, need)) or ALL

    def rows_unmasked(self) -> Need:
        """Returns the rows in which no mask cancels the source, for a node that is per-token."""
        return self.rows_read(ALL) if self.source not in self.analysis.axes.shifts.get(self.node, ()) else ALL

    def _along_columns(self) -> bool:
        dim = argument(self.node, "dim") % value(self.source).ndim
        return self.node.args[0] is self.source and dim == self.column_dim

    def _known_early(self, *items: Any) -> bool:
        """Returns whether `select` can read these values: none is an activation, and none has a gradient.

        A mask with a gradient narrows nothing, since that gradient reads the rows that the mask hides.
        """
        nodes = [item for item in items if isinstance(item, fx.Node)]
        return self.analysis.computed.isdisjoint(nodes) and self.analysis.learned.isdisjoint(nodes)

    def shifted(self, need: Need) -> Need:
        """Returns the rows read by an op that moves tokens along the columns, such as `pad`, `cat` or a convolution."""
        own, shift = self.analysis.axes.tokens[self.node], self.analysis.axes.shifts[self.node][self.source]
        if own.layout != self.tokens.layout or own.space.sequences != self.tokens.space.sequences:
            return ALL
        return self.inputs.moved(need, own.space, self.tokens.space, shift)

    def select(self, need: Need) -> Need | None:
        index = argument(self.node, "index")
        if not (self._along_columns() and self._known_early(index)):
            return None
        return Need.of(Embedded(self.space, (self.inputs.ref(index), None, _NO_SECOND_STEP), ALL))

    def slice(self, need: Need) -> Need | None:
        if self.column_dim is None or not (self._along_columns() and self._known_early(*self.node.args[1:])):
            return None
        width, whole = (size_hint(value(n).shape[self.column_dim]) for n in (self.node, self.source))
        if need == ALL and 2 * width > whole:
            return None  # The slice drops too few columns to be worth it.
        return Need.of(Embedded(self.space, self.inputs.bounds(self.node), need))

    def index(self, need: Need) -> Need | None:
        indices = argument(self.node, "indices")
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if self.source in indices or not self._known_early(*indices):
            return None
        if any(value(index).dtype in (torch.bool, torch.uint8) for index in given.values()):
            (dim, mask), *others = given.items()
            covered = range(dim, dim + value(mask).ndim)
            axes = [axis - dim if axis in covered else rules.BROADCAST for axis in range(len(shape(self.source)))]
            return None if others else self._marked_through(rules.Aligned(tuple(axes)), mask)
        if self.column_dim not in given:
            return None
        sequence = None if self.sequence_dim is None else given.get(self.sequence_dim)
        return Need.of(Picked(self.space, self.inputs.ref(sequence), self.inputs.ref(given[self.column_dim])))

    def index_select(self, need: Need) -> Need | None:
        index = argument(self.node, "index")
        if not (self._along_columns() and self._known_early(index)):
            return None
        return Need.of(Picked(self.space, None, self.inputs.ref(index)))

    def gather(self, need: Need) -> Need | None:
        index = argument(self.node, "index")
        sequences_share_an_axis = self.tokens.layout.sequence and self.sequence_dim is None
        if not (self._along_columns() and self._known_early(index)) or sequences_share_an_axis:
            return None
        return Need.of(Gathered(self.space, self.inputs.ref(index), self.sequence_dim))

    def loss(self, need: Need) -> Need | None:
        target, ignored = argument(self.node, "target"), argument(self.node, "ignore_index")
        if self.node.args[0] is not self.source or value(target).is_floating_point() or not isinstance(ignored, int):
            return None
        link = rules.Aligned((0, rules.MIXED, *range(1, value(target).ndim)))
        return self._marked_through(link, target, mark=ignored) if value(target).ndim else None

    def counted(self, need: Need) -> Need | None:
        """Handles `counts.scatter_add(0, choices, keep)`, in which a choice doesn't matter where `keep` is zero."""
        counts, _, index, weights = arguments(self.node)
        if index is not self.source or not is_tensor(weights) or shape(weights) != shape(index) or 0 in shape(counts):
            return None
        return self._marked_through(rules.Aligned(tuple(range(len(shape(index))))), weights)

    def _marked_through(self, link: rules.Link, marks: fx.Node, mark: int = 0) -> Need | None:
        """Returns the tokens at which `marks` differs from `mark`. `link` lines the source's axes up with its axes."""
        layout = carry(link.to_operand, self.tokens)
        if layout is None or layout.column is None or not self._known_early(marks):
            return None
        return self.inputs.marked(marks, Tokens(self.tokens.space, layout), mark)

    def product(self, need: Need) -> Need | None:
        others = [item for item in self.node.args if item is not self.source]
        if len(others) != 1 or self.node in self.analysis.shows_signs:  # A product with 0 keeps its factor's sign.
            return None
        return self._masked_by(others[0], False, (aten.expand, aten.to, aten.reshape))

    def weighted_sum(self, need: Need) -> Need | None:
        """Handles `keep[:, None, :] @ x` and `x.mT @ keep[:, :, None]`, which are masked sums over the columns."""
        is_left, rank = self.node.args[0] is self.source, len(shape(self.source))
        weights = operand(self.node, int(is_left))
        if weights not in self.analysis.data or len(shape(weights)) != rank:
            return None
        if self.column_dim != rank - 2 + is_left or shape(weights)[:-2] != shape(self.source)[:-2]:
            return None
        last_two = (rules.MIXED, rank - 2) if is_left else (rank - 1, rules.MIXED)
        return self._marked_through(rules.Aligned((*range(rank - 2), *last_two)), weights)

    def masked_fill(self, need: Need) -> Need | None:
        filled, mask, fill = self.node.args
        return self._masked_by(mask, True) if filled is self.source and self.source not in (mask, fill) else None

    def where(self, need: Need) -> Need | None:
        if len(self.node.args) != 3 or self.node.args.count(self.source) != 1 or self.node.args[0] is self.source:
            return None
        return self._masked_by(self.node.args[0], self.node.args[2] is self.source)

    def _masked_by(self, mask: Any, where_zero: bool, see_through: tuple[Any, ...] = (aten.expand,)) -> Need | None:
        """Returns the tokens at which `mask` is nonzero, or zero if `where_zero` is set.

        A mask that isn't boolean must hold one value for each token, as a rotary table would narrow nothing.
        """
        links = rules.links_of(self.node)
        if not (links and is_tensor(mask) and self._known_early(mask)):
            return None
        space = self.tokens.space
        layout = carry(links[self.source].to_result, self.tokens)
        layout = layout and carry(links[mask].to_operand, Tokens(space, layout))
        while layout and packet(mask) in see_through and (links := rules.links_of(mask)):
            if not (inner := carry(links[operand(mask)].to_operand, Tokens(space, layout))):
                break
            mask, layout = operand(mask), inner
        if layout is None or not space.spans(layout) or mask not in self.analysis.data:
            return None
        is_mask = value(mask).dtype == torch.bool or has_one_number_per_token(mask, space)
        return self.inputs.marked(mask, Tokens(space, layout), equal=where_zero) if is_mask else None


_READERS: dict[Any, Callable[[Reader, Need], Need | None]] = {
    aten.select: Reader.select,
    aten.slice: Reader.slice,
    aten.index: Reader.index,
    aten.index_select: Reader.index_select,
    aten.gather: Reader.gather,
    aten.scatter_add: Reader.counted,
    aten.cross_entropy_loss: Reader.loss,
    aten.nll_loss_nd: Reader.loss,
    aten.mul: Reader.product,
    aten.matmul: Reader.weighted_sum,
    aten.bmm: Reader.weighted_sum,
    aten.masked_fill: Reader.masked_fill,
    aten.where: Reader.where,
}
