"""Moves the nodes with a partial need onto packed rows.

    y = sdpa(linear(x), ..., mask)                    selection = select(keep); rows = selection.rows(0)
                                          ->          plan = ragged.plan(...); x' = pack(x, rows)
                                                      y = unpack(ragged.run(linear(x'), ..., plan), rows)

A packed [B, S, ...] is [1, T, ...], so only size arguments change, and they write T as -1. Side inputs are
gathered from the model's own values.
"""

import dataclasses
import functools
import operator
from typing import Any

import sympy
import torch
from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.kernels.attention.dropout import new_seed
from ragged_compile.ops import attention as attention_ops
from ragged_compile.ops import layout as layout_ops
from ragged_compile.ops import recurrent, unpack
from ragged_compile.ops.caches import cache_rows
from ragged_compile.ops.layout import Layout
from ragged_compile.ops.row_expressions import ALL, NONE, Ref
from ragged_compile.ops.select import Selection
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.nodes import (
    ancestors,
    has_effects,
    is_tensor,
    packet,
    remove_dead_nodes,
    replace,
    shape,
    value,
)
from ragged_compile.passes.mixers.attention import Attention
from ragged_compile.passes.mixers.gated_delta import Scan
from ragged_compile.passes.pack.builder import Borders
from ragged_compile.passes.pack.row_sets import RowSets
from ragged_compile.passes.pack.shapes import Spec


