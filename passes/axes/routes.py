"""Finds the tokens that a mask sends through an expert, and whose results go back to their own rows.

    at, slot = where(mask);  y[at] += weights[at, slot, None] * expert(x[at])

Each token goes alone, so one whose result isn't needed may drop out of the mask.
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
    sink: fx.Node  # writes the results into a copy of its first operand, whose tokens are in axis 0
    mask: fx.Node
    reads: dict[fx.Node, dict[fx.Node, int]]  # for each node that takes tokens: those operands, and their token axes


def _coordinate(node: Any) -> tuple[fx.Node, int] | None:
    """The op that lists a mask's marks, and the mask's axis along which `node` tells their places."""
    if not (
        isinstance(node, fx.Node) and node.op == "call_function" and getattr(node.args[0], "target", None) in _FINDERS
    ):
        return None
    finder = operand(node)
    if node.target is operator.getitem:
        return finder, arguments(node)[1]
    if node.target is aten.select.int and argument(node, "dim") in (1, -1):
        return finder, argument(node, "index") % shape(finder)[1]
    return (finder, 0) if is_a(node, Op.KEEPS_ORDER) and len(shape(node)) == 1 and shape(finder)[1] == 1 else None


def _indices(node: fx.Node) -> list[Any]:
    if node.target in (aten.index_select.default, aten.index_add.default):
        return [None] * (argument(node, "dim") % len(shape(node))) + [argument(node, "index")]
    return list(argument(node, "indices")) if node.target in (aten.index.Tensor, aten.index_put.default) else []


def _count_axis(node: fx.Node, can_compute: Callable[..., bool]) -> int | None:
    counted = [dim for dim, size in enumerate(shape(node)) if not can_compute(size)]
    return counted[0] if len(counted) == 1 and isinstance(shape(node)[counted[0]], sympy.Symbol) else None


def _keeps_tokens_apart(node: fx.Node, inside: set[fx.Node], can_compute: Callable[..., bool]) -> bool:
    if not is_tensor(node):  # the count of tokens may only be checked, or size a view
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
        if (
            index in given
            and operand(node) not in inside
            and all(x is index or (_coordinate(x) and x in inside) for x in given)
        ):
            reads[node] = {operand(node): indices.index(index)} | ({mask: 0} if mask is index else {})
        elif mask in node.all_input_nodes or not (_coordinate(node) or _keeps_tokens_apart(node, inside, can_compute)):
            return None
    written = arguments(sink)[2 if packet(sink) is aten.index_put else 3]
    if operand(sink) in inside or written not in inside or _count_axis(written, can_compute) != 0:
        return None
    reads[sink][operand(sink)] = 0
    return Route(sink, mask, reads) if len(shape(written)) == len(shape(sink)) else None


def routes_in(graph: fx.Graph, can_compute: Callable[..., bool]) -> dict[fx.Node, Route]:
    """By each node in their `reads`."""
    sinks = (node for node in graph.nodes if node.target in (aten.index_put.default, aten.index_add.default))
    return {node: route for sink in sinks if (route := _route_to(sink, can_compute)) for node in route.reads}
