"""Sends a CPU graph's linear layers through `ragged::linear`, which picks our kernel or BLAS on each call.

gelu(linear(x, w, b))   ->   ragged.linear(x, w, b, with_gelu=True)
"""

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.kernels.linear import cpp
from ragged_compile.ops import linear as linear_ops
from ragged_compile.passes.graph.nodes import argument, operand, replace


def _sizes(node: fx.Node) -> tuple[int, ...]:
    """Of an fp32 tensor on the CPU whose shape is fixed; else empty."""
    spec = node.meta.get("spec")
    is_plain = spec and spec.token_dim is None and spec.dtype == torch.float32 and spec.device.type == "cpu"
    return spec.shape if spec and is_plain and 0 not in spec.shape else ()


def absorb_gelu(linear: fx.Node) -> bool:
    """Removes an exact GELU that is the node's only reader. If it does, the caller must apply one."""
    user = next(iter(linear.users))
    absorbs = len(linear.users) == 1 and user.target is aten.gelu.default and argument(user, "approximate") == "none"
    if absorbs:
        replace(user, linear)
    return absorbs


def use_own_linear(part: fx.GraphModule) -> None:
    for node in list(part.graph.find_nodes(op="call_function", target=aten.linear.default)):
        sizes, bias = _sizes(operand(node, 1)), argument(node, "bias")
        if len(sizes) == 2 and (bias is None or _sizes(bias) == sizes[:1]) and cpp.serves_plain_weights():
            with part.graph.inserting_before(node):
                own = part.graph.call_function(linear_ops.linear, (*node.args[:2], bias, absorb_gelu(node)))
            own.meta = node.meta
            replace(node, own)
    part.recompile()
