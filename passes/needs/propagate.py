"""Finds the rows of each value that something reads, backwards from the outputs. This makes packing sound.

    out = linear(attention(q, k, v))[:, 0]   =>   q: column 0;  k, v: the keys that the mask shows

A per-token op passes its need on, and any other op needs all rows unless `partial_reads` or `shifts` know better.
A node with a partial need is packed if it can be. If not, it is *inexact*: it runs padded, and is right only
in the rows needed. Either way, a padded reader finds zeros in the rows that it doesn't need.
"""

import collections
import functools
import operator

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.ops.layout import Layout
from ragged_compile.ops.relative_positions import skew
from ragged_compile.ops.row_expressions import ALL, NONE, Need, Shifted
from ragged_compile.passes.axes.routes import Route
from ragged_compile.passes.axes.track import Space, Tokens, carry
from ragged_compile.passes.graph.mixer import Mixer, PairRead, Sides
from ragged_compile.passes.graph.nodes import (
    arguments,
    has_effects,
    is_foreign,
    is_tensor,
    operand,
    packet,
    shape,
    source_line,
    tensor_of,
)
from ragged_compile.passes.lower.mutation import whole_of
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.known_zeros import Zeros
from ragged_compile.passes.needs.outputs import HandedOut, Policy
from ragged_compile.passes.needs.partial_reads import Reader
from ragged_compile.passes.needs.row_expressions import SelectInputs
from ragged_compile.passes.needs.singularities import may_be_singular
from ragged_compile.passes.rules import Op, is_a


