"""Multiplies by a table that a model repeats for each sequence, as DeBERTa does, without the repeats.

    bmm(x, table.repeat(sequences, 1, 1).mT)   ->   ragged.linear_by_head(x, table)

The repeats depend on no packed value. So every layer's would be made before the first layer ran, and held until used.
"""

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.linear import linear_by_head
from ragged_compile.passes.graph.nodes import argument, arguments, operand, remove_dead_nodes, replace


def _repeated_table(product: fx.Node) -> fx.Node | None:
    """Returns the [1, heads, outputs, inputs] table whose repeats are a `bmm`'s second operand, if there is one."""
    turned = operand(product, 1)
    if turned.target is not aten.permute.default or list(argument(turned, "dims")) != [0, 2, 1]:
        return None
    joined = operand(turned)
    if joined.target is not aten.reshape.default or operand(joined).target is not aten.expand.default:
        return None
    table, repeated_sizes = arguments(operand(joined))[:2]
    sizes = spec.shape if (spec := table.meta.get("spec")) else ()
    is_repeated = len(sizes) == 4 and sizes == (1, *repeated_sizes[1:]) and sizes[2:] == (*arguments(joined)[1][1:],)
    return table if is_repeated and 0 not in sizes else None


def share_repeated_tables(graph: fx.Graph) -> None:
    """Rewrites each such product in a packed graph that needs no gradients."""
    for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if table := _repeated_table(product):
            with graph.inserting_before(product):
                own = graph.call_function(linear_by_head, (operand(product), table))
            own.meta = product.meta
            replace(product, own)
            remove_dead_nodes(graph)
