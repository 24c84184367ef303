"""Finds the rows in which a value is known to be zero. An unpack supplies those with no work.

linear(x * keep[..., None]), with no bias:  zero wherever keep is
"""

import functools
import operator

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.layout import Layout
from ragged_compile.ops.row_expressions import ALL, NONE, Between, Need
from ragged_compile.passes.axes.track import Tokens
from ragged_compile.passes.graph.nodes import argument, arguments, number, packet
from ragged_compile.passes.lower.losses import LOSSES
from ragged_compile.passes.mixers.gated_delta import Scan
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.partial_reads import Reader
from ragged_compile.passes.needs.row_expressions import SelectInputs

_KEEP_ZEROS = (
    *(aten.reshape, aten.permute, aten.slice, aten.select, aten.expand, aten.to, aten.clone, aten.contiguous),
    *(aten.neg, aten.relu, aten.gelu, aten.silu, aten.tanh, aten.linear, aten.mul, aten.cat),
)
_DEEPEST = 24


class Zeros:
    def __init__(self, analysis: Analysis, inputs: SelectInputs) -> None:
        self._analysis, self._inputs, self._tokens = analysis, inputs, analysis.axes.tokens

    def nonzero_rows(self, node: fx.Node, depth: int = _DEEPEST) -> Need:
        """Outside these rows the node is zero."""
        op, args, scan = packet(node), arguments(node), self._analysis.scans.get(node)
        if not depth or node not in self._analysis.computed:
            return ALL
        if scan and scan.is_convolution and argument(node, "bias") is None and self.lines_up(scan):
            started = self.rows_with_state(scan, depth - 1)
            return (
                ALL if started == ALL else Need.of(Between(self._inputs.index(self._tokens[node].space), started, ALL))
            )
        zeroes = (op is aten.masked_fill and number(args[2]) == 0) or (op is aten.where and 0 in map(number, args[1:]))
        zeroes = zeroes or op is aten.mul or op in LOSSES
        keeps_zeros = op in _KEEP_ZEROS and argument(node, "bias") is None
        bounds = []
        for source, layout in (
            self._analysis.axes.operand_layouts.get(node, {}).items() if zeroes or keeps_zeros else ()
        ):
            rows = ALL
            if source in self._analysis.computed and self._tokens.get(source) == Tokens(
                self._tokens[node].space, layout
            ):
                rows = Reader(node, source, self._analysis, self._inputs).rows_read(ALL) if zeroes else ALL
                rows &= self.nonzero_rows(source, depth - 1) if keeps_zeros else ALL
            bounds.append(rows)
        return functools.reduce(operator.or_ if op is aten.cat else operator.and_, bounds or [ALL])

    def lines_up(self, scan: Scan) -> bool:
        tokens = self._tokens.get(scan.output)
        if tokens is None or tokens.space.columns == 1 or tokens.layout != tokens.space.layout(0, scan.dim):
            return False
        return all(self._tokens.get(source) == tokens for source in scan.operands)

    def rows_with_state(self, scan: Scan, depth: int = _DEEPEST) -> Need:
        """Before the first of these, a scan's state is zero and stays so, whatever its gates."""
        return self.nonzero_rows(scan.feeds_state, depth) | self.resumed_rows(scan)

    def resumed_rows(self, scan: Scan) -> Need:
        """The whole batch rows whose initial state isn't zero."""
        state, (space, layout) = scan.initial_state, self._tokens[scan.output]
        if state is None or state in self._analysis.computed:
            return NONE if state is None else ALL
        return self._inputs.marked(state, Tokens(space, Layout(layout.row, None)))
