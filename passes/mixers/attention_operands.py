"""Finds each attention, and describes it in one record whatever its spelling."""

import dataclasses
from typing import Any

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.ops.dropout import attend_and_drop
from ragged_compile.passes.graph.gradients import learned_values
from ragged_compile.passes.graph.nodes import (
    Builder,
    ancestors,
    argument,
    is_random,
    is_sdpa,
    operand,
    packet,
    shape,
    source_line,
    value,
)
from ragged_compile.passes.mixers.attention_patterns import Operands, spelled_attention

_LOWEST_SINK = -1000  # At or below this, a sink can't be trusted to outweigh the keys that a finite fill hides.


def before_repeat(node: fx.Node) -> fx.Node:
    """Undoes `repeat_kv`, which copies each KV head for its group of query heads."""
    if packet(node) is aten.expand:
        source, sizes = operand(node), shape(node)
        return source if shape(source) == (sizes[0], 1, *sizes[2:]) else node
    if packet(node) is not aten.reshape or packet(expanded := operand(node)) is not aten.expand:
        return node
    widened = operand(expanded)
    if packet(widened) is not aten.reshape or len(shape(operand(widened))) != 4 or len(shape(expanded)) != 5:
        return node
    batch, heads, tokens, size = shape(operand(widened))
    group = shape(expanded)[2]
    expected = [(batch, heads, *middle, tokens, size) for middle in ([1], [group])]
    repeats = [shape(widened), shape(expanded)] == expected and shape(node) == (batch, heads * group, tokens, size)
    return operand(widened) if repeats else node


def _problem(attention: Operands, build: Builder) -> tuple[Reason, str] | None:
    """Returns why this attention can never be packed, or None."""
    query, key, values = shapes = [shape(node) for node in (attention.query, attention.key, attention.value)]
    if any(len(sizes) != 4 for sizes in shapes):
        return Reason.UNSUPPORTED_ATTENTION, "an operand doesn't have 3 or 4 axes"
    if is_random(attention.node):
        detail = "it has torch's own dropout, whose mask would change with the rows that run"
        return Reason.UNSUPPORTED_ATTENTION, detail
    if key[2] == 1 or 0 in query + key + values:
        return Reason.ONE_COLUMN, "there is at most one key in a sequence"
    if query[0] != key[0] or key[:3] != values[:3] or query[:2] != shape(attention.node)[:2]:
        if query[2] == 1:
            return Reason.ONE_COLUMN, "there is one query in a sequence"
        return Reason.UNSUPPORTED_ATTENTION, "the operands' sizes differ, or aren't known to be equal"
    if not build.can_compute(*query, *key, *values, *(shape(attention.mask) if attention.mask else ())):
        return Reason.UNSUPPORTED_ATTENTION, "a size depends on a tensor's values"
    return None


def _constant(item: Any, kind: type) -> Any:
    """Returns a scalar as a Python value. A symbolic one is specialised, and Dynamo then guards on it."""
    return kind(value(item) if isinstance(item, fx.Node) else item)


def _from_sdpa(node: fx.Node) -> Operands:
    query, key, values = (operand(node, position) for position in range(3))
    scale = argument(node, "scale")
    scale = int(value(query).shape[-1]) ** -0.5 if scale is None else _constant(scale, float)
    is_causal = _constant(argument(node, "is_causal"), bool)
    dropout = node if node.target is attend_and_drop else None
    return Operands(node, query, key, values, argument(node, "attn_mask"), scale, is_causal, dropout=dropout)


def standard_result(product: fx.Node, sizes: tuple[Any, ...], dtype: torch.dtype, build: Builder) -> fx.Node:
    """Returns a new node that holds the result of `product` in this shape and dtype.

    The product's users are rewired to read it through that node, so a packed attention has one node to replace.
    """
    users = list(product.users)
    build.before(product.next, like=product)
    node = build.call(aten.reshape.default, build.cast(product, dtype), build.sizes(sizes))
    restored = build.cast(build.call(aten.reshape.default, node, build.sizes(shape(product))), value(product).dtype)
    restored.meta |= {mark: product.meta.get(mark) for mark in ("contiguous_output", "is_stored")}
    for user in users:
        user.replace_input_with(product, restored)
    product.meta["is_attention"] = True
    return node


def _from_spelled(found: Operands, build: Builder) -> Operands:
    sizes = (*shape(found.query)[:3], shape(found.value)[3])
    found.node = standard_result(found.node, sizes, value(found.query).dtype, build)
    if found.sinks:
        build.before(found.node)
        are_high = build.call(aten.all.default, build.call(aten.gt.Scalar, found.sinks, _LOWEST_SINK))
        found.has_low_sink = build.reshape(build.call(aten.logical_not.default, are_high), [1, 1])
    return found


def _hands_out_a_step(attention: Operands, returned: set[fx.Node]) -> bool:
    """Returns whether the attention's weights or scores are among the `returned` nodes.

    The caller may ask for their gradient, which a ragged op never forms.
    """
    if not (returned and attention.softmax):
        return False
    operands = attention.query, attention.key, attention.value, attention.mask, attention.sinks
    return not returned.isdisjoint(ancestors([attention.node]) - ancestors(filter(None, operands)))


def find_attention(build: Builder) -> list[Operands]:
    """Returns every attention of the graph, in order. One that can never be packed has a `problem`."""
    found = []
    learned = learned_values(build.graph)
    for node in list(build.graph.nodes):
        if is_sdpa(node):
            attention = _from_sdpa(node)
        elif spelled := spelled_attention(node, build):
            attention = _from_spelled(spelled, build)
        else:
            continue
        returned = learned.intersection(build.graph.output_node().all_input_nodes)
        problem = _problem(attention, build)
        if not problem and _hands_out_a_step(attention, returned):
            problem = Reason.GRADIENTS, "this attention's weights are returned, and their gradient may be wanted"
        if problem:
            found.append(dataclasses.replace(attention, problem=Remark(*problem, source_line(node))))
            continue
        key, values = before_repeat(attention.key), before_repeat(attention.value)
        grouped = shape(key)[1] == shape(values)[1] and returned.isdisjoint((attention.key, attention.value))
        found.append(dataclasses.replace(attention, key=key, value=values) if grouped else attention)
    return found
