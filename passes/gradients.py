"""Makes a graph's gradient modes explicit, so that it means the same with gradients on throughout.

with no_grad(): y = f(x)   ->   y = f(detach(x))
"""

from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import OpOverload, aten
from ragged_compile._remarks import Reason, Refusal
from ragged_compile.passes.nodes import Builder, arguments, is_tensor, packet, source_line, value


def _carries_gradient(node: fx.Node, learned: set[fx.Node]) -> bool:
    if node.op == "placeholder":
        return bool(node.meta.get("requires_grad"))
    results = _compat.tree_leaves(value(node))
    inexact = any(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in results)
    return inexact and packet(node) is not aten.detach and not learned.isdisjoint(node.all_input_nodes)


def learned_values(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that a gradient may flow through. Empty unless the call records gradients."""
    learned: set[fx.Node] = set()
    for node in graph.nodes:
        if _carries_gradient(node, learned):
            learned.add(node)
    return learned


def make_detaches_explicit(build: Builder, enabled: bool) -> None:
    """`enabled` is the gradient mode on entry."""
    learned: set[fx.Node] = set()
    storages: set[int] = set()  # of those
    for node in list(build.graph.nodes):
        if node.target is _compat.SET_GRAD_ENABLED:
            (enabled,) = arguments(node)
            build.graph.erase_node(node)
            continue
        if isinstance(node.target, OpOverload) and _compat.schema(node.target).is_mutable and is_tensor(node.args[0]):
            written = arguments(node)[0]
            unseen = not enabled or written not in learned or packet(node) is aten.detach_
            if unseen and _compat.storage_id(value(written)) in storages:
                detail = f"{node.target} changes a tensor that has a gradient, out of autograd's sight"
                raise Refusal(Reason.GRADIENTS, detail, source_line(node))
        for source in learned.intersection(node.all_input_nodes) if not enabled and node.op != "output" else ():
            if is_tensor(source):
                node.replace_input_with(source, build.before(node).call(aten.detach.default, source))
        if _carries_gradient(node, learned):
            learned.add(node)
            if is_tensor(node):
                storages.add(_compat.storage_id(value(node)))
                if isinstance(node.target, OpOverload) and _compat.schema(node.target).is_mutable:
                    learned |= {other for other in build.graph.nodes if _shares_memory(other, node)}


def _shares_memory(node: fx.Node, other: fx.Node) -> bool:
    return is_tensor(node) and _compat.storage_id(value(node)) == _compat.storage_id(value(other))
