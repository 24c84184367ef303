"""Finds the tokens that a mask sends through an expert, and whose results go back to their own rows.

    at, slot = where(mask);  y[at] += weights[at, slot, None] * expert(x[at])

The expert treats each token independently, so a token whose result isn't needed may be dropped from the mask.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.layout import Place
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import argument, arguments, is_tensor, operand, packet, shape, value
from ragged_compile.passes.rules import Op, is_a

_FINDERS = aten.where.default, aten.nonzero_numpy.default, aten.nonzero.default


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """The path of the tokens that one mask selects, from where they are gathered to where they are written back."""

    sink: fx.Node  # This writes the results into a copy of its first operand, whose tokens are in axis 0.
    mask: fx.Node
    # Each node that takes tokens maps to the operands that hold them, and each operand to its token axis.
    reads: dict[fx.Node, dict[fx.Node, int]]


def _coordinate(node: Any) -> tuple[fx.Node, int] | None:
    """Recognises one coordinate of a mask's true elements, as `where(mask)[0]` is.

    Returns the op that lists those elements and the mask's axis that `node` gives positions along, or None.
    """
    is_call = isinstance(node, fx.Node) and node.op == "call_function"
    if not (is_call and getattr(node.args[0], "target", None) in _FINDERS):
        return None
    finder = operand(node)
    if node.target is operator.getitem:
        return finder, arguments(node)[1]
    if node.target is aten.select.int and argument(node, "dim") in (1, -1):
        return finder, argument(node, "index") % shape(finder)[1]
    return (finder, 0) if is_a(node, Op.KEEPS_ORDER) and len(shape(node)) == 1 and shape(finder)[1] == 1 else None


def _indices(node: fx.Node) -> list[Any]:
    """Returns an indexing op's indices, one for each leading axis, with None for an axis that it skips."""
    if node.target in (aten.index_select.default, aten.index_add.default):
        return [None] * (argument(node, "dim") % len(shape(node))) + [argument(node, "index")]
    return list(argument(node, "indices")) if node.target in (aten.index.Tensor, aten.index_put.default) else []


def _count_axis(node: fx.Node, can_compute: Callable[..., bool]) -> int | None:
    """Returns the axis that counts the selected tokens: the only one whose size depends on a tensor's values."""
    counted = [dim for dim, size in enumerate(shape(node)) if not can_compute(size)]
    return counted[0] if len(counted) == 1 and isinstance(shape(node)[counted[0]], sympy.Symbol) else None


def _keeps_tokens_apart(node: fx.Node, inside: set[fx.Node], can_compute: Callable[..., bool]) -> bool:
    """Returns whether a node on the route treats each selected token independently."""
    if not is_tensor(node):  # The count of tokens may only be checked, or give a view its size.
        return all(not is_tensor(user) or is_a(user, Op.WHOLE_VIEW) for user in node.users) and node.op != "output"
    if (dim := _count_axis(node, can_compute)) is None:
        return False
    if packet(node) in (aten.squeeze, aten.unsqueeze):
        return True
    links = rules.links_of(node) or {}
    places = {source: link.to_operand(Place(dim), shape(node)[dim]) for source, link in links.items()}
    return bool(links) and all(
        at == (Place(_count_axis(source, can_compute)) if source in inside else rules.BROADCAST)  # type: ignore[arg-type]
        for source, at in places.items()
    )


def _route_to(sink: fx.Node, can_compute: Callable[..., bool]) -> Route | None:
    """Returns the route that ends in the write `sink`, or None if there is none."""
    index, *others = _indices(sink) or [None]
    if others or index is None or len(shape(index)) != 1 or not can_compute(*shape(sink)):
        return None
    if value(index).dtype == torch.bool:
        mask, inside, reads = index, set(), {sink: {index: 0}}
        pending = [user for user in mask.users if user is not sink]
    elif found := _coordinate(index):
        finder, axis = found
        mask, inside, reads = operand(finder), {finder}, {finder: {operand(finder): axis}, sink: {}}
        pending = list(finder.users) if len(mask.users) == 1 else [sink.graph.output_node()]
    else:
        return None
    steps = set()
    while pending:
        if (node := pending.pop()) is not sink and node not in steps:
            steps.add(node)
            pending += node.users
    inside |= steps
    for node in steps:
        indices = _indices(node) if packet(node) in (aten.index, aten.index_select) else []
        given = [each for each in indices if each is not None]
        gathers_tokens = index in given and operand(node) not in inside
        if gathers_tokens and all(x is index or (_coordinate(x) and x in inside) for x in given):
            reads[node] = {operand(node): indices.index(index)} | ({mask: 0} if mask is index else {})
        elif mask in node.all_input_nodes or not (_coordinate(node) or _keeps_tokens_apart(node, inside, can_compute)):
            return None
    written = arguments(sink)[2 if packet(sink) is aten.index_put else 3]
    if operand(sink) in inside or written not in inside or _count_axis(written, can_compute) != 0:
        return None
    reads[sink][operand(sink)] = 0
    return Route(sink, mask, reads) if len(shape(written)) == len(shape(sink)) else None


def routes_in(graph: fx.Graph, can_compute: Callable[..., bool]) -> dict[fx.Node, Route]:
    """Finds the graph's routes, and maps each node in a route's `reads` to that route."""
    sinks = (node for node in graph.nodes if node.target in (aten.index_put.default, aten.index_add.default))
    return {node: route for sink in sinks if (route := _route_to(sink, can_compute)) for node in route.reads}
