"""Moves the nodes with a partial need onto packed rows.

    y = sdpa(linear(x), ..., mask)                    selection = select(keep); rows = selection.rows(0)
                                          ->          plan = ragged.plan(...); x' = pack(x, rows)
                                                      y = unpack(ragged.run(linear(x'), ..., plan), rows)

A packed [B, S, ...] is [1, T, ...], so only size arguments change, and they write T as -1. Side inputs are
gathered from the model's own values. Each space has one row set: the union of its nodes' needs.
"""

import dataclasses
import functools
import operator
from typing import Any

import sympy
import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten, expression, size_hint
from ragged_compile.ops import layout as layout_ops
from ragged_compile.ops import library
from ragged_compile.ops.layout import Layout, Place, factor_axes
from ragged_compile.ops.rowsets import NONE, Need
from ragged_compile.ops.select import Selection, Selector, SpaceSpec
from ragged_compile.ops.visibility import Comparison, MaskSpec
from ragged_compile.passes import rules
from ragged_compile.passes.attention import Attention
from ragged_compile.passes.axes import Space, Tokens
from ragged_compile.passes.masks import Mask
from ragged_compile.passes.needs import Needs
from ragged_compile.passes.nodes import (
    has_effects,
    is_tensor,
    packet,
    provenance,
    remove_dead_nodes,
    shape,
    source_line,
    tensor_of,
    value,
)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A tensor that a piece may take. Axis `token_dim`, if any, is its entry in `shape` times the token count."""

    shape: tuple[int, ...]
    token_dim: int | None
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...] | None = None  # None: made contiguous on entry

    def sizes(self, tokens: Any) -> list[Any]:
        return [size * tokens if dim == self.token_dim else size for dim, size in enumerate(self.shape)]

    @property
    def view_sizes(self) -> list[int]:
        return [-1 if dim == self.token_dim else size for dim, size in enumerate(self.shape)]


@dataclasses.dataclass(frozen=True)
class _Form:
    """One tensor as the gather makes it, [T, *features], and as its ops see it."""

    gathered: Spec
    position: int  # where T goes among the features
    packed: Spec


def _static_spec(node: fx.Node) -> Spec | None:
    if not is_tensor(node) or not all(isinstance(size, int) for size in shape(node)):
        return None
    tensor = value(node)
    stride = tuple(map(expression, tensor.stride()))
    keeps_stride = node.meta.get("is_state") and all(isinstance(step, int) for step in stride)
    return Spec(shape(node), None, tensor.dtype, tensor.device, stride if keeps_stride else None)


class _Packer:
    def __init__(self, needs: Needs, kernel: str) -> None:
        self.needs, self.kernel = needs, kernel
        self.analysis, self.axes = needs.analysis, needs.analysis.axes
        self.source = self.analysis.module.graph
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        self.packed: dict[tuple[fx.Node, Tokens], fx.Node] = {}
        self.cache: dict[Any, Any] = {}
        self.origin = self.source.output_node()
        self.symbols: dict[Any, fx.Node] = {}
        self.hints: dict[Any, int] = {}

    def build(self) -> fx.GraphModule:
        for node in self.source.find_nodes(op="placeholder"):
            self._copy(node)
            if isinstance(value(node), torch.SymInt):
                self.symbols.setdefault(expression(value(node)), self.copies[node])
                self.hints[expression(value(node))] = size_hint(value(node))
        selector = self._selector()
        for node in self.source.nodes:
            if node in self.needs.inputs.pinned and node not in self.copies:
                self._copy(node)
        values = [self.copies.get(item) or self._size(item) for item in self.needs.inputs.values]
        self.selection = self._call(selector.select, *values)
        self.selection.meta["selector"] = selector

        for node in self.source.nodes:
            self.origin = node
            if node in self.needs.packed:
                attention = self.analysis.attentions.get(node)
                result = self._run(attention) if attention else self._per_token(node)
                self.packed[node, self.axes.tokens[node]] = result
                result.meta.setdefault("origin", node)
                if self.needs.unpacked[node] != NONE:
                    self.copies[node] = self._unpack(node, self.needs.unpacked[node])
            elif node.op == "output":
                self.graph.output(fx.map_arg(node.args[0], self._output))
            elif node not in self.copies and (self.needs.of[node] != NONE or has_effects(node)):
                self._copy(node)
                if node in self.needs.cleared:
                    self._clear(node)
        remove_dead_nodes(self.graph)
        return fx.GraphModule(self.analysis.module, self.graph)

    # What `select` must find

    def _selector(self) -> Selector:
        needs, inputs = self.needs, self.needs.inputs
        self.row_sets = dict.fromkeys(self.axes.spaces, NONE)
        self.plans: dict[tuple[Mask, Space, Space], list[fx.Node]] = {}
        for node in self.source.nodes:
            if node in needs.packed:
                self.row_sets[self.axes.tokens[node].space] |= needs.of[node]
                if node in self.analysis.attentions:
                    mask, _, keys = key = self._plan_key(self.analysis.attentions[node])
                    self.row_sets[keys] |= inputs.visible_keys(mask, keys)
                    self.plans.setdefault(key, []).append(node)
        masks = tuple(self._mask_spec(*key, nodes) for key, nodes in self.plans.items())
        self.kept = list({*(needs.unpacked[n] for n in needs.packed), *(needs.of[n] for n in needs.cleared)} - {NONE})
        ref = inputs.ref
        spaces = tuple(SpaceSpec(ref(s.rows), ref(s.columns), s.device, need) for s, need in self.row_sets.items())
        return Selector(spaces, masks, tuple(self.kept))

    def _plan_key(self, attention: Attention) -> tuple[Mask, Space, Space]:
        """Layers that differ only in their biases share a plan."""
        mask = dataclasses.replace(self.analysis.masks[attention.node], biases=())
        return mask, *self.axes.attention_spaces(attention)

    def _mask_spec(self, mask: Mask, queries: Space, keys: Space, nodes: list[fx.Node]) -> MaskSpec:
        inputs, ref = self.needs.inputs, self.needs.inputs.ref
        answered = functools.reduce(operator.or_, (self.needs.answered[node] for node in nodes))
        return MaskSpec(
            query_space=inputs.index(queries),
            key_space=inputs.index(keys),
            keys=inputs.visible_keys(mask, keys),
            queries=inputs.asking_queries(mask, queries),
            band=mask.band,
            comparisons=tuple(Comparison(op, ref(left), ref(right)) for op, left, right in mask.comparisons),
            pairs=ref(mask.pairs),
            shifts=tuple((ref(flag), ref(term)) for flag, term in mask.shifts),
            must_see_a_key=answered if mask.finite else NONE,
            source=source_line(nodes[0]),
            kind=mask.describe(),
        )

    # Nodes

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(op, args, kwargs)
        node.meta.update(provenance(self.origin))
        return node

    def _once(self, op: Any, *args: Any) -> fx.Node:
        if (op, args) not in self.cache:
            self.cache[op, args] = self._call(op, *args)
            self.cache[op, args].meta.pop("nn_module_stack", None)  # all layers share it
        return self.cache[op, args]

    def _in_piece(self, space: Space, spec: Spec | None, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._call(op, *args, **kwargs)
        node.meta.update(row_set=self.axes.spaces.index(space), spec=spec)
        return node

    def _size(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        if size not in self.cache:
            self.cache[size] = _compat.build_expression(size, self.symbols, self.graph)
        return self.cache[size]

    def _hint(self, size: Any) -> int:
        return int(sympy.sympify(size).xreplace(self.hints))

    def _copy(self, node: fx.Node) -> None:
        copy = self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        copy.meta.update(origin=node, spec=_static_spec(node), has_rule=rules.rule_of(node) is not None)

    def _output(self, node: fx.Node) -> fx.Node:
        result = self.copies[node]
        promised = is_tensor(node) and node.meta.get("contiguous_output") and node not in self.needs.packed
        return self._once(aten.contiguous.default, result) if promised and result.op != "placeholder" else result

    # Borders

    def _form(self, node: fx.Node, tokens: Tokens, sizes: tuple[Any, ...] | None = None) -> _Form:
        """Feature sizes are specialised, so the example's sizes give them."""
        space, layout = tokens
        assert layout.column
        padded = [self._hint(size) for size in sizes or shape(node)]
        rows, columns = self._hint(space.rows), self._hint(space.columns)
        hinted = Layout(*(place and Place(place.dim, self._hint(place.inner)) for place in layout))
        factors, axes = factor_axes(padded, hinted, rows, columns)
        features = [size for axis, size in enumerate(factors) if axis not in axes]
        for place, size in zip(layout, (rows, columns), strict=True):
            if place:
                padded[place.dim] //= size
        dtype, device = tensor_of(node).dtype, tensor_of(node).device
        position = axes[-1] - sum(axis < axes[-1] for axis in axes)
        return _Form(
            Spec((1, *features), 0, dtype, device),
            position,
            Spec(tuple(padded), layout.column.dim, dtype, device),
        )

    def _layout(self, layout: Layout) -> layout_ops.Places:
        return tuple(place and (place.dim, self._size(place.inner)) for place in layout)

    def _rows(self, space: Space) -> fx.Node:
        return self._once(Selection.rows, self.selection, self.axes.spaces.index(space))

    def _move_axis(self, node: fx.Node, space: Space, rank: int, source: int, target: int) -> fx.Node:
        order = [axis for axis in range(rank) if axis != source]
        order.insert(target, source)
        return node if source == target else self._in_piece(space, None, aten.permute.default, node, order)

    def _gather(self, padded: fx.Node, tokens: Tokens, form: _Form) -> fx.Node:
        node = self._call(layout_ops.pack, padded, self._rows(tokens.space), self._layout(tokens.layout))
        node.meta["spec"] = form.gathered
        node = self._move_axis(node, tokens.space, len(form.gathered.shape), 0, form.position)
        return self._in_piece(tokens.space, form.packed, aten.reshape.default, node, form.packed.view_sizes)

    def _packed(self, node: fx.Node, tokens: Tokens) -> fx.Node:
        if (node, tokens) not in self.packed:
            self.packed[node, tokens] = self._gather(self.copies[node], tokens, self._form(node, tokens))
        return self.packed[node, tokens]

    def _clear(self, node: fx.Node) -> None:
        space, layout = self.axes.tokens[node]
        where = self.axes.spaces.index(space), self.kept.index(self.needs.of[node])
        dropped = self._once(Selection.dropped, self.selection, *where)
        self.copies[node] = self._call(layout_ops.clear_rows, self.copies[node], dropped, self._layout(layout))

    def _unpack(self, node: fx.Node, need: Need) -> fx.Node:
        tokens = self.axes.tokens[node]
        space, form, tensor = tokens.space, self._form(node, tokens), value(node)
        sizes = list(form.gathered.shape[1:])
        sizes.insert(form.position, -1)
        rows = self._in_piece(space, None, aten.reshape.default, self.packed[node, tokens], sizes)
        rows = self._move_axis(rows, space, len(sizes), form.position, 0)
        unneeded = None
        if need != self.row_sets[space]:
            unneeded = self._once(
                Selection.unneeded, self.selection, self.axes.spaces.index(space), self.kept.index(need)
            )
        order = list(range(tensor.ndim))
        if not node.meta.get("contiguous_output"):
            order.sort(key=lambda dim: -size_hint(tensor.stride(dim)))
        padded_sizes = [self._size(size) for size in shape(node)]
        return self._call(
            layout_ops.unpack,
            rows,
            self._rows(space),
            unneeded,
            self._layout(tokens.layout),
            padded_sizes,
            order,
        )

    # Packed nodes

    def _operand(self, node: fx.Node, source: fx.Node) -> Any:
        tokens = self.axes.tokens[node]
        layout = self.axes.operand_layouts[node].get(source)
        if layout is None:
            return self._scalar(node, source)
        if layout.column:
            return self._packed(source, Tokens(tokens.space, layout))
        if layout.row:
            return self._per_row(node, source, tokens)
        if value(source).device == tokens.space.device:
            return self.copies[source]
        moved = self._once(aten.to.device, self.copies[source], tokens.space.device, value(source).dtype)
        moved.meta["spec"] = Spec(shape(source), None, value(source).dtype, tokens.space.device)
        return moved

    def _per_row(self, node: fx.Node, source: fx.Node, tokens: Tokens) -> fx.Node:
        """A value per batch row, such as a conditioning vector, is repeated for that row's tokens."""
        assert tokens.layout.column
        sizes = [1] * (len(shape(node)) - len(shape(source))) + list(shape(source))
        sizes[tokens.layout.column.dim] = shape(node)[tokens.layout.column.dim]
        key = source, tokens, tuple(sizes)
        if key not in self.cache:
            expanded = self._call(aten.expand.default, self.copies[source], [self._size(size) for size in sizes])
            self.cache[key] = self._gather(expanded, tokens, self._form(source, tokens, tuple(sizes)))
        return self.cache[key]

    def _scalar(self, node: fx.Node, scalar: fx.Node) -> Any:
        """A scalar that varies, such as 1 / sqrt(S), enters as a tensor: a captured graph would freeze it."""
        number = expression(value(scalar))
        if not isinstance(number, sympy.Basic):
            return number
        device = value(node).device
        dtype = torch.promote_types(value(node).dtype, torch.float32)
        tensor = self._call(aten.full.default, [], self.copies[scalar], dtype=dtype, device=device)
        tensor.meta["spec"] = Spec((), None, dtype, device)
        return tensor

    def _per_token(self, node: fx.Node) -> fx.Node:
        tokens = self.axes.tokens[node]
        spec = self._form(node, tokens).packed
        if rules.rule_of(node) is rules.reshape or packet(node) is aten.expand:
            op = aten.expand.default if packet(node) is aten.expand else aten.reshape.default
            return self._in_piece(tokens.space, spec, op, self._operand(node, node.args[0]), spec.view_sizes)  # type: ignore[arg-type]
        args, kwargs = fx.map_arg((node.args, node.kwargs), functools.partial(self._operand, node))
        if packet(node) in (aten.clone, aten.contiguous):
            return args[0]  # type: ignore[return-value]
        if packet(node) is aten.view_as_complex:
            args = (
                self._in_piece(tokens.space, None, aten.clone.default, args[0], memory_format=torch.contiguous_format),
            )
        return self._in_piece(tokens.space, spec, node.target, *args, **kwargs)

    def _heads(self, node: fx.Node, space: Space) -> fx.Node:
        """[1, heads, T, size] as [T, heads, size]."""
        if ("heads", node, space) not in self.cache:
            packed = self._packed(node, Tokens(space, space.layout(0, 2)))
            rows = self._in_piece(space, None, aten.select.int, packed, 0, 0)
            self.cache["heads", node, space] = self._move_axis(rows, space, 3, 1, 0)
        return self.cache["heads", node, space]

    def _run(self, attention: Attention) -> fx.Node:
        queries, keys = self.axes.attention_spaces(attention)
        mask, index = self.analysis.masks[attention.node], list(self.plans).index(self._plan_key(attention))
        inputs = self._once(Selection.plan_inputs, self.selection, index)
        plan = self._once(library.plan, *(self._once(operator.getitem, inputs, i) for i in (0, 1)), queries.device)
        table, header = (self._once(operator.getitem, plan, i) for i in (0, 1))
        q, k, v = (
            self._heads(attention.query, queries),
            self._heads(attention.key, keys),
            self._heads(attention.value, keys),
        )
        scores: dict[str, Any] = {"softcap": attention.softcap} if attention.softcap else {}
        if attention.sinks:
            scores["sinks"] = self.copies[attention.sinks]
        if mask.biases or mask.shifts or mask.pairs or mask.comparisons:
            scores["bias"] = self._once(Selection.bias, self.selection, index, *map(self.copies.get, mask.biases))
            for name, space in (("q_places", queries), ("k_places", keys)):
                scores[name] = self._once(layout_ops.places_of, self._rows(space))
        run = self._call(library.run, q, k, v, table, header, attention.scale, self.kernel, **scores)
        run.meta.update(attention=attention.node.name, queries=self.axes.spaces.index(queries))
        spec = self._form(attention.node, self.axes.tokens[attention.node]).packed
        out = self._call(operator.getitem, run, 0)
        out.meta["spec"] = Spec((1, spec.shape[1], spec.shape[3]), 0, spec.dtype, spec.device)
        return self._in_piece(queries, spec, aten.unsqueeze.default, self._move_axis(out, queries, 3, 0, 1), 0)


def pack(needs: Needs, kernel: str) -> fx.GraphModule:
    return _Packer(needs, kernel).build()
