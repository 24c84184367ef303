"""Finds the rows of each value that something reads, backwards from the outputs. This makes packing sound.

    out = linear(attention(q, k, v))[:, 0]   =>   q: column 0;  k, v: the keys that the mask shows

A per-token op passes its need on, and any other op needs all rows unless `readers` or `shifts` know better.
A node with a partial need is packed if it can be. If not, it is *inexact*: it runs padded, and is right only
in the rows needed. Either way, a padded reader finds zeros in the rows that it doesn't need.
"""

import collections
import operator

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.ops.layout import Layout, Place
from ragged_compile.ops.row_expressions import ALL, NONE, Between, Need, Shifted
from ragged_compile.passes import rules
from ragged_compile.passes.axes.shifts import JOINS, Shift
from ragged_compile.passes.axes.track import Space, Tokens, carry
from ragged_compile.passes.graph.nodes import (
    has_effects,
    is_tensor,
    operand,
    packet,
    shape,
    source_line,
    tensor_of,
    value,
)
from ragged_compile.passes.masks.broadcast import KEY, QUERY
from ragged_compile.passes.mixers.attention import Attention
from ragged_compile.passes.mixers.gated_delta import Scan
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.carried_state import is_read_unmasked_later
from ragged_compile.passes.needs.known_zeros import Zeros
from ragged_compile.passes.needs.partial_reads import Reader
from ragged_compile.passes.needs.row_expressions import SelectInputs

Sides = tuple[tuple[Tokens, Need], ...]  # of a tensor over (query, key) pairs: only their crossings are read


