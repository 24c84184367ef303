"""Builds the packed graph's nodes, and those that move a value between padded form and a row set."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten, expression, size_hint
from ragged_compile.ops import layout as layout_ops
from ragged_compile.ops import unpack
from ragged_compile.ops.layout import Layout, Place
from ragged_compile.ops.row_expressions import ALL, Need
from ragged_compile.ops.select import Selection, Selector
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.mixer import Mixer, PlanSpec
from ragged_compile.passes.graph.nodes import provenance, shape, value
from ragged_compile.passes.pack.row_sets import RowSets
from ragged_compile.passes.pack.shapes import Form, static_spec
from ragged_compile.program import Spec


class MixerInfo(NamedTuple):
    """`meta["run"]` of a mixer's ragged op."""

    layer: str  # the name of the mixer's output, in the padded graph
    row_set: int
    plan: str  # also `meta["plan"]` of the nodes that hold it
    is_capturable: bool


class PackedBuilder:
    def __init__(self, row_sets: RowSets, kernel: str) -> None:
        self.kernel = kernel
        self.row_sets, self._hint = row_sets, row_sets.needs.analysis.axes.hint
        source = row_sets.needs.analysis.module.graph
        self.graph = fx.Graph()
        self.origin = source.output_node()  # the node whose source line new nodes get
        self.padded: dict[fx.Node, fx.Node] = {}
        self.packed: dict[tuple[fx.Node, Tokens], fx.Node] = {}
        self.gathered: list[tuple[fx.Node, Tokens]] = []  # what enters each row set, as nodes of the new graph
        self.last_limited: fx.Node | None = None  # The last attention whose scores might outweigh its mask.
        self._made: dict[Any, fx.Node] = {}
        self._symbols: dict[Any, fx.Node] = {}
        for node in source.find_nodes(op="placeholder"):
            self.copy(node)
            if isinstance(value(node), torch.SymInt):
                self._symbols.setdefault(expression(value(node)), self.padded[node])
        self.selection = self.call(Selector.select)  # its arguments are known last

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(op, args, kwargs)
        node.meta.update(provenance(self.origin))
        return node

    def once(self, op: Any, *args: Any) -> fx.Node:
        """A node that all layers share."""
        if (op, args) not in self._made:
            self._made[op, args] = self.graph.call_function(op, args)
            self._made[op, args].meta["stack_trace"] = self.origin.meta.get("stack_trace")
        return self._made[op, args]

    def items(self, node: fx.Node, count: int) -> list[fx.Node]:
        return [self.once(operator.getitem, node, at) for at in range(count)]

    def ask(self, method: Any, space: Space, *needs: Need) -> fx.Node:
        return self.once(method, self.selection, self.row_sets.index(space), *map(self.row_sets.kept, needs))

    def in_piece(self, space: Space, spec: Spec | None, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.call(op, *args, **kwargs)
        node.meta.update(row_set=self.row_sets.index(space), tiny=self.row_sets.is_tiny(space), spec=spec)
        return node

    def size(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._made:
            self._made[size] = _compat.build_expression(size, self._symbols, self.graph)
        return self._made[size]

    def copy(self, node: fx.Node) -> None:
        copy = self.padded[node] = self.graph.node_copy(node, self.padded.__getitem__)
        copy.meta.update(origin=node, spec=static_spec(node), has_rule=rules.rule_of(node) is not None)

    def form(self, node: fx.Node, tokens: Tokens, sizes: tuple[Any, ...] | None = None) -> Form:
        space, hint = tokens.space, self._hint
        layout = Layout(*(place and Place(place.dim, hint(place.inner)) for place in tokens.layout))
        return Form.of(
            node, [hint(size) for size in sizes or shape(node)], layout, hint(space.sequences), hint(space.columns)
        )

    def places(self, layout: Layout) -> layout_ops.Places:
        return tuple(place and (place.dim, self.size(place.inner)) for place in layout)

    def move_axis(self, node: fx.Node, space: Space, rank: int, source: int, target: int) -> fx.Node:
        order = [axis for axis in range(rank) if axis != source]
        order.insert(target, source)
        return node if source == target else self.in_piece(space, None, aten.permute.default, node, order)

    def from_rows(self, rows: fx.Node, space: Space, form: Form) -> fx.Node:
        """[T, *features] in the form that the node's ops expect."""
        rows.meta["spec"] = form.gathered
        moved = self.move_axis(rows, space, len(form.gathered.shape), 0, form.position)
        return self.in_piece(space, form.packed, aten.reshape.default, moved, form.packed.view_sizes)

    def to_rows(self, node: fx.Node, tokens: Tokens) -> fx.Node:
        form = self.form(node, tokens)
        sizes = list(form.gathered.shape[1:])
        sizes.insert(form.position, -1)
        rows = self.in_piece(tokens.space, None, aten.reshape.default, self.on(node, tokens), sizes)
        return self.move_axis(rows, tokens.space, len(sizes), form.position, 0)

    def gather(self, padded: fx.Node, tokens: Tokens, form: Form, *right: Need) -> fx.Node:
        """Given the rows that are `right`, the row set's others get a copy of one of them."""
        self.gathered.append((padded, tokens))
        index = self.ask(Selection.rows_within if right else Selection.rows, tokens.space, *right)
        rows = self.call(layout_ops.pack, padded, index, self.places(tokens.layout))
        return self.from_rows(rows, tokens.space, form)

    def on(self, node: fx.Node, tokens: Tokens) -> fx.Node:
        """The node's value on that row set."""
        if (node, tokens) not in self.packed:
            form, wide = self.form(node, tokens), self.row_sets.wide.get(tokens.space)
            if wide and node in self.row_sets.needs.packed and (node, Tokens(wide, tokens.layout)) in self.packed:
                index = self.once(Selection.narrowing, self.selection, *map(self.row_sets.index, (wide, tokens.space)))
                rows = self.call(aten.index_select.default, self.to_rows(node, Tokens(wide, tokens.layout)), 0, index)
                self.packed[node, tokens] = self.from_rows(rows, tokens.space, form)
            else:
                self.packed[node, tokens] = self.gather(
                    self.padded[node], tokens, form, *self._right_rows(node, tokens)
                )
        return self.packed[node, tokens]

    def _right_rows(self, node: fx.Node, tokens: Tokens) -> list[Need]:
        """An unneeded row may be zero. A norm of that has no finite derivative, and NaN would reach the weights."""
        needs, space = self.row_sets.needs, self.row_sets.wide.get(tokens.space, tokens.space)
        is_partial = needs.of[node] not in (ALL, self.row_sets.members[tokens.space])
        return (
            [needs.of[node]]
            if needs.analysis.learned and is_partial and needs.axes.tokens.get(node) == (space, tokens.layout)
            else []
        )

    def clear(self, node: fx.Node, need: Need) -> None:
        space, layout = self.row_sets.tokens(node)
        dropped = self.ask(Selection.dropped, space, need)
        self.padded[node] = self.call(layout_ops.clear_rows, self.padded[node], dropped, self.places(layout))

    def unpack(self, node: fx.Node, need: Need) -> tuple[fx.Node, Sequence[Any]]:
        """Returns what `rejoin` takes."""
        tokens, tensor = self.row_sets.tokens(node), value(node)
        whole_set = need == self.row_sets.members[tokens.space]
        unneeded = None if whole_set else self.ask(Selection.unneeded, tokens.space, need)
        order = list(range(tensor.ndim))
        if not node.meta.get("contiguous_output"):
            order.sort(key=lambda dim: -size_hint(tensor.stride(dim)))
        sizes, rows = [self.size(size) for size in shape(node)], self.to_rows(node, tokens)
        where = self.ask(Selection.rows, tokens.space), unneeded, self.places(tokens.layout), sizes, order
        self.padded[node] = self.call(unpack.unpack, rows, *where)
        return rows, where

    def rejoin(self, node: fx.Node, rows: fx.Node, where: Sequence[Any]) -> None:
        tokens, rejoined = self.row_sets.tokens(node), self.call(unpack.rejoin, rows, self.padded[node], *where)
        self.packed[node, tokens] = self.from_rows(rejoined, tokens.space, self.form(node, tokens))

    # For mixers

    def tokens_first(self, node: fx.Node, space: Space, dim: int) -> fx.Node:
        """The node's packed value [1, ..., T, ...], with T in axis `dim`, as [T, ...]."""
        if (node, space) not in self._made:
            rows = self.in_piece(space, None, aten.select.int, self.on(node, Tokens(space, space.layout(0, dim))), 0, 0)
            self._made[node, space] = self.move_axis(rows, space, len(shape(node)) - 1, dim - 1, 0)
        return self._made[node, space]

    def as_output(self, rows: fx.Node, mixer: Mixer) -> fx.Node:
        """The reverse, for the result of a mixer's ragged op."""
        tokens, dim = self.row_sets.tokens(mixer.output), mixer.ports()[0].dim
        spec = self.form(mixer.output, tokens).packed
        rows.meta["spec"] = Spec((1, *spec.shape[1:dim], *spec.shape[dim + 1 :]), 0, spec.dtype, spec.device)
        moved = self.move_axis(rows, tokens.space, len(spec.shape) - 1, 0, dim - 1)
        return self.in_piece(tokens.space, spec, aten.unsqueeze.default, moved, 0)

    def mark_run(
        self, run: fx.Node, mixer: Mixer, plan: PlanSpec, planned: Sequence[fx.Node], is_capturable: bool
    ) -> None:
        """Makes the ragged op a step of its own. It `is_capturable` if it can read its plan from a `StaticPlan`."""
        name = f"plan_{list(self.row_sets.plans).index(plan)}"
        for node in planned:
            node.meta["plan"] = name
        row_set = self.row_sets.index(self.row_sets.tokens(mixer.output).space)
        run.meta["run"] = MixerInfo(mixer.output.name, row_set, name, is_capturable)
