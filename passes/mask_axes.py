"""Rebuilds a mask's expression on [row, head, query, key] axes, with nothing expanded.

    (1 - keep[:, None, None, :].expand(B, 1, S, S)).bool()   ->   (1 - reshape(keep, [B, 1, 1, S])).bool()

In the result, a node's shape says what it depends on, and every node between the mask and its leaves is
pointwise. Only the nodes that the mask reader keeps are ever run.
"""

from typing import Any

import torch
from torch import fx

from ragged_compile._compat import aten, size_hint
from ragged_compile.ops.layout import Place
from ragged_compile.passes import rules
from ragged_compile.passes.nodes import Builder, argument, is_tensor, operand, packet, shape, value

ROW, HEAD, QUERY, KEY = range(4)
Roles = tuple[int | None, ...]  # which of the four each axis is; None for an axis of size 1

_MOVES = (aten.reshape, aten.unsqueeze, aten.squeeze, aten.permute, aten.expand)


def _is_count(node: fx.Node) -> bool:
    """Whether the node is 0, 1, 2, ... in some integer type."""
    if packet(node) is not aten.arange or value(node).is_floating_point():
        return False
    return argument(node, "start", 0) == 0 and argument(node, "step", 1) == 1


class MaskAxes:
    def __init__(self, build: Builder) -> None:
        self.build = build
        self.positions: dict[fx.Node, int] = {}  # the nodes that count along one axis
        self.leaves: set[fx.Node] = set()
        self._known: dict[tuple[fx.Node, Roles], fx.Node] = {}

    def of(self, mask: fx.Node) -> fx.Node:
        return self._rebuild(mask, tuple(range(4 - value(mask).ndim, 4)))

    def _rebuild(self, node: fx.Node, roles: Roles) -> fx.Node:
        roles = tuple(None if size == 1 else role for role, size in zip(roles, shape(node), strict=True))
        if (node, roles) not in self._known:
            self._known[node, roles] = self._see_through(node, roles) or self._leaf(node, roles)
        return self._known[node, roles]

    def _leaf(self, node: fx.Node, roles: Roles) -> fx.Node:
        order = sorted(range(len(roles)), key=lambda dim: roles[dim] or 0)
        sizes = [shape(node)[roles.index(role)] if role in roles else 1 for role in range(4)]
        present = [role for role in roles if role is not None]
        moved = node if present == sorted(present) else self.build.call(aten.permute.default, node, order)
        leaf = self.build.reshape(moved, sizes)
        self.leaves.add(leaf)
        if _is_count(node) and present:
            self.positions[leaf] = present[0]
        return leaf

    def _see_through(self, node: fx.Node, roles: Roles) -> fx.Node | None:
        if node.target is aten.full.default:
            return self.build.call(aten.full.default, [1] * 4, *node.args[1:], **node.kwargs)
        if packet(node) in (aten.tril, aten.triu):
            return self._triangle(node, roles)
        if node.target is aten.index.Tensor:
            return self._indexed_by_position(node, roles)
        links = rules.links_of(node)
        moves = packet(node) in _MOVES or self._repeats_single_axes(node)
        if not links or not (moves or rules.rule_of(node) is rules.pointwise):
            return None
        if packet(node) is aten.repeat:
            return self._rebuild(operand(node), roles)
        operands = {}
        for source, link in links.items():
            source_roles = self._roles_through(link, node, roles, source)
            if source_roles is None:
                return None
            # A tensor with no axes promotes differently, so it stays as it is.
            operands[source] = self._rebuild(source, source_roles) if source_roles or moves else source
        if moves:
            return operands[operand(node)]
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda used: operands.get(used, used))
        return self.build.call(node.target, *args, **kwargs) if roles else None

    @staticmethod
    def _repeats_single_axes(node: fx.Node) -> bool:
        if packet(node) is not aten.repeat or value(node).ndim != value(operand(node)).ndim:
            return False
        return all(old in (1, new) for old, new in zip(shape(operand(node)), shape(node), strict=True))

    @staticmethod
    def _roles_through(link: rules.Link, node: fx.Node, roles: Roles, source: fx.Node) -> Roles | None:
        result: list[int | None] = [None] * value(source).ndim
        for dim, (role, size) in enumerate(zip(roles, shape(node), strict=True)):
            place = rules.BROADCAST if role is None else link.to_operand(Place(dim), size)
            if isinstance(place, Place) and shape(source)[place.dim] == size:
                result[place.dim] = role
            elif place is not rules.BROADCAST:
                return None
        return tuple(result)

    def _count(self, size: Any, role: int, device: torch.device) -> fx.Node:
        return self._leaf(self.build.call(aten.arange.default, self.build.size(size), device=device), (role,))

    def _triangle(self, node: fx.Node, roles: Roles) -> fx.Node | None:
        if None in roles[-2:]:
            return None
        call, result = self.build.call, value(node)
        row, column = (self._count(shape(node)[d], roles[d] or 0, result.device) for d in (-2, -1))
        compare = aten.le.Scalar if packet(node) is aten.tril else aten.ge.Scalar
        inside = call(compare, call(aten.sub.Tensor, column, row), argument(node, "diagonal"))
        zero = call(aten.full.default, [1] * 4, 0, dtype=result.dtype, device=result.device)
        return call(aten.where.self, inside, self._rebuild(operand(node), roles), zero)

    def _indexed_by_position(self, node: fx.Node, roles: Roles) -> fx.Node | None:
        """transformers writes `keep[:, None, None, :]` as `keep[arange(B)[...], arange(S)[...]]`."""
        source, indices = operand(node), argument(node, "indices")
        if len(indices) != value(source).ndim or not all(is_tensor(i) and value(i).ndim for i in indices):
            return None
        source_roles: list[int | None] = []
        for dim, index in enumerate(indices):
            counted = self._rebuild(index, roles[len(roles) - value(index).ndim :])
            while packet(counted) is aten.add and counted.args[1] == 0:
                counted = operand(counted)
            role = self.positions.get(counted)
            if role is None and not (shape(source)[dim] == 1 and set(shape(counted)) == {1}):
                return None
            size = 1 if role is None else shape(counted)[role]
            if size != shape(source)[dim]:
                if role is None or size_hint(value(counted).shape[role]) > size_hint(value(source).shape[dim]):
                    return None  # out of range: that raises when it runs, not here
                source = self.build.call(aten.narrow.default, source, dim, 0, self.build.size(size))
            source_roles.append(role)
        present = [role for role in source_roles if role is not None]
        return self._rebuild(source, tuple(source_roles)) if len(set(present)) == len(present) else None
