"""Finds attention, and describes each in one record whatever its spelling."""

import dataclasses
from typing import Any

from torch import fx

from ragged_compile._compat import aten
from ragged_compile._remarks import Reason, Remark
from ragged_compile.passes.nodes import Builder, argument, operand, packet, shape, source_line, value


@dataclasses.dataclass(frozen=True)
class Attention:
    """Operands are [batch, heads, tokens, size]. `key` and `value` may have fewer heads than `query`."""

    node: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    mask: fx.Node | None
    is_causal: bool
    scale: float


def _before_repeat(node: fx.Node) -> fx.Node:
    """Undoes `repeat_kv`, which copies each KV head for its group of query heads."""
    if node.target is aten.repeat_interleave.self_int and argument(node, "dim") in (1, -3):
        return operand(node)
    if packet(node) is aten.expand:
        source, sizes = operand(node), shape(node)
        return source if shape(source) == (sizes[0], 1, *sizes[2:]) else node
    if packet(node) is not aten.reshape or packet(expanded := operand(node)) is not aten.expand:
        return node
    widened = operand(expanded)
    if packet(widened) not in (aten.unsqueeze, aten.reshape) or len(shape(operand(widened))) != 4:
        return node
    batch, heads, tokens, size = shape(operand(widened))
    group = shape(expanded)[-3]
    expected = [
        (batch, heads, 1, tokens, size),
        (batch, heads, group, tokens, size),
        (batch, heads * group, tokens, size),
    ]
    return operand(widened) if [shape(widened), shape(expanded), shape(node)] == expected else node


def _problem(node: fx.Node, build: Builder) -> tuple[Reason, str] | None:
    shapes = [shape(operand(node, position)) for position in range(3)]
    if any(len(sizes) != 4 for sizes in shapes) or value(node).is_nested:
        return Reason.UNSUPPORTED_ATTENTION, "an operand isn't a dense tensor with 3 or 4 axes"
    query, key, values = shapes
    if query[2] == 1 or key[2] == 1 or 0 in query + key + values:
        return Reason.ONE_COLUMN, "the queries or the keys are at most one token wide"
    if query[0] != key[0] or key[:3] != values[:3] or query[:2] != shape(node)[:2]:
        return Reason.UNSUPPORTED_ATTENTION, "the operands broadcast against each other"
    if not build.can_compute(*query, *key, *values):
        return Reason.UNSUPPORTED_ATTENTION, "a size depends on a tensor's values"
    if argument(node, "dropout_p") != 0:
        return Reason.UNSUPPORTED_ATTENTION, "it uses dropout"
    return None


def _constant(item: Any, kind: type) -> Any:
    """Specialises a symbolic scalar; Dynamo then guards on it."""
    return kind(value(item) if isinstance(item, fx.Node) else item)


def find_attention(build: Builder) -> dict[fx.Node, Attention | Remark]:
    """Every attention in order, with its record or the reason that it has none."""
    found: dict[fx.Node, Attention | Remark] = {}
    for node in build.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        if problem := _problem(node, build):
            found[node] = Remark(*problem, source_line(node))
            continue
        query, key, values = (operand(node, position) for position in range(3))
        grouped = _before_repeat(key), _before_repeat(values)
        if shape(grouped[0])[1] == shape(grouped[1])[1]:
            key, values = grouped
        scale = argument(node, "scale")
        scale = int(value(query).shape[3]) ** -0.5 if scale is None else _constant(scale, float)
        is_causal = _constant(argument(node, "is_causal"), bool)
        found[node] = Attention(node, query, key, values, argument(node, "attn_mask"), is_causal, scale)
    return found
