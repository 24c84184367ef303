"""Finds the outputs that share memory, since a caller's write to one must show in the others.

    return h, h[:, 1:]

Here the second output stays a view of the first, which is its *root*.
"""

import collections
import math
import operator
from collections.abc import Sequence

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import size_hint
from ragged_compile.passes.graph.nodes import is_tensor, operand, outputs, value


def _viewed_by(node: fx.Node) -> fx.Node | None:
    """Returns the tensor that `node` is a direct view of, or None."""
    source = operand(node).args[0] if node.target is operator.getitem else next(iter(node.args), None)
    is_view = is_tensor(source) and _compat.storage_id(value(source)) == _compat.storage_id(value(node))  # type: ignore[arg-type]
    return source if is_view and node.op == "call_function" else None  # type: ignore[return-value]


def _chain_of(node: fx.Node) -> list[fx.Node]:
    """Returns the node and each tensor that it is a view of, the nearest first."""
    return [node, *_chain_of(source)] if (source := _viewed_by(node)) else [node]


def _elements_in_memory(node: fx.Node) -> int:
    return size_hint(value(node).untyped_storage().nbytes()) // value(node).itemsize


def _overlap(nodes: Sequence[fx.Node]) -> bool:
    """Returns whether any two of the nodes share an element, at the example's sizes.

    Keys and values that were split from one projection share memory, but no element.
    """
    if any(_compat.is_sized_by_values(value(_chain_of(node)[-1])) for node in nodes):
        return True
    taken = torch.zeros(max(map(_elements_in_memory, nodes)), dtype=torch.bool, device="cpu")
    for fake in map(value, nodes):
        sizes, strides = (list(map(size_hint, each)) for each in (fake.shape, fake.stride()))
        own = taken.as_strided(sizes, strides, size_hint(fake.storage_offset()))
        if own.any():
            return True
        own.fill_(True)
    return False


class Aliases:
    """The outputs of a graph that share memory with each other or with an argument."""

    def __init__(self, graph: fx.Graph, computed: set[fx.Node], learned: set[fx.Node]) -> None:
        # It has the root of each output that is a view of another output, or of an argument.
        self.roots: dict[fx.Node, fx.Node] = {}
        self.views: set[fx.Node] = set()  # It holds those outputs, and the views on the way to them.
        self.tangled: set[fx.Node] = set()  # These outputs share memory in some other way, so they run padded.
        groups = collections.defaultdict(list)
        for node in sorted(computed.intersection(filter(is_tensor, outputs(graph)))):
            groups[_compat.storage_id(value(node))].append(node)
        for group in groups.values():
            base = _chain_of(group[0])[-1]
            root = base if base.op == "placeholder" else group[0]
            views = [node for node in group if node is not root]
            if views and self._can_follow(root, views, learned):
                self.roots |= dict.fromkeys(views, root)
                self.views.update(*(chain[: chain.index(root)] for chain in map(_chain_of, views)))
            elif views and (root is base or _overlap(group)):
                self.tangled.update(group)

    @staticmethod
    def _can_follow(root: fx.Node, views: Sequence[fx.Node], learned: set[fx.Node]) -> bool:
        """Returns whether each view can be made anew from `root` for the caller.

        The graph's own gradients wouldn't pass through such a new view.
        """
        is_dense = math.prod(map(size_hint, value(root).shape)) == _elements_in_memory(root)
        return (is_dense or root.op == "placeholder") and all(
            root in _chain_of(view)
            and value(view).dtype == value(root).dtype
            and not (view in learned and len(view.users) > 1)
            and not view.meta.get("is_plain")
            for view in views
        )
