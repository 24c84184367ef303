"""Moves the nodes with a partial need onto packed rows.

    y = sdpa(linear(x), ..., mask)                    selection = select(keep); rows = selection.rows(0)
                                          ->          plan = ragged.plan(...); x' = pack(x, rows)
                                                      y = unpack(ragged.run(linear(x'), ..., plan), rows)

A packed [B, S, ...] is [1, T, ...], so only size arguments change, and they write T as -1. Side inputs, such as a table
of positions, are gathered from the model's own values.
"""

import dataclasses
import functools
from typing import Any

import sympy
import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten, expression, is_contiguous
from ragged_compile.ops import late_gradients
from ragged_compile.ops.layout import Layout
from ragged_compile.ops.relative_positions import multiply_rows
from ragged_compile.ops.row_expressions import NONE, Ref
from ragged_compile.ops.select import Selection
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.nodes import (
    ancestors,
    has_effects,
    is_foreign,
    is_tensor,
    packet,
    remove_dead_nodes,
    replace,
    shape,
    value,
)
from ragged_compile.passes.pack.boundary import boundary_of, first_positions
from ragged_compile.passes.pack.builder import PackedBuilder
from ragged_compile.passes.pack.convolutions import packed_convolution
from ragged_compile.passes.pack.row_sets import RowSets
from ragged_compile.passes.rules import Op, is_a
from ragged_compile.program import Spec


