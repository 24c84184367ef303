"""Finds the values that a gradient flows through, and refuses the writes that autograd doesn't see.

The lowering has already turned `no_grad` regions into detached operands, so the graph means the same with
gradients on throughout.
"""

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import OpOverload, aten
from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.passes.graph.nodes import is_tensor, mutates, operand, packet, source_line, value


def _carries_gradient(node: fx.Node, learned: set[fx.Node]) -> bool:
    if node.op == "placeholder":
        return bool(node.meta.get("requires_grad"))
    results = _compat.tree_leaves(value(node))
    inexact = any(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in results)
    return inexact and packet(node) is not aten.detach and not learned.isdisjoint(node.all_input_nodes)


def learned_values(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes that a gradient flows through. There are none unless the call records gradients."""
    learned: set[fx.Node] = set()
    for node in graph.nodes:
        if _carries_gradient(node, learned):
            learned.add(node)
    return learned


def refuse_unseen_writes(graph: fx.Graph) -> None:
    """Refuses a graph that writes to a tensor through `detach`, `.data` or `no_grad`.

    Such a write has no out-of-place form with the same gradients.
    """
    detached: set[fx.Node] = set()  # This holds their views too.
    for node in graph.nodes:
        if not (isinstance(node.target, OpOverload) and is_tensor(node) and node.args and is_tensor(node.args[0])):
            continue
        source = operand(node)
        # `torch.tensor` ends with `detach_`, which does nothing to a literal or to a list of sizes.
        is_constant = source.target is aten.lift_fresh_copy.default or value(source).dtype == torch.int64
        if mutates(node) and (source in detached or (packet(node) is aten.detach_ and not is_constant)):
            detail = f"{node.target} changes a tensor out of autograd's sight"
            raise Refusal(Reason.GRADIENTS, detail, source_line(node))
        is_view = _compat.storage_id(value(node)) == _compat.storage_id(value(source))
        if packet(node) is aten.detach or (is_view and source in detached):
            detached.add(node)