class Needs:
    def __init__(self, analysis: Analysis, zero_outputs: bool) -> None:
        """With `zero_outputs`, the outputs' padding positions aren't needed."""
        self.analysis, self._axes, self.zero_outputs = analysis, analysis.axes, zero_outputs
        self.inputs = SelectInputs(analysis)
        self.of: dict[fx.Node, Need] = collections.defaultdict(lambda: NONE)
        self.unpacked: dict[fx.Node, Need] = collections.defaultdict(lambda: NONE)  # by padded readers alone
        self.packed: set[fx.Node] = set()
        self.cleared: set[fx.Node] = set()  # the inexact nodes whose other rows must be zeroed
        self.answered: dict[fx.Node, Need] = collections.defaultdict(lambda: NONE)  # each attention's needed queries
        self.refused: dict[fx.Node, Remark] = {}  # padded, though only some of their rows are needed
        self._zeros, self._spans = Zeros(analysis, self.inputs), dict[fx.Node, Need]()
        self._wants_zeros: set[fx.Node] = set()
        self._read_by_packed: set[fx.Node] = set()
        self._pairs: dict[fx.Node, list[Sides]] = collections.defaultdict(list)
        self._blamed: dict[fx.Node, fx.Node] = {}
        problems = {node: found.problem for node, found in analysis.attentions.items()}
        self.refused |= {node: problem for node, problem in problems.items() if problem and not problem.reason.quiet}
        self._weights = {node: found for found in analysis.attentions.values() for node in found.normalisers}

        for node in reversed(analysis.module.graph.nodes):
            if node.op == "output":
                for result in node.all_input_nodes:
                    self._hand_out(node, result)
            elif node.target is aten.copy_.default:  # a write to an input, such as a cache
                self.of[node] = ALL
                self._read(node, operand(node), ALL)
                self._hand_out(node, operand(node, 1))
            elif node in self.inputs.pinned or has_effects(node) or (node in self._pairs and self.of[node] != NONE):
                self.of[node] = ALL
                self._read_whole(node)
            elif node in self._pairs:
                self._visit_pairs(node)
            elif node in analysis.scans:
                if node is analysis.scans[node].node:
                    self._visit_scan(analysis.scans[node])
            elif self.of[node] != NONE:
                self._visit(node, self.of[node])

    def _is_activation(self, node: fx.Node) -> bool:
        return node in self._axes.tokens and node in self.analysis.computed

    def may_hold_zeros(self, node: fx.Node) -> bool:
        """Integers are left exact: a zero there would pass for a real id. So is state that a later call reads."""
        is_float = self._is_activation(node) and is_tensor(node) and value(node).is_floating_point()
        return is_float and not is_read_unmasked_later(node, self.analysis, self.inputs.attended)

    def zeroed_in(self, output: fx.Node) -> tuple[Need, Need] | None:
        """The rows of an output that hold their values, and those that may be non-zero. Others of these are zeroed."""
        kept = (self.unpacked if output in self.packed else self.of)[output]
        may_differ = self.zero_outputs and kept != ALL and self.may_hold_zeros(output)
        return (kept, self._zeros.nonzero_rows(output)) if may_differ else None

    def rows_run(self, node: fx.Node) -> Need:
        """The rows that a packed node computes."""
        return self._spans.get(node) or self.of[node]

    def is_over_pairs(self, node: fx.Node) -> bool:
        """Whether only some (query, key) pairs of it are right."""
        return node in self._pairs or node in self._weights

    # Edges

    def _add(self, reader: fx.Node, source: fx.Node, need: Need) -> Need:
        if source not in self._axes.tokens or self._axes.tokens[source].space.columns == 1:
            need = ALL
        self.of[source] |= need
        if need == ALL:
            inherits = self.of[reader] == ALL and (self._axes.is_per_token(reader) or reader in self.analysis.masks)
            self._blamed.setdefault(source, self._blamed.get(reader, reader) if inherits else reader)
        return need

    def _read(self, reader: fx.Node, source: fx.Node, need: Need, tolerant: bool = False) -> None:
        """A padded read. A `tolerant` reader keeps rows apart, so it doesn't mind what the others hold."""
        if self._is_activation(source) and is_tensor(source):
            narrowed = need & self._zeros.nonzero_rows(source)
            tolerant, need = tolerant and narrowed == need, narrowed
        self.unpacked[source] |= self._add(reader, source, need)
        if not tolerant:
            self._wants_zeros.add(source)

    def _hand_out(self, reader: fx.Node, result: fx.Node) -> None:
        relaxed = self.zero_outputs and self.may_hold_zeros(result)
        self._read(reader, result, self.inputs.real_rows(self._axes.tokens[result].space) if relaxed else ALL)

    def _read_whole(self, node: fx.Node) -> None:
        for source in node.all_input_nodes:
            self._read(node, source, ALL)

    def _read_packed(self, reader: fx.Node, source: fx.Node, tokens: Tokens | None, need: Need) -> None:
        if tokens and self._axes.tokens.get(source) == tokens:
            self._add(reader, source, need)
            self._read_by_packed.add(source)
        else:
            self._read(reader, source, ALL)

    def _read_pairs(self, reader: fx.Node, source: fx.Node, sides: Sides) -> None:
        if len(sides) == 2 and source in self.analysis.computed:
            self._pairs[source].append(sides)
        else:
            own = [need for tokens, need in sides if self._axes.tokens.get(source) == tokens]
            self._read(reader, source, own[0] if own else ALL)

    def _mark_inexact(self, node: fx.Node) -> None:
        if node in self._wants_zeros:
            self.cleared.add(node)

    # Nodes

    def _visit(self, node: fx.Node, need: Need) -> None:
        axes = self._axes
        if node in self.analysis.attentions:
            return self._visit_attention(self.analysis.attentions[node], need)
        if need != ALL and node in self._weights and self._visit_weights(self._weights[node], node, need):
            return None
        if need != ALL and self._can_pack(node) and not self._only_serves_a_convolution(node, need):
            self.packed.add(node)
            space, layouts = axes.tokens[node].space, axes.operand_layouts[node]
            for source in node.all_input_nodes:
                self._read_packed(node, source, Tokens(space, layouts[source]) if source in layouts else None, need)
            return None
        if need != ALL and self._is_linear_layer(node):
            self.refused[node] = Remark(Reason.NO_RULE, f"{packet(node)} has no packed form here", source_line(node))
        passes_on = need != ALL and node in self.analysis.computed
        per_token = passes_on and axes.is_per_token(node) and not self._sums_gradients(node)
        if not (per_token or (passes_on and (node in axes.shifts or node in axes.windows))):
            need = ALL
        elif per_token or not (node in axes.windows or packet(node) in JOINS):  # those leave each row right or zero
            self._mark_inexact(node)
        for source in node.all_input_nodes:
            if not self._is_activation(source):
                self._read(node, source, ALL)
            elif per_token:
                layout = carry(axes.links[node][source].to_operand, axes.tokens[node])
                lines_up = layout and axes.tokens[source] == Tokens(axes.tokens[node].space, layout)
                self._read(node, source, need if lines_up else ALL, tolerant=True)
            else:
                rows = Reader(node, source, self.analysis, self.inputs).rows_read(need) if is_tensor(source) else ALL
                self._read(node, source, rows)
        return None

    def _sums_gradients(self, node: fx.Node) -> bool:
        """Over rows that, were it inexact, could hold NaN."""
        learned = self.analysis.learned.intersection(node.all_input_nodes)
        return any(is_tensor(source) and not self._is_activation(source) for source in learned)

    def _is_linear_layer(self, node: fx.Node) -> bool:
        weights = [source for source in node.all_input_nodes if source not in self.analysis.data and is_tensor(source)]
        return packet(node) in rules.MATRIX_PRODUCTS and any(len(shape(weight)) == 2 for weight in weights)

    def _only_serves_a_convolution(self, node: fx.Node, need: Need) -> bool:
        """Cheap work on a convolution's neighbour rows stays padded, or they would join every layer's row set."""
        neighbours = any(all(isinstance(atom, Shifted) and atom.taps > 1 for atom in term) for term in need.terms)
        cheap = packet(node) not in rules.MATRIX_PRODUCTS and is_tensor(node) and node.target is not operator.getitem
        return neighbours and cheap and node not in self._read_by_packed and node not in self.analysis.learned

    def _can_pack(self, node: fx.Node) -> bool:
        """Ids and masks are gathered, not computed packed."""
        if node not in self._axes.operand_layouts:
            return False
        if node.target is operator.getitem:
            return self._can_pack(operand(node))
        return node in self.analysis.computed or tensor_of(node).is_floating_point()

    def _visit_scan(self, scan: Scan) -> None:
        """It runs from each row's first token that counts to its last needed one, holes and all, so it is exact."""
        need, keeps_state = self.of[scan.output], scan.final_state and self.of[scan.final_state] != NONE
        if need == NONE and not keeps_state:
            return
        if need in (ALL, NONE) or not self._zeros.lines_up(scan) or not self._axes.fits(scan):
            self.of.update(dict.fromkeys((scan.node, scan.output), ALL))
            return self._read_whole(scan.node)
        tokens, counts = self._axes.tokens[scan.output], self._zeros.nonzero_rows(scan.feeds_state)
        if scan.is_convolution:
            taps = int(value(operand(scan.node, 1)).shape[1])
            counts &= self.inputs.moved(need, tokens.space, tokens.space, Shift(1 - taps, taps=taps))
        first = need | counts | self._zeros.resumed_rows(scan)
        span = Need.of(Between(self.inputs.index(tokens.space), first, ALL if keeps_state else need))
        self.packed.add(scan.output)
        self._spans[scan.output] = span
        for source in scan.node.all_input_nodes:
            self._read_packed(scan.node, source, tokens if source in scan.operands else None, span)

    def _visit_pairs(self, node: fx.Node) -> None:
        """A step towards a bias or a softmax. It runs padded, and each side narrows the operands that keep it."""
        links = self._axes.links.get(node, {}) if is_tensor(node) else {}
        for source in node.all_input_nodes:
            for sides in self._pairs[node]:
                carried = [(t.space, source in links and carry(links[source].to_operand, t), need) for t, need in sides]
                kept = tuple((Tokens(space, at), need) for space, at, need in carried if at and space.spans(at))
                self._read_pairs(node, source, kept)
        self.of[node] = ALL

    def _sides(self, attention: Attention, node: fx.Node, need: Need) -> Sides:
        """`node` is [B, H, Q, K] or [B * H, Q, K], and may broadcast."""
        (queries, keys), sizes = self._axes.attention_spaces(attention), shape(node)
        row = None if queries.rows == 1 else Place(0, shape(attention.query)[1] if len(sizes) == 3 else 1)
        visible = self.inputs.visible_keys(self.analysis.masks[attention.node], keys)
        sides: list[tuple[Space, int, Need]] = [(queries, QUERY, need), (keys, KEY, visible)]
        return tuple(
            (Tokens(space, Layout(row, Place(axis - 4 + len(sizes)))), rows)
            for space, axis, rows in sides
            if sizes[axis - 4] == space.columns != 1 and (row is None or sizes[0] != 1)
        )

    def _visit_weights(self, attention: Attention, softmax: fx.Node, need: Need) -> bool:
        """Weights or their log-sum-exp, when read elsewhere too, are computed padded from the rows that they need."""
        if attention.sinks or self._attention_problem(attention):  # if it stays padded, it reads all the scores
            return False
        sides = self._sides(attention, operand(softmax), need)
        finite_scores = self.analysis.computed.isdisjoint(self.analysis.masks[attention.node].biases)
        if not (finite_scores and sides and sides[0][0] == self._axes.tokens[softmax]):
            return False
        self.answered[attention.node] |= need
        self._mark_inexact(softmax)
        self._read_pairs(softmax, operand(softmax), sides)
        return True

    def _visit_attention(self, attention: Attention, need: Need) -> None:
        node, problem = attention.node, self._attention_problem(attention)
        if problem or (need == ALL and not self._only_keys_are_ragged(attention)):
            if problem and not problem.reason.quiet and need != ALL:
                self.refused[node] = problem
            return self._read_whole(node)
        self.packed.add(node)
        self.answered[node] |= need
        mask, (query_space, key_space) = self.analysis.masks[node], self._axes.attention_spaces(attention)
        queries, keys = (Tokens(space, space.layout(0, 2)) for space in (query_space, key_space))
        self._read_packed(node, attention.query, queries, need)
        for source in (attention.key, attention.value):
            self._read_packed(node, source, keys, self.inputs.visible_keys(mask, key_space))
        for bias in mask.biases:
            self._read_pairs(node, bias, self._sides(attention, bias, need))
        if attention.sinks:
            self._read(node, attention.sinks, ALL)
        return None

    def _only_keys_are_ragged(self, attention: Attention) -> bool:
        """Cross-attention or pooling over padded keys, whose projections can then pack, or a decode step."""
        queries, keys = self._axes.attention_spaces(attention)
        ragged = self.inputs.visible_keys(self.analysis.masks[attention.node], keys) != ALL
        packs = attention.key in self.analysis.computed and self._can_pack(attention.key)
        return ragged and queries is not keys and (packs or (queries.columns == 1 and not self.analysis.learned))

    def _attention_problem(self, attention: Attention) -> Remark | None:
        if attention.problem:
            return attention.problem
        where, (queries, keys) = source_line(attention.node), self._axes.attention_spaces(attention)
        visible = self.inputs.visible_keys(self.analysis.masks[attention.node], keys)
        if visible == ALL and (queries is keys or self.inputs.real_rows(queries) == ALL):
            return Remark(Reason.NO_PADDING_MASK, "no mask hides a key of this attention", where)
        if queries.columns == 1 and not self._only_keys_are_ragged(attention):
            return Remark(Reason.ONE_COLUMN, "there is one query in a row", where)
        if attention.node not in self._axes.attention_fits:
            return Remark(Reason.UNSUPPORTED_ATTENTION, "its head sizes vary with the batch's", where)
        return None

    def why_padded(self, node: fx.Node) -> Remark:
        if node in self.analysis.attentions and (problem := self._attention_problem(self.analysis.attentions[node])):
            return problem
        reader = self._blamed.get(node, node)
        if reader.op == "output" or reader.target is aten.copy_.default:
            return Remark(Reason.ALL_ROWS_NEEDED, "every row of an output is needed", source_line(node))
        return Remark(Reason.ALL_ROWS_NEEDED, f"{packet(reader)} reads every row, padding too", source_line(reader))
