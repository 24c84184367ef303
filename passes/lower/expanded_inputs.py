"""Spells out the repeats in an argument that the caller has expanded, so that no pass works on more than it holds.

mask [B, H, S, S] with strides (S, 0, 0, 1)   ->   mask[:, :1, :1].expand(B, H, S, S)
"""

from ragged_compile._compat import aten, expression
from ragged_compile.passes.graph.nodes import Builder, is_tensor, shape, value


def spell_out_expansions(build: Builder) -> None:
    """Dynamo guards on the strides. A gradient is owed for each repeat, so an argument that takes one is left alone."""
    first = next(node for node in build.graph.nodes if node.op != "placeholder")
    for node in filter(is_tensor, build.graph.find_nodes(op="placeholder")):
        sizes, readers = shape(node), [user for user in node.users if user.op != "output"]
        repeated = [
            dim
            for dim, stride in enumerate(value(node).stride())
            if expression(stride) == 0 and sizes[dim] not in (0, 1)
        ]
        if (
            not (repeated and readers and build.can_compute(*sizes))
            or node.meta["requires_grad"]
            or node.meta.get("is_partial")
        ):
            continue
        compact = node
        for dim in repeated:
            compact = build.before(first).call(aten.slice.Tensor, compact, dim, 0, 1)
        expanded = build.call(aten.expand.default, compact, build.sizes(sizes))
        for reader in readers:
            reader.replace_input_with(node, expanded)
