"""Makes it explicit that the caller has expanded an argument, so that no pass works on the repeated elements.

mask [B, H, S, S] with strides (S, 0, 0, 1)   ->   mask[:, :1, :1].expand(B, H, S, S)
"""

from ragged_compile._compat import aten, expression
from ragged_compile.passes.graph.nodes import Builder, is_tensor, shape, value


def spell_out_expansions(build: Builder) -> None:
    """Slices each input down to one entry along its axes of stride 0, and expands it again in the graph.

    That is safe because Dynamo guards on the strides. An input that requires a gradient is left alone, as each repeat
    is owed a gradient of its own.
    """
    first = next(node for node in build.graph.nodes if node.op != "placeholder")
    for node in filter(is_tensor, build.graph.find_nodes(op="placeholder")):
        sizes, readers = shape(node), [user for user in node.users if user.op != "output"]
        strides = map(expression, value(node).stride())
        repeated = [dim for dim, stride in enumerate(strides) if stride == 0 and sizes[dim] not in (0, 1)]
        if not (repeated and readers and build.can_compute(*sizes)):
            continue
        if node.meta["requires_grad"] or node.meta.get("is_partial"):
            continue
        compact = node
        for dim in repeated:
            compact = build.before(first).call(aten.slice.Tensor, compact, dim, 0, 1)
        expanded = build.call(aten.expand.default, compact, build.sizes(sizes))
        for reader in readers:
            reader.replace_input_with(node, expanded)
