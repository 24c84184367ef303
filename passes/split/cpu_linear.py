"""Sends a CPU graph's linear layers through `ragged::linear`, whose kernel the registry chooses.

gelu(linear(x, w, b))   ->   ragged.linear(x, w, b, with_gelu=True)
"""

import copy

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops import linear as linear_ops
from ragged_compile.passes.graph.nodes import argument, operand, replace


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
