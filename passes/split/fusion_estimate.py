"""Judges whether compiling a CPU graph's pieces would pay.

On a CPU, Inductor only fuses the small ops between matrix products. Where they are few, or our C++ kernels take them, a
first call would wait for a gain too small to measure.
"""

import math

import torch
from torch import fx

from ragged_compile.passes.rules import Op, is_a, summed_length
from ragged_compile.program import Kind

_MULTIPLICATIONS_PER_FUSED_VALUE = 1000  # Compiling pays up to this ratio. MiniLM has about 1,700.
_COST_IN_LOW_PRECISION = 1 / 8


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def _stays_in_registers(node: fx.Node) -> bool:
    """Returns whether fusion would save writing the node to memory."""
    return all(
        _stays_in_registers(user) if _is_view(user) else user.op != "output" and not is_a(user, Op.MATMUL)
        for user in node.users
    )


def is_worth_fusing(split: fx.GraphModule, counts_native: bool) -> bool:
    """Returns whether fusion would save enough stored values, for the number of multiplications.

    Without `counts_native`, savings count only in the pieces that the C++ kernels don't take.
    """
    multiplications = fused = 0.0  # Both are counted for one token.
    pieces = (part for part in split.children() if isinstance(part, fx.GraphModule) and part.meta["kind"] is Kind.PIECE)
    for node in (node for piece in pieces for node in piece.graph.nodes if node.op == "call_function"):
        spec = node.meta.get("spec")
        if spec is None or spec.token_dim is None or node.meta["tiny"] or _is_view(node):
            continue
        if is_a(node, Op.MATMUL):
            if spec.device.type != "cpu":
                return True
            cost = 1 if spec.dtype == torch.float32 else _COST_IN_LOW_PRECISION
            multiplications += cost * math.prod(spec.shape) * summed_length(node.meta["origin"])
        elif _stays_in_registers(node) and (counts_native or not node.meta.get("is_native")):
            fused += math.prod(spec.shape)
    return fused * _MULTIPLICATIONS_PER_FUSED_VALUE >= multiplications
