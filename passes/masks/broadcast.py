"""Rebuilds a mask's expression on [sequence, head, query, key] axes, with nothing expanded.

    (1 - keep[:, None, None, :].expand(B, 1, S, S)).bool()   ->   (1 - reshape(keep, [B, 1, 1, S])).bool()

In the result, a node's shape says what it depends on, and every node between the mask and its leaves is
pointwise. Only the nodes that the mask reader keeps are ever run.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from ragged_compile._compat import aten, size_hint
from ragged_compile.ops.layout import Place
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import Builder, argument, is_tensor, operand, packet, shape, value
from ragged_compile.passes.rules import Op, is_a

SEQUENCE, HEAD, QUERY, KEY = range(4)


class Factor(NamedTuple):
    """One of a mask's four logical axes, and where a tensor keeps it. Several may be flattened into one real axis."""

    role: int  # It is SEQUENCE, HEAD, QUERY or KEY.
    place: Place
    size: Any


Factors = tuple[Factor, ...]  # Together, one tensor's factors identify each of its elements.


def _is_count(node: fx.Node) -> bool:
    """Returns whether the node is 0, 1, 2, ... in some integer type."""
    if packet(node) is not aten.arange or value(node).is_floating_point():
        return False
    return argument(node, "start", 0) == 0 and argument(node, "step", 1) == 1


def _in_memory_order(factors: Factors) -> list[Factor]:
    """Sorts the factors by their axis, and within an axis from the outermost to the innermost.

    An outer factor's `inner` is a multiple of the `inner` of every factor inside it.
    """

    def depth(factor: Factor) -> int:
        neighbours = (other for other in factors if other.place.dim == factor.place.dim)
        return sum(rules.quotient(other.place.inner, factor.place.inner) is not None for other in neighbours)

    return sorted(factors, key=lambda factor: (factor.place.dim, depth(factor)))


def _through(link: rules.Link, factors: Factors, source: fx.Node) -> Factors | None:
    """Returns the factors of the operand `source`, given those of the op's result.

    Returns None if the op mixes one of them, or if they don't account for every element of the operand.
    """
    places = [link.to_operand(factor.place, factor.size) for factor in factors]
    kept = tuple(f._replace(place=place) for f, place in zip(factors, places, strict=True) if isinstance(place, Place))
    whole = rules.quotient(math.prod(shape(source)), math.prod(factor.size for factor in kept)) == 1
    return kept if whole and rules.MIXED not in places else None


