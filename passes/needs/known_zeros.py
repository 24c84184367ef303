"""Finds the rows in which a value is known to be zero. An unpack supplies those with no work.

linear(x * keep[..., None]), with no bias:  zero wherever keep is
"""

import functools
import operator

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.row_expressions import ALL, Need
from ragged_compile.passes.axes.track import Tokens
from ragged_compile.passes.graph.nodes import argument, arguments, number, packet
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.partial_reads import Reader
from ragged_compile.passes.needs.row_expressions import SelectInputs
from ragged_compile.passes.rules import Op, is_a

_DEEPEST = 24


class Zeros:
    def __init__(self, analysis: Analysis, inputs: SelectInputs, ends_in_padding: bool) -> None:
        self.ends_in_padding = ends_in_padding  # the batch does, and a recurrence hands out its final state
        self.analysis, self.inputs, self._tokens = analysis, inputs, analysis.axes.tokens

    def nonzero_rows(self, node: fx.Node, depth: int = _DEEPEST) -> Need:
        """Outside these rows the node is zero."""
        op, args = packet(node), arguments(node)
        if not depth or node not in self.analysis.computed:
            return ALL
        if mixer := self.analysis.mixers.get(node):
            return mixer.nonzero_rows(self, depth - 1) if node is mixer.output else ALL
        zeroes = (op is aten.masked_fill and number(args[2]) == 0) or (op is aten.where and 0 in map(number, args[1:]))
        zeroes = zeroes or op is aten.mul or is_a(node, Op.LOSS)
        keeps_zeros = is_a(node, Op.KEEPS_ZEROS) and argument(node, "bias") is None
        bounds = []
        for source, layout in self.analysis.axes.operand_layouts.get(node, {}).items() if zeroes or keeps_zeros else ():
            rows = ALL
            if source in self.analysis.computed and self._tokens.get(source) == Tokens(
                self._tokens[node].space, layout
            ):
                rows = Reader(node, source, self.analysis, self.inputs).rows_read(ALL) if zeroes else ALL
                rows &= self.nonzero_rows(source, depth - 1) if keeps_zeros else ALL
            bounds.append(rows)
        # Zero times an activation may be NaN, as in a norm of that very row.
        all_count = op is aten.cat or (
            op is aten.mul and len(self.analysis.computed.intersection(node.all_input_nodes)) > 1
        )
        return functools.reduce(operator.or_ if all_count else operator.and_, bounds or [ALL])
