"""Runs an adapter that only some sequences use on all of them, so that the batch stays whole and can pack.

    y[chosen] += up(down(x[chosen]))   ->   y = where(is_chosen, y + up(down(x)), y)

That is more work for the adapter, so only low-rank ones are widened, and only without gradients.
"""

from typing import Any

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.layout import Place
from ragged_compile.passes import rules
from ragged_compile.passes.graph.gradients import learned_values
from ragged_compile.passes.graph.nodes import Builder, argument, is_random, operand, packet, redirect, shape, value
from ragged_compile.passes.rules import Op, is_a

_HIGHEST_RANK, _DEEPEST = 128, 12


def _choice(node: fx.Node) -> Any:
    """Returns a key that tells which sequences the node indexes, or None if it isn't such an index.

    A Python list becomes a new constant wherever it is used, so constants are compared by value.
    """
    indices = argument(node, "indices") if node.target in (aten.index.Tensor, aten.index_put.default) else []
    if len(indices) != 1 or value(indices[0]).ndim != 1 or argument(node, "accumulate"):
        return None
    if indices[0].target is not aten.lift_fresh_copy.default:
        return indices[0]
    constant = getattr(node.graph.owning_module, str(operand(indices[0]).target))
    return (constant.dtype, constant.tolist()) if type(constant) is torch.Tensor else indices[0]


def _widened(node: fx.Node, write: fx.Node, build: Builder, depth: int = _DEEPEST) -> fx.Node | None:
    """Rebuilds `node` on all the sequences instead of those that `write` chooses. Returns None if it can't."""
    if packet(node) is aten.index and _choice(node) == _choice(write):
        return operand(node) if shape(operand(node))[0] == shape(write)[0] else None
    links = rules.links_of(node)
    if not (depth and links and shape(node) and value(node).is_floating_point()):
        return None
    if is_random(node) or is_a(node, Op.VIEW | Op.INDEXES):
        return None
    operands = {}
    for source, link in links.items():
        place = link.to_operand(Place(0), shape(node)[0])
        if is_a(node, Op.MATMUL) and len(shape(source)) == 2 and not _is_thin(source, build):
            return None
        if place is not rules.BROADCAST:
            operands[source] = _widened(source, write, build, depth - 1) if place == Place(0) else None
    if not operands or None in operands.values():
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: operands.get(source, source))
    return build.call(node.target, *args, **kwargs)


def _is_thin(weight: fx.Node, build: Builder) -> bool:
    """Returns whether a weight's short side is at most half its long side, and at most `_HIGHEST_RANK`."""
    if not build.can_compute(*shape(weight)):
        return False
    sizes = [build.hint(size) for size in shape(weight)]
    return 2 * min(sizes) <= min(max(sizes), 2 * _HIGHEST_RANK)


def widen_sub_batches(build: Builder) -> None:
    writes = list(filter(_choice, build.graph.find_nodes(op="call_function", target=aten.index_put.default)))
    learned = learned_values(build.graph) if writes else set()
    for write in writes:
        whole, new, sizes = operand(write), argument(write, "values"), shape(write)
        # When only one sequence is chosen, a reshape drops its axis before the write.
        if packet(new) is aten.reshape and shape(operand(new)) == (1, *shape(new)):
            new = operand(new)
        if write in learned or len(sizes) < 3 or shape(new)[1:] != sizes[1:] or not build.can_compute(*sizes):
            continue
        if widened := _widened(new, write, build.before(write)):
            settings = {"dtype": torch.bool, "device": value(write).device}
            none = build.call(aten.full.default, build.sizes(sizes[:1]), False, **settings)
            one = build.call(aten.full.default, [], True, **settings)
            is_chosen = build.call(aten.index_put.default, none, argument(write, "indices"), one)
            marks = build.reshape(is_chosen, [sizes[0]] + [1] * len(sizes[1:]))
            redirect(write, build.call(aten.where.self, marks, widened, whole))
