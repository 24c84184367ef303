"""Divides a piece's nodes into runs for the C++ kernels, marked `meta["is_native"]`, and runs for torch.

    embedding, add, layer_norm, linear, cos, mul   ->   [embedding, cos], [add, layer_norm, linear, mul]

A run goes to the C++ kernels only if it has a matrix product.
"""

import operator
from typing import Any

from torch import fx

from ragged_compile import _compat
from ragged_compile.passes.graph.nodes import is_random, operand
from ragged_compile.passes.native.spellings import PRODUCTS
from ragged_compile.passes.native.translate import is_translatable, spec_of


class Carver:
    """Divides the pieces of one graph. Layers repeat, so it remembers which ops can be translated."""

    def __init__(self) -> None:
        self._verdicts: dict[str, bool] = {}

    def _is_translatable(self, node: fx.Node) -> bool:
        described: Any = {source: (spec_of(source), source.target is _compat.INT_MM) for source in node.all_input_nodes}
        operands = fx.map_arg((node.args, node.kwargs), described.__getitem__)
        key = repr((node.target, operands, [user.target for user in node.users]))
        if key not in self._verdicts:
            self._verdicts[key] = is_translatable(node)
        return self._verdicts[key]

    def carve(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """Marks the nodes, and returns them in their new order.

        Each runs as late as it can, so that what torch must do comes first.
        """
        if any(map(is_random, nodes)) or not any(node.target in PRODUCTS for node in nodes):
            return nodes
        depths: dict[fx.Node, int] = {}  # Runs are numbered from the end, and the even ones are native.
        for node in reversed(nodes):
            users = {depths.get(user, -1) for user in node.users}
            depth, spec = max([0, *users]), spec_of(node)
            is_native = self._is_translatable(node)
            if spec and spec.token_dim is None:  # A `RowProgram` can return only values that have tokens.
                is_native = is_native and users == {depth} and depth % 2 == 0
            depths[node] = depth + (depth % 2 == is_native)
        # Only tensors pass between parts, so an item stays with the op whose tuple it comes from.
        for node in (node for node in nodes if node.target is operator.getitem):
            depths[node] = depths.get(operand(node), depths[node])
        with_products = {depth for node, depth in depths.items() if node.target in PRODUCTS and depth % 2 == 0}
        for node in nodes:
            node.meta.update(is_native=depths[node] in with_products, spec=spec_of(node))
        return sorted(nodes, key=lambda node: -depths[node])
