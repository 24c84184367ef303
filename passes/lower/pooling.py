"""Rewrites attention pooling as attention with one query, so that the mixers can tell which rows it reads.

    (softmax(scores.masked_fill(hidden, -inf), 1) * x).sum(1)   ->   softmax(scores.masked_fill(hidden, -inf), 2) @ x

On the left the scores and the mask are [B, S, 1] or [B, S]. On the right they are [B, 1, S].
"""

import itertools
import math

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    arguments,
    is_tensor,
    operand,
    packet,
    remove_dead_nodes,
    replace,
    shape,
    value,
)

# These steps may apply a mask to the scores.
_STEPS = aten.masked_fill, aten.where, aten.add, aten.sub, aten.mul, aten.div, aten.to


def _column_axis(node: fx.Node) -> int | None:
    """Returns the axis of S, for a tensor of shape [B, S] with any further axes of size 1."""
    wide = [dim for dim, size in enumerate(shape(node)) if dim and size != 1]
    return wide[0] if len(wide) == 1 else None


def _only_moves(node: fx.Node) -> bool:
    """Tells whether the node leads from one such shape to another, and keeps the order of the elements."""
    keeps_order = packet(node) is aten.reshape or (packet(node) is aten.permute and argument(node, "dims")[0] == 0)
    is_like = keeps_order and _column_axis(node) and _column_axis(operand(node))
    return bool(is_like) and shape(node)[0] == shape(operand(node))[0]


def _scores_as_row(node: fx.Node, build: Builder) -> fx.Node:
    """Builds the scores again in the shape [B, 1, S], along with the steps that may apply a mask to them.

    A step that something else uses is only reshaped, so that it keeps its gradient.
    """
    sources = list(filter(is_tensor, node.all_input_nodes))
    if len(node.users) == 1 and _only_moves(node):
        return _scores_as_row(operand(node), build)
    if len(node.users) == 1 and packet(node) in _STEPS and all(shape(x) in (shape(node), ()) for x in sources):
        rows = {x: _scores_as_row(x, build) for x in sources if shape(x)}
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: rows.get(x, x))
        return build.call(node.target, *args, **kwargs)
    return build.reshape(node, [shape(node)[0], 1, math.prod(shape(node)[1:])])


def _weights_as_row(weights: fx.Node, build: Builder) -> fx.Node:
    """Builds weights that `_is_a_softmax` has accepted again, in the shape [B, 1, S]."""
    if packet(weights) is not aten.softmax:
        return build.cast(_weights_as_row(operand(weights), build), value(weights).dtype)
    scores = _scores_as_row(operand(weights), build)
    return build.call(weights.target, scores, -1, *weights.args[2:], **weights.kwargs)


def _is_a_softmax(weights: fx.Node, trains: bool) -> bool:
    """Tells whether the weights come from a softmax over the columns.

    In training nothing else may use them, as the caller could ask for their gradient.
    """
    if not _column_axis(weights) or (trains and len(weights.users) > 1):
        return False
    if _only_moves(weights) or weights.target is aten.to.dtype:
        return _is_a_softmax(operand(weights), trains)
    return packet(weights) is aten.softmax and argument(weights, "dim") % len(shape(weights)) == _column_axis(weights)


def _weighted_sums(node: fx.Node) -> list[tuple[fx.Node, fx.Node, int]]:
    """Returns each way to read the node as a weighted sum: the weights, the values, and the values' summed axis."""
    if packet(node) in (aten.matmul, aten.bmm):
        left, right = operand(node), operand(node, 1)
        readings = [(left, right, 1, 2), (right, left, 2, 1)]
    elif node.target is aten.sum.dim_IntList and packet(product := operand(node)) is aten.mul:
        dims, factors = list(argument(node, "dim") or ()), arguments(product)
        if len(dims) != 1 or len(product.users) > 1 or not all(map(is_tensor, factors)):
            return []
        readings = [(first, second, dims[0] % 3, dims[0] % 3) for first, second in itertools.permutations(factors)]
    else:
        return []
    return [
        (weights, values, dim)
        for weights, values, dim, own_dim in readings
        if len(shape(weights)) == len(shape(values)) == 3
        and _column_axis(weights) == own_dim
        and (shape(weights)[0], shape(weights)[own_dim]) == (shape(values)[0], shape(values)[dim])
        and value(weights).dtype == value(values).dtype == value(node).dtype
    ]


def spell_out_pooling(build: Builder, trains: bool) -> None:
    """Rewrites each sum over the columns whose weights are a softmax, unless it already has the form of attention."""
    for node in list(build.graph.nodes):
        for weights, values, dim in _weighted_sums(node):
            is_attention = packet(node) is not aten.sum and packet(weights) is aten.softmax and dim == 1
            if not is_attention and build.can_compute(*shape(values)) and _is_a_softmax(weights, trains):
                row = _weights_as_row(weights, build.before(node))
                columns = values if dim == 1 else build.call(aten.permute.default, values, [0, 2, 1])
                replace(node, build.reshape(build.call(aten.matmul.default, row, columns), shape(node)))
                break
    remove_dead_nodes(build.graph)