class MaskAxes:
    """Rebuilds masks on the four logical axes. Masks that share a subexpression share its rebuilt nodes too."""

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.positions: dict[fx.Node, int] = {}  # It maps each rebuilt `arange` to the axis that it counts along.
        self._known: dict[tuple[fx.Node, Factors], fx.Node] = {}

    def of(self, mask: fx.Node) -> fx.Node:
        """Returns the rebuilt form of `mask`."""
        missing = 4 - value(mask).ndim
        factors = tuple(Factor(missing + dim, Place(dim), size) for dim, size in enumerate(shape(mask)) if size != 1)
        return self._rebuild(mask, factors)

    def _rebuild(self, node: fx.Node, factors: Factors) -> fx.Node:
        if (node, factors) not in self._known:
            self._known[node, factors] = self._see_through(node, factors) or self._leaf(node, factors)
        return self._known[node, factors]

    def _leaf(self, node: fx.Node, factors: Factors) -> fx.Node:
        """Permutes and reshapes the node onto the four axes, without looking at how it was computed."""
        leaf, stored = node, _in_memory_order(factors)
        order = sorted(range(len(stored)), key=lambda axis: stored[axis].role)
        if order != sorted(order):
            leaf = self.build.call(aten.permute.default, self.build.reshape(node, [f.size for f in stored]), order)
        sizes = {factor.role: factor.size for factor in factors}
        leaf = self.build.reshape(leaf, [sizes.get(role, 1) for role in range(4)])
        if _is_count(node) and len(factors) == 1:
            self.positions[leaf] = factors[0].role
        return leaf

    def _see_through(self, node: fx.Node, factors: Factors) -> fx.Node | None:
        """Rebuilds the node from its rebuilt operands. Returns None if it must be taken as a leaf."""
        if node.target is aten.full.default:
            return self.build.call(aten.full.default, [1] * 4, *node.args[1:], **node.kwargs)
        if packet(node) in (aten.tril, aten.triu):
            return self._triangle(node, factors)
        if node.target is aten.index.Tensor:
            return self._indexed_by_position(node, factors)
        links, moves = rules.links_of(node), is_a(node, Op.WHOLE_VIEW)
        if not links or not (moves or (rules.rule_of(node) is rules.pointwise and value(node).ndim)):
            return None
        operands = {}
        for source, link in links.items():
            source_factors = _through(link, factors, source)
            if source_factors is None:
                return None
            # A tensor with no axes promotes differently, so it stays as it is.
            operands[source] = self._rebuild(source, source_factors) if value(source).ndim or moves else source
        if moves:
            return operands[operand(node)]
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda used: operands.get(used, used))
        return self.build.call(node.target, *args, **kwargs)

    def _count(self, factor: Factor, device: torch.device) -> fx.Node:
        count = self.build.call(aten.arange.default, self.build.size(factor.size), device=device)
        return self._leaf(count, (factor._replace(place=Place(0)),))

    def _triangle(self, node: fx.Node, factors: Factors) -> fx.Node | None:
        """Rewrites `tril` or `triu` as a comparison of positions, which the mask reader can turn into a band."""
        call, result = self.build.call, value(node)
        last_two = [factor for factor in _in_memory_order(factors) if factor.place.dim >= result.ndim - 2]
        if tuple(factor.size for factor in last_two) != shape(node)[-2:]:
            return None
        row, column = (self._count(factor, result.device) for factor in last_two)
        compare = aten.le.Scalar if packet(node) is aten.tril else aten.ge.Scalar
        inside = call(compare, call(aten.sub.Tensor, column, row), argument(node, "diagonal"))
        zero = call(aten.full.default, [1] * 4, 0, dtype=result.dtype, device=result.device)
        return call(aten.where.self, inside, self._rebuild(operand(node), factors), zero)

    def _indexed_by_position(self, node: fx.Node, factors: Factors) -> fx.Node | None:
        """Rewrites indexing by `arange`s as a view of the indexed tensor.

        transformers writes `keep[:, None, None, :]` as `keep[arange(B)[...], arange(S)[...]]`.
        """
        source, indices = operand(node), argument(node, "indices")
        if len(indices) != value(source).ndim or not all(is_tensor(i) and value(i).ndim for i in indices):
            return None
        source_factors = []
        for dim, index in enumerate(indices):
            index_factors = _through(rules.Aligned(rules.broadcast(shape(index), shape(node))), factors, index)
            counted = index if index_factors is None else self._rebuild(index, index_factors)
            while packet(counted) is aten.add and counted.args[1] == 0:
                counted = operand(counted)
            is_reshaped_count = packet(counted) is aten.reshape and _is_count(operand(counted))
            if shape(source)[dim] == 1 and is_reshaped_count and not index_factors:
                continue
            role = self.positions.get(counted)
            if role is None or size_hint(value(counted).shape[role]) > size_hint(value(source).shape[dim]):
                return None  # An index that is out of range must raise when the graph runs, and not here.
            source_factors.append(Factor(role, Place(dim), shape(counted)[role]))
            if source_factors[-1].size != shape(source)[dim]:
                source = self.build.call(aten.narrow.default, source, dim, 0, self.build.size(source_factors[-1].size))
        distinct = len({factor.role for factor in source_factors}) == len(source_factors)
        return self._rebuild(source, tuple(source_factors)) if distinct else None
