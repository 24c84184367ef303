"""Finds the rows in which a value is known to be zero.

    linear(x * keep[..., None]), with no bias   =>   zero wherever keep is

Those rows needn't be computed, since an unpack fills the rows that it lacks with zeros.
"""

import functools
import operator

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.row_expressions import ALL, Need
from ragged_compile.passes.axes.track import Tokens
from ragged_compile.passes.graph.nodes import argument, arguments, is_tensor, number, operand, packet, value
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.partial_reads import Reader
from ragged_compile.passes.needs.row_expressions import SelectInputs
from ragged_compile.passes.rules import Op, is_a

_DEEPEST = 24


class Zeros:
    """Tells in which rows each activation of one graph may be nonzero."""

    def __init__(self, analysis: Analysis, inputs: SelectInputs, ends_in_padding: bool) -> None:
        # Whether the batch ends in padding while a recurrence hands out its final state.
        self.ends_in_padding = ends_in_padding
        self.analysis, self.inputs, self._tokens = analysis, inputs, analysis.axes.tokens

    def rows_that_count(self, source: fx.Node, depth: int = _DEEPEST) -> Need:
        """Returns the rows that an op must take of an operand, if the zero rows add nothing to its result.

        Zero rows do get a gradient, which a caller may ask for if the operand is an output.
        """
        is_shown = source in self.analysis.learned and source.graph.output_node() in source.users
        return ALL if is_shown else self.nonzero_rows(source, depth)

    def _may_be_infinite(self, factor: fx.Node) -> bool:
        """Tells whether a factor is worked out in a way that could give infinity, and so turn a zero into NaN."""
        joins = is_a(factor, Op.JOIN) or packet(factor) is aten.stack
        if is_a(factor, Op.MOVES) and not joins and factor not in self.analysis.computed:
            return self._may_be_infinite(operand(factor))
        is_trusted = factor in self.analysis.computed or factor.meta.get("is_state") or number(factor) is not None
        return not is_trusted and is_tensor(factor) and value(factor).is_floating_point()

    def nonzero_rows(self, node: fx.Node, depth: int = _DEEPEST) -> Need:
        """Returns the rows outside which the node is known to be zero. It looks back through at most `depth` ops."""
        op, args = packet(node), arguments(node)
        if not depth or node not in self.analysis.computed:
            return ALL
        if mixer := self.analysis.mixers.get(node):
            return mixer.nonzero_rows(self, depth - 1) if node is mixer.output else ALL
        zeroes = (op is aten.masked_fill and number(args[2]) == 0) or (op is aten.where and 0 in map(number, args[1:]))
        zeroes = zeroes or op is aten.mul or is_a(node, Op.LOSS)
        keeps_zeros = is_a(node, Op.KEEPS_ZEROS) and argument(node, "bias") is None
        keeps_zeros = keeps_zeros and not (op is aten.mul and any(map(self._may_be_infinite, node.all_input_nodes)))
        bounds = []
        for source, layout in self.analysis.axes.operand_layouts.get(node, {}).items() if zeroes or keeps_zeros else ():
            rows = ALL
            lines_up = self._tokens.get(source) == Tokens(self._tokens[node].space, layout)
            if source in self.analysis.computed and lines_up:
                rows = Reader(node, source, self.analysis, self.inputs).rows_read(ALL) if zeroes else ALL
                rows &= self.rows_that_count(source, depth - 1) if keeps_zeros else ALL
            bounds.append(rows)
        # A product of activations is zero only where both are, as the other may be NaN, like a norm of that very row.
        activations = self.analysis.computed.intersection(node.all_input_nodes)
        all_count = op is aten.cat or (op is aten.mul and len(activations) > 1)
        return functools.reduce(operator.or_ if all_count else operator.and_, bounds or [ALL])