class _Packer:
    def __init__(self, row_sets: RowSets, kernel: str) -> None:
        self.row_sets, self.needs, self.kernel = row_sets, row_sets.needs, kernel
        self.analysis, self.new = row_sets.needs.analysis, Borders(row_sets)
        self._made: dict[Any, fx.Node] = {}

    def build(self) -> fx.GraphModule:
        needs, new = self.needs, self.new
        for node in self.analysis.module.graph.nodes:
            new.origin, scan = node, self.analysis.scans.get(node)
            if node.op == "output":
                new.graph.output(fx.map_arg(node.args[0], self._output))
            elif scan and scan.output in needs.packed:
                if node is scan.node:
                    self._keep(scan.output, self._run_scan(scan))
            elif node in needs.packed:
                attention = self.analysis.attentions.get(node)
                self._keep(node, self._run(attention) if attention else self._per_token(node))
            elif node not in new.padded and (
                needs.of[node] != NONE or node in needs.inputs.pinned or has_effects(node)
            ):
                new.copy(node)
                if node in needs.cleared:
                    new.clear(node, needs.of[node])
        self._select()
        remove_dead_nodes(new.graph)
        return fx.GraphModule(self.analysis.module, new.graph)

    def _keep(self, node: fx.Node, result: fx.Node) -> None:
        self.new.packed[node, self.row_sets.tokens(node)] = result
        result.meta.setdefault("origin", node)
        if self.needs.unpacked[node] != NONE:
            handed_out = any(user.op == "output" for user in node.users) and is_tensor(node)
            self.new.unpack(node, self.needs.unpacked[node], rejoins=handed_out and node in self.analysis.learned)

    def _output(self, node: fx.Node) -> fx.Node:
        new, result = self.new, self.new.padded[node]
        promised = is_tensor(node) and node.meta.get("contiguous_output") and node not in self.needs.packed
        result = new.once(aten.contiguous.default, result) if promised and result.op != "placeholder" else result
        if node not in self.analysis.learned or not (zeroed := self.needs.zeroed_in(node)):
            return result
        space, layout = self.analysis.axes.tokens[node]
        return new.once(
            unpack.guard_zeroed_rows, result, new.ask(Selection.dropped, space, *zeroed), new.places(layout)
        )

    # What `select` reads

    def _select(self) -> None:
        """It goes first, after only its own inputs."""
        new, inputs = self.new, self.needs.inputs
        shared = {
            space: [(node, inputs.by_ref(layout)) for node, layout in self._prefix_inputs(space)]
            for space in self.analysis.axes.spaces
        }
        selector = self.row_sets.selector()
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
        """All that enters the space, if equal prefixes of those give equal tokens and they are known up front."""
        found = [(node, tokens.layout) for node, tokens in self.new.gathered if tokens.space is space]
        known_early = self.new.selection not in ancestors(node for node, _ in found)
        return found if known_early and self.row_sets.may_share_prefixes(space) else []

    # Per-token nodes

    def _operand(self, node: fx.Node, source: fx.Node) -> Any:
        tokens, new = self.row_sets.tokens(node), self.new
        layout = self.analysis.axes.operand_layouts[node].get(source)
        if layout is None:
            return self._scalar(node, source)
        if layout.column:
            return new.on(source, Tokens(tokens.space, layout))
        if layout.row:
            return self._per_row(node, source, tokens)
        if value(source).device == tokens.space.device:
            return new.padded[source]
        moved = new.once(aten.to.device, new.padded[source], tokens.space.device, value(source).dtype)
        moved.meta["spec"] = Spec(shape(source), None, value(source).dtype, tokens.space.device)
        return moved

    def _per_row(self, node: fx.Node, source: fx.Node, tokens: Tokens) -> fx.Node:
        """A value per batch row, such as a conditioning vector, is repeated for that row's tokens."""
        assert tokens.layout.column
        sizes, new = [1] * (len(shape(node)) - len(shape(source))) + list(shape(source)), self.new
        sizes[tokens.layout.column.dim] = shape(node)[tokens.layout.column.dim]
        key = source, tokens, tuple(sizes)
        if key not in self._made:
            expanded = new.call(aten.expand.default, new.padded[source], [new.size(size) for size in sizes])
            self._made[key] = new.gather(expanded, tokens, new.form(source, tokens, tuple(sizes)))
        return self._made[key]

    def _scalar(self, node: fx.Node, scalar: fx.Node) -> Any:
        """A scalar that varies, such as 1 / sqrt(S), enters as a tensor: a captured graph would freeze it."""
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
        if packet(node) in (aten.clone, aten.contiguous):
            return args[0]  # type: ignore[return-value]
        if packet(node) is aten.view_as_complex:
            args = (
                new.in_piece(tokens.space, None, aten.clone.default, args[0], memory_format=torch.contiguous_format),
            )
        return new.in_piece(tokens.space, spec, node.target, *args, **kwargs)

    # Attention and recurrences

    def _tokens_first(self, node: fx.Node, space: Space, dim: int) -> fx.Node:
        """[1, ..., T, ...], with T in axis `dim`, as [T, ...]."""
        if (node, space) not in self._made:
            rows = self.new.in_piece(
                space, None, aten.select.int, self.new.on(node, Tokens(space, space.layout(0, dim))), 0, 0
            )
            self._made[node, space] = self.new.move_axis(rows, space, len(shape(node)) - 1, dim - 1, 0)
        return self._made[node, space]

    def _as_node(self, out: fx.Node, node: fx.Node, dim: int) -> fx.Node:
        """The reverse, for the result of a ragged op."""
        tokens = self.row_sets.tokens(node)
        spec, new = self.new.form(node, tokens).packed, self.new
        out.meta["spec"] = Spec((1, *spec.shape[1:dim], *spec.shape[dim + 1 :]), 0, spec.dtype, spec.device)
        moved = new.move_axis(out, tokens.space, len(spec.shape) - 1, 0, dim - 1)
        return new.in_piece(tokens.space, spec, aten.unsqueeze.default, moved, 0)

    def _run(self, attention: Attention) -> fx.Node:
        new, key = self.new, self.row_sets.plan_key(attention)
        mask, index = self.analysis.masks[attention.node], list(self.row_sets.plans).index(key)
        facts, settings, key_rows = (
            new.once(operator.getitem, new.once(Selection.plan_inputs, new.selection, index), i) for i in range(3)
        )
        plan = new.once(attention_ops.plan, facts, settings, key.queries.device, key_rows)
        table, header = (new.once(operator.getitem, plan, i) for i in (0, 1))
        q = self._tokens_first(attention.query, key.queries, 2)
        k, v = (
            self._tokens_first(source, key.keys, 2)
            if key.row_pitch is None
            else new.call(cache_rows, new.padded[source], new.size(key.row_pitch))
            for source in (attention.key, attention.value)
        )
        scores: dict[str, Any] = {"softcap": attention.softcap} if attention.softcap else {}
        if attention.sinks:
            scores["sinks"] = new.padded[attention.sinks]
        if mask.biases or mask.shifts or mask.pairs or mask.comparisons:
            scores["bias"] = new.once(Selection.bias, new.selection, index, *map(new.padded.get, mask.biases))
            scores["q_places"] = new.once(layout_ops.places_of, new.ask(Selection.rows, key.queries))
            scores["k_places"] = new.once(Selection.key_places, new.selection, index)
        if attention.dropout:
            scores["dropout"], scores["seed"] = attention.dropout, new.call(new_seed, key.queries.device)
        run = new.call(attention_ops.run, q, k, v, table, header, attention.scale, self.kernel, **scores)
        run.meta.update(attention=attention.node.name, queries=self.row_sets.index(key.queries))
        return self._as_node(new.call(operator.getitem, run, 0), attention.node, 2)

    def _run_scan(self, scan: Scan) -> fx.Node:
        new, space = self.new, self.row_sets.tokens(scan.output).space
        span_inputs = new.ask(Selection.span_inputs, space, self.needs.rows_run(scan.output))
        spans = new.once(recurrent.plan_spans, *(new.once(operator.getitem, span_inputs, i) for i in (0, 1)))
        packed = [self._tokens_first(source, space, scan.dim) for source in scan.operands]
        others = fx.map_arg(scan.node.args[len(packed) :], new.padded.__getitem__)
        run = new.call(scan.ragged_op, *packed, *others, spans)
        if scan.final_state and self.needs.of[scan.final_state] == ALL:
            new.padded[scan.final_state] = new.call(operator.getitem, run, 1)
            new.padded[scan.final_state].meta["origin"] = scan.final_state
        return self._as_node(
            run if scan.output is scan.node else new.call(operator.getitem, run, 0), scan.output, scan.dim
        )


def pack(row_sets: RowSets, kernel: str) -> fx.GraphModule:
    return _Packer(row_sets, kernel).build()
