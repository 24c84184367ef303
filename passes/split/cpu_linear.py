"""Sends a CPU graph's linear layers through `ragged::linear`, whose kernel the registry chooses.

gelu(linear(x, w, b))   ->   ragged.linear(x, w, b, with_gelu=True)
"""

import copy
from typing import NamedTuple

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops import linear as linear_ops
from ragged_compile.passes.graph.nodes import argument, arguments, operand, replace


class Linear(NamedTuple):
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    transposed: bool  # the weight is [inputs, outputs]
    outputs: int


def _sizes(node: fx.Node) -> tuple[int, ...]:
    """Of an fp32 tensor on the CPU whose shape is fixed; else empty."""
    spec = node.meta.get("spec")
    is_plain = spec and spec.token_dim is None and spec.dtype == torch.float32 and spec.device.type == "cpu"
    return spec.shape if spec and is_plain and 0 not in spec.shape else ()


def as_linear(node: fx.Node) -> Linear | None:
    """None unless the node is a linear layer that the CPU's kernels serve."""
    if node.target is aten.linear.default:
        x, weight, bias = operand(node), operand(node, 1), argument(node, "bias")
    elif node.target is aten.addmm.default and not node.kwargs:
        bias, x, weight = arguments(node)
    else:
        return None
    sizes, transposed = _sizes(weight), node.target is aten.addmm.default
    fits = len(sizes) == 2 and (bias is None or _sizes(bias) == (sizes[transposed],))
    return Linear(x, weight, bias, transposed, sizes[transposed]) if fits else None


def absorb_gelu(linear: fx.Node) -> bool:
    """Removes an exact GELU that is the node's only reader. If it does, the caller must apply one."""
    user = next(iter(linear.users), linear)
    absorbs = len(linear.users) == 1 and user.target is aten.gelu.default and argument(user, "approximate") == "none"
    if absorbs:
        replace(user, linear)
    return absorbs


def use_linear_op(part: fx.Graph) -> fx.Graph:
    if not any(map(as_linear, part.nodes)):
        return part
    graph = copy.deepcopy(part)
    for node in list(graph.find_nodes(op="call_function", target=aten.linear.default)):
        if found := as_linear(node):
            with graph.inserting_before(node):
                own = graph.call_function(linear_ops.linear, (*found[:3], absorb_gelu(node)))
            own.meta = node.meta
            replace(node, own)
    return graph