class Needs:
    """The need of every node of a graph under one policy, and how each node will run as a result.

    The constructor does the whole pass. It visits each node after all its readers, so the node's need is complete.
    """

    def __init__(
        self, analysis: Analysis, inputs: SelectInputs, policy: Policy, labelled: dict[Space, Need],
        ends_in_padding: bool = False,
    ) -> None:  # fmt: skip
        # Whether a packed mixer runs to each sequence's last column, for the sake of its final state.
        self.runs_to_the_end = False
        self.analysis, self.axes = analysis, analysis.axes
        self.inputs = inputs
        self.of: dict[fx.Node, Need] = collections.defaultdict(lambda: NONE)
        # This is the part of each need that comes from padded readers.
        self.unpacked: dict[fx.Node, Need] = collections.defaultdict(lambda: NONE)
        self.packed: set[fx.Node] = set()
        self.convolved: dict[fx.Node, Need] = {}  # It has the rows that each packed convolution reads.
        # These products are too wide to pack, but only their needed rows are computed.
        self.by_rows: set[fx.Node] = set()
        self.cleared: set[fx.Node] = set()  # These inexact nodes must have their other rows zeroed.
        # It has the queries of each mixer whose results something reads.
        self.answered: dict[Mixer, Need] = collections.defaultdict(lambda: NONE)
        self.refused: dict[fx.Node, Remark] = {}  # These stay padded, though only some of their rows are needed.
        self.zeros = Zeros(analysis, inputs, ends_in_padding)
        self.handed_out = HandedOut(self.zeros, policy, labelled)
        self._rows_run: dict[fx.Node, Need] = {}
        self._wants_zeros: set[fx.Node] = set()
        self._read_by_packed: set[fx.Node] = set()
        # These nodes are over (query, key) pairs, and are read only where the listed queries and keys cross.
        self._pairs: dict[fx.Node, list[Sides]] = collections.defaultdict(list)
        self._blamed: dict[fx.Node, fx.Node] = {}  # It has the reader that first needed all of each node's rows.
        problems = {mixer.output: mixer.problem for mixer in analysis.each_mixer}
        self.refused |= {node: problem for node, problem in problems.items() if problem and not problem.reason.quiet}
        self._intermediates = {node: mixer for mixer in analysis.each_mixer for node in mixer.intermediates}

        for node in reversed(analysis.module.graph.nodes):
            if node.op == "output":
                for result in node.all_input_nodes:
                    self._read(node, result, self.handed_out.add(result))
            elif node.target is aten.copy_.default:  # This is a write to an input, such as a cache.
                self.of[node] = ALL
                self._read(node, operand(node), ALL)
                new = operand(node, 1)
                self._read(node, new, self.handed_out.add(new, written=whole_of(operand(node))))
            elif node.meta.get("is_partial") and node not in self.inputs.pinned and node not in self._pairs:
                continue  # Its need is checked on each call, against the rows that the argument has.
            elif node in self.inputs.pinned or has_effects(node) or (node in self._pairs and self.of[node] != NONE):
                self.of[node] = ALL
                self._read_whole(node)
            elif node in self._pairs:
                self._visit_pairs(node)
            elif mixer := analysis.mixers.get(node):
                if node is mixer.node and any(self.of[result] != NONE for result in mixer.results):
                    self._visit_mixer(mixer)
            elif self.of[node] != NONE:
                self._visit(node, self.of[node])

    def _is_activation(self, node: fx.Node) -> bool:
        return node in self.axes.tokens and node in self.analysis.computed

    def _right_rows(self, node: fx.Node) -> Need:
        """Returns the rows in which the node's padded form is right.

        A join or a slice of tensors that are right in every row is right in every row too, whatever is needed.
        """
        if node in self.packed:
            return self.unpacked[node]
        only_moves = (node in self.axes.windows or is_a(node, Op.JOIN)) and node not in self.cleared
        sources = filter(is_tensor, node.all_input_nodes)
        is_whole = only_moves and all(not self.is_over_pairs(x) and self._right_rows(x) == ALL for x in sources)
        return ALL if is_whole else self.of[node]

    def missing_from(self, output: fx.Node) -> Need:
        """Returns the rows of an output that are left to be computed later. Those known to be zero aren't missing."""
        handed_out = self.handed_out
        if not handed_out.policy.is_partial or self.axes.is_step or handed_out.rows.get(output, ALL) == ALL:
            return NONE
        space = self.axes.tokens[output].space
        return self.inputs.outside(self._right_rows(output), space) & self.zeros.nonzero_rows(output)

    def rows_run(self, node: fx.Node) -> Need:
        """Returns the rows that a packed node computes. For a mixer, they may be more than are needed."""
        return self._rows_run.get(node) or self.of[node]

    def is_over_pairs(self, node: fx.Node) -> bool:
        """Returns whether only some (query, key) pairs of the node are right."""
        return node in self._pairs or node in self._intermediates

    # Recording what a node reads

    def _add(self, reader: fx.Node, source: fx.Node, need: Need) -> Need:
        """Adds to the need of `source`, and returns what it added. That is all rows if its tokens aren't tracked."""
        if source not in self.axes.tokens or not self.axes.tokens[source].space.is_followed:
            need = ALL
        self.of[source] |= need
        if need == ALL:
            inherits = self.of[reader] == ALL and (self.axes.is_per_token(reader) or reader in self.analysis.mixers)
            self._blamed.setdefault(source, self._blamed.get(reader, reader) if inherits else reader)
        return need

    def _read(self, reader: fx.Node, source: fx.Node, need: Need, tolerant: bool = False) -> None:
        """Records a read of `source` in padded form.

        A `tolerant` reader keeps rows apart, so it doesn't mind what the unneeded rows hold. Any other wants zeros.
        """
        if self._is_activation(source) and is_tensor(source):
            narrowed = need & self.zeros.nonzero_rows(source)
            tolerant, need = tolerant and narrowed == need, narrowed
        self.unpacked[source] |= self._add(reader, source, need)
        if not tolerant:
            self._wants_zeros.add(source)

    def _read_whole(self, node: fx.Node) -> None:
        for source in node.all_input_nodes:
            self._read(node, source, ALL)

    def _read_packed(self, reader: fx.Node, source: fx.Node, tokens: Tokens | None, need: Need) -> None:
        """Records a read by a packed node. A source that doesn't lie as `tokens` says is read padded and whole."""
        if tokens and self.axes.tokens.get(source) == tokens:
            self._add(reader, source, need)
            self._read_by_packed.add(source)
        else:
            self._read(reader, source, ALL)

    def _read_pairs(self, reader: fx.Node, source: fx.Node, sides: Sides) -> None:
        """Records a read at the crossings of some queries and keys. With one side left, it is a plain read of rows."""
        if source not in self.analysis.computed:  # It may be a mask, whose hidden keys are just what counts.
            self._read(reader, source, ALL)
        elif len(sides) == 2:
            self._pairs[source].append(sides)
        else:
            own = [need for tokens, need in sides if self.axes.tokens.get(source) == tokens]
            self._read(reader, source, own[0] if own else ALL)

    def _mark_inexact(self, node: fx.Node) -> None:
        if node in self._wants_zeros and node not in self.analysis.aliases.views:
            self.cleared.add(node)

    # Deciding how a node runs

    def _visit(self, node: fx.Node, need: Need) -> None:
        """Decides how a node that isn't a mixer runs, and passes its need on to its operands."""
        axes = self.axes
        mixer = self._intermediates.get(node)
        if need != ALL and mixer and self._visit_intermediate(mixer, node, need):
            return None
        if node in axes.routes and (routed := self._routed_rows(axes.routes[node])) != ALL:
            return self._visit_route(node, axes.routes[node], routed)
        if need != ALL and node in self.handed_out.writers:
            return self._visit_writer(node, need)
        if need != ALL and self.can_pack(node) and not self._only_serves_a_convolution(node, need):
            self.packed.add(node)
            space, layouts = axes.tokens[node].space, axes.operand_layouts[node]
            for source in node.all_input_nodes:
                self._read_packed(node, source, Tokens(space, layouts[source]) if source in layouts else None, need)
            return None
        is_convolved = node in axes.convolutions and node in self.analysis.computed
        if need != ALL and is_convolved and not self._adds_neighbours(node, need):
            return self._visit_convolution(node, need)
        if need != ALL and self._multiplies_by_a_table(node):
            self.by_rows.add(node)
            self._read(node, operand(node), need, tolerant=True)
            return self._read(node, operand(node, 1), ALL)
        if need != ALL and self._is_linear_layer(node):
            self.refused[node] = Remark(Reason.NO_RULE, f"{packet(node)} has no packed form here", source_line(node))
        passes_on = need != ALL and node in self.analysis.computed
        per_token = passes_on and axes.is_per_token(node)
        per_token = per_token and not (self._sums_gradients(node) or self._may_spoil_gradients(node))
        if not (per_token or (passes_on and (node in axes.shifts or node in axes.windows))):
            need = ALL
        # Slices and joins leave each row right or zero.
        elif per_token or not (node in axes.windows or is_a(node, Op.JOIN)):
            self._mark_inexact(node)
        for source in node.all_input_nodes:
            if not self._is_activation(source):
                self._read(node, source, ALL)
            elif per_token:
                layout = carry(axes.links[node][source].to_operand, axes.tokens[node])
                lines_up = layout and axes.tokens[source] == Tokens(axes.tokens[node].space, layout)
                checks_its_range = packet(node) is aten.binary_cross_entropy
                self._read(node, source, need if lines_up else ALL, tolerant=not checks_its_range)
            else:
                rows = Reader(node, source, self.analysis, self.inputs).rows_read(need) if is_tensor(source) else ALL
                self._read(node, source, rows)
        return None

    def _visit_convolution(self, node: fx.Node, need: Need) -> None:
        source = operand(node)
        rows = Reader(node, source, self.analysis, self.inputs).shifted(need) & self.zeros.rows_that_count(source)
        self.packed.add(node)
        self.convolved[node] = rows
        for each in node.all_input_nodes:
            self._read(node, each, rows if each is source and self._is_activation(source) else ALL, tolerant=True)

    def _routed_rows(self, route: Route) -> Need:
        """Returns the needed rows of an expert's result if its mask will be false in the others, and else all rows."""
        need, mask = self.of[route.sink], route.mask
        axis = next(reads[mask] for reads in route.reads.values() if mask in reads)
        is_cleared = self._is_activation(mask) and self.axes.is_per_token(mask) and mask not in self.inputs.pinned
        return need if need not in (ALL, NONE) and is_cleared and self._lies_like_sink(mask, axis, route) else ALL

    def _lies_like_sink(self, source: fx.Node, axis: int, route: Route) -> bool:
        """Returns whether `source` keeps its tokens in `axis` just as the route's result keeps them in axis 0."""
        space, layout = self.axes.tokens[route.sink]
        in_first_axis = all(place is None or place.dim == 0 for place in layout) and space.spans(layout)
        moved = Tokens(space, Layout(*(place and place._replace(dim=axis) for place in layout)))
        return in_first_axis and self.axes.tokens.get(source) == moved and shape(source)[axis] == shape(route.sink)[0]

    def _visit_route(self, node: fx.Node, route: Route, need: Need) -> None:
        if node is route.sink:
            self._mark_inexact(node)
        axes = route.reads[node]
        for source in node.all_input_nodes:
            has_tokens = source in axes and self._is_activation(source)
            lines_up = has_tokens and self._lies_like_sink(source, axes[source], route)
            self._read(node, source, need if lines_up else ALL)

    def _multiplies_by_a_table(self, node: fx.Node) -> bool:
        """Returns whether the node multiplies queries by relative positions: [B, H, S, D] @ [H, D, 2S - 1]."""
        if packet(node) is not aten.matmul or len(shape(node)) != 4 or not self._is_activation(node):
            return False
        (queries, table), space = arguments(node), self.axes.tokens[node].space
        is_shared = table not in self.analysis.computed and len(shape(table)) > 1 and shape(table)[:-3] in ((), (1,))
        lines_up = self.axes.tokens[node] == self.axes.tokens.get(queries) == Tokens(space, space.layout(0, 2))
        whole = shape(queries)[:3] == shape(node)[:3] and shape(node)[::2] == (space.sequences, space.columns)
        return is_shared and lines_up and whole and self._is_activation(queries)

    def _visit_writer(self, node: fx.Node, need: Need) -> None:
        """Leaves an op that writes to the pad rows padded, so that the rows which it writes cost no packed work."""
        reads = self.handed_out.writers[node]
        self._mark_inexact(node)
        for source in node.all_input_nodes:
            self._read(node, source, need & reads[source] if source in reads else ALL)

    def _sums_gradients(self, node: fx.Node) -> bool:
        """Returns whether the backward sums over this node's rows into a weight.

        If so, every row must be right, or a NaN in an unneeded row would reach that gradient.
        """
        learned = self.analysis.learned.intersection(node.all_input_nodes)
        return any(is_tensor(source) and not self._is_activation(source) for source in learned)

    def _is_linear_layer(self, node: fx.Node) -> bool:
        weights = [source for source in node.all_input_nodes if source not in self.analysis.data and is_tensor(source)]
        return is_a(node, Op.MATMUL) and any(len(shape(weight)) == 2 for weight in weights)

    def _adds_neighbours(self, node: fx.Node, need: Need) -> bool:
        """Returns whether packing the node would add a later convolution's neighbour rows to every layer's row set."""
        neighbours = any(all(isinstance(atom, Shifted) and atom.taps > 1 for atom in term) for term in need.terms)
        shared = (self.axes.tokens[node].space in self.axes.spaces_of(mixer) for mixer in self.axes.fitting)
        return neighbours and node not in self._read_by_packed and node not in self.analysis.learned and any(shared)

    def _only_serves_a_convolution(self, node: fx.Node, need: Need) -> bool:
        cheap = not is_a(node, Op.MATMUL) and is_tensor(node) and node.target is not operator.getitem
        return cheap and self._adds_neighbours(node, need)

    def can_pack(self, node: fx.Node) -> bool:
        """Returns whether the node can be computed on packed rows. Ids and masks are computed padded, and gathered."""
        if node not in self.axes.operand_layouts or node in self.analysis.aliases.views:
            return False
        if node.target is operator.getitem:
            return self.can_pack(operand(node))
        return node in self.analysis.computed or tensor_of(node).is_floating_point()

    def _visit_mixer(self, mixer: Mixer) -> None:
        need, refusal = self.of[mixer.output], mixer.refusal(self)
        packing = None if refusal else mixer.reads(need, self)
        if packing is None:
            if refusal and not refusal.reason.quiet and need != ALL:
                self.refused[mixer.output] = refusal
            if mixer.node is not mixer.output:
                self.of[mixer.node] = self.of[mixer.output] = ALL
            return self._read_whole(mixer.node)
        self.packed.add(mixer.output)
        self.answered[mixer] |= need
        self._rows_run[mixer.output] = packing.rows
        for read in packing.reads:
            if isinstance(read, PairRead):
                self._read_pairs(mixer.node, *read)
            else:
                self._read_packed(mixer.node, *read)

    def _visit_intermediate(self, mixer: Mixer, node: fx.Node, need: Need) -> bool:
        """Tries to compute a node such as attention's weights from only the rows that it needs.

        The node then runs padded, beside the packed mixer. Returns whether the mixer allows that.
        """
        if read := mixer.reads_for(node, need, self):
            self.answered[mixer] |= need
            self._mark_inexact(node)
            self._read_pairs(node, *read)
        return bool(read)

    def _may_spoil_gradients(self, node: fx.Node) -> bool:
        """Returns whether wrong values in unneeded rows could make a gradient NaN, as 0 / 0 in a cosine would.

        The backward multiplies those rows by zero and sums over them, and a NaN survives that.
        """
        return node in self.analysis.leads_to_gradients and may_be_singular(node, self.analysis.computed)

    def _visit_pairs(self, node: fx.Node) -> None:
        """Visits a step towards a bias or a softmax, which runs padded.

        The queries and the keys that are read of it each narrow the need of the operands that have that axis.
        """
        own = self.axes.tokens.get(node)
        if node.target is skew and own and operand(node) in self.axes.shifts.get(node, ()):
            rows = (dict(sides).get(own, ALL) for sides in self._pairs[node])
            return self._visit(node, self._add(node, node, functools.reduce(operator.or_, rows)))
        links = self.axes.links.get(node, {}) if is_tensor(node) and not self._may_spoil_gradients(node) else {}
        for source in node.all_input_nodes:
            for sides in self._pairs[node]:
                carried = [(t.space, source in links and carry(links[source].to_operand, t), need) for t, need in sides]
                kept = tuple((Tokens(space, at), need) for space, at, need in carried if at and space.spans(at))
                self._read_pairs(node, source, kept)
        self.of[node] = ALL

    def why_padded(self, node: fx.Node) -> Remark:
        """Returns a remark that gives the mixer's own refusal, or else names the reader that needs all of its rows."""
        if node in self.analysis.mixers and (refusal := self.analysis.mixers[node].refusal(self)):
            return refusal
        reader = self._blamed.get(node, node)
        if reader.target is aten.copy_.default:
            detail = "a tensor that is written in place gets every row, unless pad_rows='zero'"
            return Remark(Reason.ALL_ROWS_NEEDED, detail, source_line(reader) or source_line(node))
        if reader.op == "output" and (plain := [x for x in reader.all_input_nodes if x.meta.get("is_plain")]):
            detail = "a tensor that is stored, or given to untraced code, gets every row, unless pad_rows='zero'"
            return Remark(Reason.ALL_ROWS_NEEDED, detail, source_line(plain[-1]))
        if reader.op == "output":
            return Remark(Reason.ALL_ROWS_NEEDED, "every row of an output is needed", source_line(node))
        unless = ", unless ragged_compile.per_token declares each of its token arguments" * is_foreign(reader)
        detail = f"{packet(reader)} reads every row, padding too{unless}"
        return Remark(Reason.ALL_ROWS_NEEDED, detail, source_line(reader))