class _Packer:
    """Writes the packed graph, by visiting each node of the original one in order."""

    def __init__(self, row_sets: RowSets, kernel: str) -> None:
        self.row_sets, self.needs = row_sets, row_sets.needs
        self.analysis, self.new = row_sets.needs.analysis, PackedBuilder(row_sets, kernel)
        self._made: dict[Any, fx.Node] = {}
        graph = self.analysis.module.graph
        self._returned = first_positions(graph)
        # A *late* gradient is one for a row that an output lacks. It may reach these nodes, which are numbered as
        # `late_gradients.guard` takes them.
        self._sources = {node: ~at for node, at in self._returned.items() if node not in self.analysis.aliases.views}
        self._sources |= {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}

    def build(self) -> fx.GraphModule:
        needs, new = self.needs, self.new
        for node in self.analysis.module.graph.nodes:
            new.origin, mixer = node, self.analysis.mixers.get(node)
            if node.op == "output":
                new.graph.output(fx.map_arg(node.args[0], self._output))
            elif mixer and mixer.output in needs.packed:
                if node is mixer.node:
                    self._keep(mixer.output, mixer.emit(new, mixer.plan(self.row_sets)))
            elif node in needs.convolved:
                self._keep(node, packed_convolution(node, new))
            elif node in needs.by_rows:
                places = new.ask(Selection.places_in, self.analysis.axes.tokens[node].space, needs.of[node])
                new.padded[node] = new.call(multiply_rows, *fx.map_arg(node.args, new.padded.__getitem__), places)
                new.padded[node].meta["origin"] = node
                self._hand_out(node)
            elif node in needs.packed:
                self._keep(node, self._per_token(node))
            elif node not in new.padded and self._must_run(node):
                new.copy(node)
                if node in needs.cleared:
                    new.clear(node, needs.of[node])
                self._hand_out(node)
        if new.last_limited:
            # The check comes before the writes to the arguments, which a padded run would repeat if it failed.
            check = fx.node.has_side_effect(Selection.require_small_scores)
            with new.graph.inserting_after(new.last_limited):
                new.graph.call_function(check, (new.selection, new.last_limited))
        self._select()
        remove_dead_nodes(new.graph)
        return _compat.LazyGraphModule(self.analysis.module, new.graph)

    def _must_run(self, node: fx.Node) -> bool:
        return self.needs.of[node] != NONE or node in self.needs.inputs.pinned or has_effects(node)

    def _keep(self, node: fx.Node, result: fx.Node) -> None:
        """Records `result` as the node's packed form, and unpacks it if something reads it padded."""
        self.new.packed[node, self.row_sets.tokens(node)] = result
        result.meta.setdefault("origin", node)
        if self.needs.unpacked[node] != NONE:
            rows, where = self.new.unpack(node, self.needs.unpacked[node])
            self._hand_out(node)
            if node in self._returned and is_tensor(node) and node in self.analysis.learned:
                self.new.rejoin(node, rows, where)

    def _hand_out(self, node: fx.Node) -> None:
        """Catches any gradient for the rows that an output lacks.

        Later nodes read the guard's result, just as the caller will.
        """
        new, analysis = self.new, self.analysis
        may_get_gradient = node in self._sources and node in analysis.learned
        if not may_get_gradient or (missing := self.needs.missing_from(node)) == NONE:
            return
        space, layout = analysis.axes.tokens[node]
        before = ancestors(node.all_input_nodes) & analysis.learned
        is_sharded = bool(analysis.module.meta["eager_calls"])
        sources = [x for x in self._sources if x in before and x in new.padded and not is_sharded]
        new.padded[node] = new.call(
            late_gradients.guard,
            self._output(node),
            new.ask(Selection.marked, space, missing),
            new.places(layout),
            new.once(Selection.padded_backward, new.selection),
            self._returned[node],
            [self._sources[x] for x in sources],
            *(new.padded[x] for x in sources),
        )

    def _output(self, node: fx.Node) -> fx.Node:
        """Returns the node's padded form, made contiguous if the model's own output was."""
        new, result = self.new, self.new.padded[node]
        promised = is_tensor(node) and node.meta.get("contiguous_output") and node not in self.needs.packed
        return new.once(aten.contiguous.default, result) if promised and result.op != "placeholder" else result

    # What `select` reads

    def _select(self) -> None:
        """Adds the real call of `select`, and moves it to the front, after only its own inputs."""
        new, inputs = self.new, self.needs.inputs
        shared = {
            space: [(node, inputs.by_ref(layout)) for node, layout in self._prefix_inputs(space)]
            for space in self.analysis.axes.spaces
        }
        selector = self.row_sets.selector(boundary_of(self.row_sets))
        with new.graph.inserting_before(new.graph.output_node()):
            values = [new.padded.get(item) or new.size(item) for item in inputs.values]
        spaces = list(selector.spaces)
        for index, found in enumerate(shared.values()):
            named = tuple((Ref(len(values) + at), layout) for at, (_, layout) in enumerate(found))
            spaces[index] = dataclasses.replace(spaces[index], inputs=named)
            values += [node for node, _ in found]
        selector = dataclasses.replace(selector, spaces=tuple(spaces))
        with new.graph.inserting_before(new.selection):
            select = new.graph.call_function(selector.select, tuple(values))
        select.meta["selector"] = selector
        replace(new.selection, select)
        for node in sorted(ancestors(select.all_input_nodes)):
            if node.op != "placeholder":
                select.prepend(node)

    def _prefix_inputs(self, space: Space) -> list[tuple[fx.Node, Layout]]:
        """Returns the values that `select` compares to find sequences with equal prefixes, or none if it can't.

        They are all that enters the space. Equal prefixes of them must give equal tokens, and they must be known before
        `select` runs.
        """
        found = [(node, tokens.layout) for node, tokens in self.new.gathered if tokens.space is space]
        known_early = self.new.selection not in ancestors(node for node, _ in found)
        is_sharded = bool(self.analysis.module.meta["eager_calls"])  # In a sharded graph, nothing may run twice.
        return found if known_early and not is_sharded and self.row_sets.may_share_prefixes(space) else []

    # Per-token nodes

    def _operand(self, node: fx.Node, source: fx.Node) -> Any:
        """Returns `source` in the form that the packed `node` takes it."""
        tokens, new = self.row_sets.tokens(node), self.new
        layout = self.analysis.axes.operand_layouts[node].get(source)
        if layout is None:
            return self._scalar(node, source)
        if layout.column:
            rows = new.on(source, Tokens(tokens.space, layout))
            relies_on_layout = is_foreign(node) and is_tensor(source) and is_contiguous(value(source))
            return new.in_piece(tokens.space, None, aten.contiguous.default, rows) if relies_on_layout else rows
        if layout.sequence:
            return self._per_sequence(node, source, tokens)
        if value(source).device == tokens.space.device:
            return new.padded[source]
        moved = new.once(aten.to.device, new.padded[source], tokens.space.device, value(source).dtype)
        moved.meta["spec"] = Spec(shape(source), None, value(source).dtype, tokens.space.device)
        return moved

    def _per_sequence(self, node: fx.Node, source: fx.Node, tokens: Tokens) -> fx.Node:
        """Repeats a value for each sequence, such as a conditioning vector, for each of that sequence's tokens."""
        assert tokens.layout.column
        sizes, new = [1] * (len(shape(node)) - len(shape(source))) + list(shape(source)), self.new
        sizes[tokens.layout.column.dim] = shape(node)[tokens.layout.column.dim]
        key = source, tokens, tuple(sizes)
        if key not in self._made:
            expanded = new.call(aten.expand.default, new.padded[source], [new.size(size) for size in sizes])
            self._made[key] = new.gather(expanded, tokens, new.form(source, tokens, tuple(sizes)))
        return self._made[key]

    def _scalar(self, node: fx.Node, scalar: fx.Node) -> Any:
        """Returns a constant scalar as it is, and one that varies, such as 1 / sqrt(S), as a tensor.

        A captured CUDA graph would freeze a plain number.
        """
        number = expression(value(scalar))
        if not isinstance(number, sympy.Basic):
            return number
        dtype, device = torch.promote_types(value(node).dtype, torch.float32), value(node).device
        tensor = self.new.call(aten.full.default, [], self.new.padded[scalar], dtype=dtype, device=device)
        tensor.meta["spec"] = Spec((), None, dtype, device)
        return tensor

    def _per_token(self, node: fx.Node) -> fx.Node:
        tokens, new = self.row_sets.tokens(node), self.new
        spec = new.form(node, tokens).packed
        if rules.rule_of(node) is rules.reshape or packet(node) is aten.expand:
            op = aten.expand.default if packet(node) is aten.expand else aten.reshape.default
            return new.in_piece(tokens.space, spec, op, self._operand(node, node.args[0]), spec.view_sizes)  # type: ignore[arg-type]
        args, kwargs = fx.map_arg((node.args, node.kwargs), functools.partial(self._operand, node))
        if is_a(node, Op.RELAYOUT):
            return args[0]  # type: ignore[return-value]
        if packet(node) is aten.view_as_complex:
            dense = new.in_piece(tokens.space, None, aten.clone.default, args[0], memory_format=torch.contiguous_format)
            args = (dense,)
        return new.in_piece(tokens.space, spec, node.target, *args, **kwargs)


def pack(row_sets: RowSets, kernel: str) -> fx.GraphModule:
    """Returns a new graph in which the nodes chosen for packing run on their row sets."""
    return _Packer(row_sets, kernel).build()
