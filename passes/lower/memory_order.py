"""Keeps a tensor's order in memory where an op can see it. A random op, for one, draws its numbers in that order.

    rand_like(ones_like(x.mT))   ->   rand_like(full(...).mT.contiguous().mT)

A rewrite may change how a result lies in memory, but the node's fake value still shows how the model's own result did.
"""

from torch import Tensor, fx

from ragged_compile._compat import aten, size_hint
from ragged_compile.passes.graph.nodes import Builder, has_effects, is_random, is_sdpa, is_tensor, shape, value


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


def keep_drawing_order(build: Builder) -> None:
    """Lays out the tensor that each random op takes as its pattern just as the model had it."""
    for node in [node for node in build.graph.nodes if is_random(node) and has_effects(node) and not is_sdpa(node)]:
        pattern = next(iter(node.args), None)
        if isinstance(pattern, fx.Node) and is_tensor(pattern) and len(shape(pattern)) > 1 and is_dense(value(pattern)):
            node.update_arg(0, laid_out_as(value(pattern), pattern, build.before(node)))
