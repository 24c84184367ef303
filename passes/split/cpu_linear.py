"""Sends a CPU graph's linear layers through `ragged::linear`, whose kernel the registry chooses.

gelu(linear(x, w, b))   ->   ragged.linear(x, w, b, with_gelu=True)
bmm(x, w.repeat(batch, 1, 1).mT)   ->   ragged.linear_by_head(x, w)
"""

import copy

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops import linear as linear_ops
from ragged_compile.passes.graph.nodes import argument, arguments, operand, remove_dead_nodes, replace


def _sizes(node: fx.Node) -> tuple[int, ...]:
    """Returns the shape of an fp32 CPU tensor whose shape is fixed, and () for anything else."""
    spec = node.meta.get("spec")
    is_plain = spec and spec.token_dim is None and spec.dtype == torch.float32 and spec.device.type == "cpu"
    return spec.shape if spec and is_plain and 0 not in spec.shape else ()


def _is_served(node: fx.Node) -> bool:
    if node.target is not aten.linear.default:
        return False
    sizes, bias = _sizes(operand(node, 1)), argument(node, "bias")
    return len(sizes) == 2 and (bias is None or _sizes(bias) == sizes[:1])


def _absorb_gelu(linear: fx.Node) -> bool:
    """Removes an exact GELU that is the node's only reader. If it does, the caller must apply one."""
    user = next(iter(linear.users), linear)
    absorbs = len(linear.users) == 1 and user.target is aten.gelu.default and argument(user, "approximate") == "none"
    if absorbs:
        replace(user, linear)
    return absorbs


def _repeated_weight(node: fx.Node) -> fx.Node | None:
    """Returns the [1, heads, outputs, inputs] table that a `bmm` repeats for each sequence, as DeBERTa's does."""
    if (turned := operand(node, 1)).target is not aten.permute.default or list(argument(turned, "dims")) != [0, 2, 1]:
        return None
    if (joined := operand(turned)).target is not aten.reshape.default or operand(
        joined
    ).target is not aten.expand.default:
        return None
    weight, repeated_sizes = arguments(operand(joined))[:2]
    sizes = _sizes(weight)
    is_repeated = len(sizes) == 4 and sizes == (1, *repeated_sizes[1:]) and sizes[2:] == (*arguments(joined)[1][1:],)
    return weight if is_repeated else None


def share_repeated_weights(graph: fx.Graph) -> None:
    """Spares the copies of such a table for each sequence, which would all be made before the first layer."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if weight := _repeated_weight(node):
            with graph.inserting_before(node):
                own = graph.call_function(linear_ops.linear_by_head, (operand(node), weight))
            own.meta = node.meta
            replace(node, own)
    remove_dead_nodes(graph)


def use_linear_op(part: fx.Graph) -> fx.Graph:
    """Returns a copy of the part that calls `ragged::linear`, or the part itself if it has no such layer."""
    if not any(map(_is_served, part.nodes)):
        return part
    graph = copy.deepcopy(part)
    for node in list(filter(_is_served, graph.nodes)):
        with graph.inserting_before(node):
            own = graph.call_function(linear_ops.linear, (*node.args[:2], argument(node, "bias"), _absorb_gelu(node)))
        own.meta = node.meta
        replace(node, own)
    return graph
