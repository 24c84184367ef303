"""Keeps a tensor's order in memory for the ops that can see it, as a random op and a raw kernel do.

    rand_like(ones_like(x.mT))   ->   rand_like(full(...).mT.contiguous().mT)

A rewrite may change how a result lies in memory, but the node's fake value still shows how the model's own result did.
"""

from torch import Tensor, fx

from ragged_compile._compat import aten, size_hint
from ragged_compile.passes.graph.nodes import (
    Builder,
    has_effects,
    is_foreign,
    is_random,
    is_sdpa,
    is_tensor,
    packet,
    shape,
    value,
)


def memory_order(x: Tensor) -> list[int]:
    """Returns the axes that are longer than 1, from the outermost in memory to the innermost."""
    axes = [axis for axis, size in enumerate(x.shape) if size_hint(size) != 1]
    return sorted(axes, key=lambda axis: -size_hint(x.stride()[axis]))


def is_dense(x: Tensor) -> bool:
    """Tells whether a tensor's elements lie side by side in memory, in whatever order."""
    step = 1
    for axis in reversed(memory_order(x)):
        if size_hint(x.stride()[axis]) != step:
            return False
        step *= size_hint(x.shape[axis])
    return True


def laid_out_as(like: Tensor, node: fx.Node, build: Builder) -> fx.Node:
    """Returns a node with the values of `node`, in the order in which `like` lies in memory."""
    inner = memory_order(like)
    order = [axis for axis in range(like.ndim) if axis not in inner] + inner
    dense = build.call(aten.contiguous.default, build.call(aten.permute.default, node, order))
    return build.call(aten.permute.default, dense, [order.index(axis) for axis in range(like.ndim)])


def sees_layout(node: fx.Node) -> bool:
    """Tells whether an op may depend on how its operands lie in memory."""
    draws = is_random(node) and has_effects(node) and not is_sdpa(node)
    return draws or is_foreign(node) or packet(node) in (aten.view, aten.view_as_complex)


def keep_layouts(build: Builder) -> None:
    """Lays out the operands of each such op just as the model had them."""
    for node in list(filter(sees_layout, build.graph.nodes)):
        for source in (x for x in node.all_input_nodes if is_tensor(x) and x.op != "placeholder" and len(shape(x)) > 1):
            if is_dense(value(source)):
                node.replace_input_with(source, laid_out_as(value(source), source, build.before(node)))
            elif is_random(node) and is_tensor(node) and shape(node) == shape(source):  # Its result shows the order.
                node.replace_input_with(source, laid_out_as(value(node), source, build.before(node)))
