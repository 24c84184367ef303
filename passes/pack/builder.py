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
    """What `meta["run"]` of a mixer's ragged op holds."""

    layer: str  # This is the name of the mixer's output in the padded graph.
    row_set: int
    plan: str  # This is the plan's name. The nodes that hold the plan have it as `meta["plan"]`.
    is_capturable: bool


class PackedBuilder:
    """Builds the packed graph.

    `padded` and `packed` map each node of the original graph to its forms in the new one. A node may have both, and may
    be packed on several row sets.
    """

    def __init__(self, row_sets: RowSets, kernel: str) -> None:
        self.kernel = kernel
        self.row_sets, self._hint = row_sets, row_sets.needs.analysis.axes.hint
        source = row_sets.needs.analysis.module.graph
        self.graph = fx.Graph()
        self.origin = source.output_node()  # New nodes get this node's source line.
        self.padded: dict[fx.Node, fx.Node] = {}
        self.packed: dict[tuple[fx.Node, Tokens], fx.Node] = {}
        self.gathered: list[tuple[fx.Node, Tokens]] = []  # These nodes of the new graph enter a row set.
        self.last_limited: fx.Node | None = None  # This is the last attention whose scores might outweigh its mask.
        self._made: dict[Any, fx.Node] = {}
        self._symbols: dict[Any, fx.Node] = {}
        for node in source.find_nodes(op="placeholder"):
            self.copy(node)
            if isinstance(value(node), torch.SymInt):
                self._symbols.setdefault(expression(value(node)), self.padded[node])
        self.selection = self.call(Selector.select)  # This node is replaced once select's arguments are known.

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(op, args, kwargs)
        node.meta.update(provenance(self.origin))
        return node

    def once(self, op: Any, *args: Any) -> fx.Node:
        """Adds a call, or returns the same call made earlier, so that all layers share one node."""
        if (op, args) not in self._made:
            self._made[op, args] = self.graph.call_function(op, args)
            self._made[op, args].meta["stack_trace"] = self.origin.meta.get("stack_trace")
        return self._made[op, args]

    def items(self, node: fx.Node, count: int) -> list[fx.Node]:
        """Returns a node for each of the first `count` items of a tuple."""
        return [self.once(operator.getitem, node, at) for at in range(count)]

    def ask(self, method: Any, space: Space, *needs: Need) -> fx.Node:
        """Adds a shared call of a `Selection` method, which takes a row set and these needs."""
        return self.once(method, self.selection, self.row_sets.index(space), *map(self.row_sets.kept, needs))

    def in_piece(self, space: Space, spec: Spec | None, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call that runs on the packed rows of `space`, and so will be part of a piece."""
        node = self.call(op, *args, **kwargs)
        node.meta.update(row_set=self.row_sets.index(space), tiny=self.row_sets.is_tiny(space), spec=spec)
        return node

    def size(self, size: Any) -> Any:
        """Returns an int as it is, and a symbolic size as a node that computes it from the graph's integer inputs."""
        if isinstance(size, int):
            return size
        if size not in self._made:
            self._made[size] = _compat.build_expression(size, self._symbols, self.graph)
        return self._made[size]

    def copy(self, node: fx.Node) -> None:
        """Copies a node of the original graph, to run padded."""
        copy = self.padded[node] = self.graph.node_copy(node, self.padded.__getitem__)
        copy.meta.update(origin=node, spec=static_spec(node), has_rule=rules.rule_of(node) is not None)

    def form(self, node: fx.Node, tokens: Tokens, sizes: tuple[Any, ...] | None = None) -> Form:
        """Returns the shapes that the node takes when it is packed. `sizes`, if given, replaces its padded shape."""
        space, hint = tokens.space, self._hint
        layout = Layout(*(place and Place(place.dim, hint(place.inner)) for place in tokens.layout))
        padded = [hint(size) for size in sizes or shape(node)]
        return Form.of(node, padded, layout, hint(space.sequences), hint(space.columns))

    def places(self, layout: Layout) -> layout_ops.Places:
        """Returns the layout in the form that the pack and unpack ops take."""
        return tuple(place and (place.dim, self.size(place.inner)) for place in layout)

    def move_axis(self, node: fx.Node, space: Space, rank: int, source: int, target: int) -> fx.Node:
        order = [axis for axis in range(rank) if axis != source]
        order.insert(target, source)
        return node if source == target else self.in_piece(space, None, aten.permute.default, node, order)

    def from_rows(self, rows: fx.Node, space: Space, form: Form) -> fx.Node:
        """Reshapes [T, *features] into the packed shape that the node's ops expect."""
        rows.meta["spec"] = form.gathered
        moved = self.move_axis(rows, space, len(form.gathered.shape), 0, form.position)
        return self.in_piece(space, form.packed, aten.reshape.default, moved, form.packed.view_sizes)

    def to_rows(self, node: fx.Node, tokens: Tokens) -> fx.Node:
        """Returns the node's packed value as [T, *features]."""
        form = self.form(node, tokens)
        sizes = list(form.gathered.shape[1:])
        sizes.insert(form.position, -1)
        rows = self.in_piece(tokens.space, None, aten.reshape.default, self.on(node, tokens), sizes)
        return self.move_axis(rows, tokens.space, len(sizes), form.position, 0)

    def gather(self, padded: fx.Node, tokens: Tokens, form: Form, *right: Need) -> fx.Node:
        """Packs a padded node of the new graph.

        If `right` names the rows in which it is right, the row set's other rows get a copy of one of those.
        """
        self.gathered.append((padded, tokens))
        index = self.ask(Selection.rows_within if right else Selection.rows, tokens.space, *right)
        rows = self.call(layout_ops.pack, padded, index, self.places(tokens.layout))
        return self.from_rows(rows, tokens.space, form)

    def on(self, node: fx.Node, tokens: Tokens) -> fx.Node:
        """Returns the node's value on that row set, and gathers it from the wide set or the padded form if need be."""
        if (node, tokens) not in self.packed:
            form, wide = self.form(node, tokens), self.row_sets.wide.get(tokens.space)
            if wide and node in self.row_sets.needs.packed and (node, Tokens(wide, tokens.layout)) in self.packed:
                index = self.once(Selection.narrowing, self.selection, *map(self.row_sets.index, (wide, tokens.space)))
                rows = self.call(aten.index_select.default, self.to_rows(node, Tokens(wide, tokens.layout)), 0, index)
                if not self.row_sets.specialises:  # A CUDA graph holds this gather, and takes the index as an input.
                    index.meta["spec"] = Spec((1,), 0, torch.long, wide.device)
                    rows.meta["narrows_to"] = self.row_sets.index(tokens.space)
                self.packed[node, tokens] = self.from_rows(rows, tokens.space, form)
            else:
                right = self._right_rows(node, tokens)
                self.packed[node, tokens] = self.gather(self.padded[node], tokens, form, *right)
        return self.packed[node, tokens]

    def _right_rows(self, node: fx.Node, tokens: Tokens) -> list[Need]:
        """Returns the node's need, in a list, if a graph with gradients must gather only those rows of it.

        An unneeded row may be zero. A norm of that has no finite derivative, and NaN would reach the weights.
        """
        needs, space = self.row_sets.needs, self.row_sets.wide.get(tokens.space, tokens.space)
        is_partial = needs.of[node] not in (ALL, self.row_sets.members[tokens.space])
        lines_up = needs.axes.tokens.get(node) == (space, tokens.layout)
        return [needs.of[node]] if needs.analysis.learned and is_partial and lines_up else []

    def clear(self, node: fx.Node, need: Need) -> None:
        """Zeroes the rows of the node's padded form that are outside `need`."""
        space, layout = self.row_sets.tokens(node)
        dropped = self.ask(Selection.dropped, space, need)
        self.padded[node] = self.call(layout_ops.clear_rows, self.padded[node], dropped, self.places(layout))

    def unpack(self, node: fx.Node, need: Need) -> tuple[fx.Node, Sequence[Any]]:
        """Gives a packed node a padded form, with the rows `need` and zeros elsewhere. Returns what `rejoin` takes."""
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
        """Routes the later layers' gradients through the node's padded form, as the caller may ask for that one's."""
        tokens, rejoined = self.row_sets.tokens(node), self.call(unpack.rejoin, rows, self.padded[node], *where)
        self.packed[node, tokens] = self.from_rows(rejoined, tokens.space, self.form(node, tokens))

    # For mixers

    def tokens_first(self, node: fx.Node, space: Space, dim: int) -> fx.Node:
        """Returns the node's packed value as [T, ...]. Its own shape is [1, ..., T, ...], with T in axis `dim`."""
        if (node, space) not in self._made:
            rows = self.in_piece(space, None, aten.select.int, self.on(node, Tokens(space, space.layout(0, dim))), 0, 0)
            self._made[node, space] = self.move_axis(rows, space, len(shape(node)) - 1, dim - 1, 0)
        return self._made[node, space]

    def as_output(self, rows: fx.Node, mixer: Mixer) -> fx.Node:
        """Turns the [T, ...] result of a mixer's ragged op into the packed shape of its output."""
        tokens, dim = self.row_sets.tokens(mixer.output), mixer.ports()[0].dim
        spec = self.form(mixer.output, tokens).packed
        rows.meta["spec"] = Spec((1, *spec.shape[1:dim], *spec.shape[dim + 1 :]), 0, spec.dtype, spec.device)
        moved = self.move_axis(rows, tokens.space, len(spec.shape) - 1, 0, dim - 1)
        return self.in_piece(tokens.space, spec, aten.unsqueeze.default, moved, 0)

    def mark_run(
        self, run: fx.Node, mixer: Mixer, plan: PlanSpec, planned: Sequence[fx.Node], is_capturable: bool
    ) -> None:
        """Makes the ragged op a step of its own. `planned` are the nodes that hold its plan.

        A CUDA graph can capture the op only if it can read its plan from a `StaticPlan`, which `is_capturable` says.
        """
        name = f"plan_{list(self.row_sets.plans).index(plan)}"
        for node in planned:
            node.meta["plan"] = name
        row_set = self.row_sets.index(self.row_sets.tokens(mixer.output).space)
        run.meta["run"] = MixerInfo(mixer.output.name, row_set, name, is_capturable)
