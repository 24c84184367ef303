"""Finds the rows of each value that something reads, backwards from the outputs. This makes packing sound.

    out = linear(attention(q, k, v))[:, 0]   =>   q: column 0;  k, v: the keys that the mask shows

A per-token op passes its need on, and any other op needs all rows unless `readers` knows better.
A node is packed if it has a rule and only some of its rows are needed.
"""

import collections
import operator

from torch import fx

from ragged_compile._remarks import Reason, Remark
from ragged_compile.ops.layout import Layout, Place
from ragged_compile.ops.rowsets import ALL, NONE, Need, Sliced
from ragged_compile.passes import rules
from ragged_compile.passes.analysis import Analysis
from ragged_compile.passes.attention import Attention
from ragged_compile.passes.axes import Space, Tokens
from ragged_compile.passes.mask_axes import KEY, QUERY
from ragged_compile.passes.masks import Mask, Term
from ragged_compile.passes.nodes import (
    has_effects,
    is_tensor,
    operand,
    packet,
    shape,
    source_line,
    tensor_of,
    value,
)
from ragged_compile.passes.readers import Reader, SelectInputs


class Needs:
    def __init__(self, analysis: Analysis, zero_outputs: bool) -> None:
        """With `zero_outputs`, the outputs' padding positions aren't needed."""
        self.analysis, self._axes = analysis, analysis.axes
        self.inputs = SelectInputs(analysis.axes.spaces)
        self.of: dict[fx.Node, Need] = collections.defaultdict(lambda: NONE)
        self.unpacked: dict[fx.Node, Need] = collections.defaultdict(lambda: NONE)  # by padded readers alone
        self.packed: set[fx.Node] = set()
        self.refused: dict[fx.Node, Remark] = {}  # padded, though only some of their rows are needed
        self._blamed: dict[fx.Node, fx.Node] = {}
        for mask in analysis.masks.values():
            for node in (*(term.node for term in mask.terms), *mask.unless, mask.pairs):
                self.inputs.ref(node)

        for node in reversed(analysis.module.graph.nodes):
            if node.op == "output":
                for result in node.all_input_nodes:
                    relaxed = zero_outputs and self._may_hold_zeros(result)
                    self._read(node, result, self.real_rows(self._axes.tokens[result].space) if relaxed else ALL)
            elif node in self.inputs.pinned or has_effects(node):
                self.of[node] = ALL
                self._read_whole(node)
            elif self.of[node] != NONE:
                self._visit(node, self.of[node])

    def _marked(self, node: fx.Node, visible: bool, space: Space, axis: int) -> Need:
        sizes = shape(node)
        layout = Layout(None if sizes[0] == 1 else Place(0), None if sizes[axis] == 1 else Place(axis))
        return self.inputs.marked(node, Tokens(space, layout), equal=not visible)

    def _shown_by(self, terms: list[Term], space: Space, axis: int) -> Need:
        need = ALL
        for term in terms:
            need &= self._marked(term.node, term.visible, space, axis)
        return need

    def visible_keys(self, mask: Mask, space: Space) -> Need:
        keys = self._shown_by([term for term in mask.terms if term.axis == KEY], space, KEY)
        return keys if mask.pairs is None else keys & self._marked(mask.pairs, True, space, KEY)

    def asking_queries(self, mask: Mask, space: Space) -> Need:
        return self._shown_by([term for term in mask.terms if term.axis == QUERY], space, QUERY)

    def real_rows(self, space: Space) -> Need:
        """All but the padding positions: those that input values hide from every query, at every attention."""
        need = NONE
        for node, attention in self.analysis.attentions.items():
            keys = self._axes.tokens.get(operand(node, 1))
            if node in self.analysis.masks and isinstance(attention, Attention):
                if self._axes.attention_spaces(attention)[1] is space:
                    terms = [t for t in self.analysis.masks[node].terms if t.makes_padding and t.axis != QUERY]
                    need |= self._shown_by(terms, space, KEY)
            elif keys and keys.space is space:
                return ALL
        if need != NONE:
            return need
        for window in self._axes.windows:
            if self._axes.tokens[window].space is space:
                whole = self._axes.tokens[operand(window)].space
                if (outer := self.real_rows(whole)) != ALL and self.analysis.computed.isdisjoint(window.args[1:]):
                    need |= Need.of(Sliced(self.inputs.bounds(window), self._axes.spaces.index(whole), outer))
                else:
                    return ALL
        return ALL if need == NONE else need

    def _may_hold_zeros(self, node: fx.Node) -> bool:
        """Integers are left exact: a zero there would pass for a real id."""
        is_activation = node in self._axes.tokens and node in self.analysis.computed
        return is_activation and is_tensor(node) and value(node).is_floating_point()

    def _add(self, reader: fx.Node, source: fx.Node, need: Need) -> None:
        self.of[source] |= need
        if need == ALL:
            passes_on = self.of[reader] == ALL and (
                reader in self._axes.operand_layouts or reader in self.analysis.masks
            )
            self._blamed.setdefault(source, self._blamed.get(reader, reader) if passes_on else reader)

    def _read(self, reader: fx.Node, source: fx.Node, need: Need) -> None:
        self.unpacked[source] |= need
        self._add(reader, source, need)

    def _read_whole(self, node: fx.Node) -> None:
        for source in node.all_input_nodes:
            self._read(node, source, ALL)

    def _pack(self, node: fx.Node, operands: list[tuple[fx.Node, Tokens, Need]]) -> None:
        self.packed.add(node)
        for source, tokens, need in operands:
            if self._axes.tokens.get(source) == tokens:
                self._add(node, source, need)
            else:
                self._read(node, source, ALL)

    def _visit(self, node: fx.Node, need: Need) -> None:
        if node in self.analysis.attentions:
            self._visit_attention(node, need)
        elif need != ALL and self._can_pack(node):
            space, layouts = self._axes.tokens[node].space, self._axes.operand_layouts[node]
            unused = Layout(None, None)
            self._pack(node, [(n, Tokens(space, layouts.get(n, unused)), need) for n in node.all_input_nodes])
        else:
            if need != ALL and self._is_linear_layer(node):
                self.refused[node] = Remark(
                    Reason.NO_RULE, f"{packet(node)} has no packed form here", source_line(node)
                )
            # Only a slice may run padded on rows left zero: it hands them on as zeros.
            passed = need if node in self._axes.windows else ALL
            for source in node.all_input_nodes:
                narrows = source in self._axes.tokens and source in self.analysis.computed and is_tensor(source)
                self._read(
                    node,
                    source,
                    Reader(node, source, self.analysis, self.inputs).rows_read(passed) if narrows else ALL,
                )

    def _is_linear_layer(self, node: fx.Node) -> bool:
        weights = [source for source in node.all_input_nodes if source not in self.analysis.data]
        return packet(node) in rules.MATRIX_PRODUCTS and bool(weights)

    def _can_pack(self, node: fx.Node) -> bool:
        """Ids and masks are gathered, not computed packed."""
        if node not in self._axes.operand_layouts:
            return False
        if node.target is operator.getitem:
            return self._can_pack(operand(node))
        return node in self.analysis.computed or tensor_of(node).is_floating_point()

    def _visit_attention(self, node: fx.Node, need: Need) -> None:
        attention = self.analysis.attentions[node]
        problem = self._attention_problem(node)
        if problem is None and need != ALL:
            assert isinstance(attention, Attention)
            query_space, key_space = self._axes.attention_spaces(attention)
            queries, keys = (Tokens(space, space.layout(0, 2)) for space in (query_space, key_space))
            visible = self.visible_keys(self.analysis.masks[node], key_space)
            self._pack(
                node,
                [
                    (attention.query, queries, need),
                    (attention.key, keys, visible),
                    (attention.value, keys, visible),
                ],
            )
            return
        if problem and not problem.reason.quiet and (need != ALL or isinstance(attention, Remark)):
            self.refused[node] = problem
        self._read_whole(node)

    def _attention_problem(self, node: fx.Node) -> Remark | None:
        attention = self.analysis.attentions[node]
        if isinstance(attention, Remark):
            return attention
        mask, (queries, keys) = self.analysis.masks[node], self._axes.attention_spaces(attention)
        if mask.bias:
            return Remark(Reason.ATTENTION_BIAS, "the mask adds a bias to the scores", source_line(node))
        if self.visible_keys(mask, keys) == ALL and (queries is keys or self.real_rows(queries) == ALL):
            return Remark(Reason.NO_PADDING_MASK, "no mask hides a key of this attention", source_line(node))
        if node not in self._axes.attention_fits:
            return Remark(Reason.UNSUPPORTED_ATTENTION, "its head sizes vary with the batch's", source_line(node))
        return None

    def why_padded(self, node: fx.Node) -> Remark:
        if node in self.analysis.attentions and (problem := self._attention_problem(node)):
            return problem
        reader = self._blamed.get(node, node)
        if reader.op == "output":
            return Remark(Reason.ALL_ROWS_NEEDED, "every row of an output is needed", source_line(node))
        return Remark(Reason.ALL_ROWS_NEEDED, f"{packet(reader)} reads every row, padding too", source_line(reader))
