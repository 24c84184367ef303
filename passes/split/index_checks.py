"""Checks a CPU piece's indices before Inductor's code uses them.

    embedding(table, ids)   ->   embedding(table, check_index(ids, len(table)))

Inductor's own check throws inside an OpenMP region, which would abort the process.
"""

import copy

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.indices import check_index
from ragged_compile.passes.graph.nodes import argument, arguments, packet
from ragged_compile.passes.rules import Op, is_a


def with_checked_indices(piece: fx.Graph) -> fx.Graph:
    """Returns a copy of the piece with a check before each op that indexes, or the piece itself if it has none."""
    if not any(is_a(node, Op.INDEXES) for node in piece.nodes):
        return piece
    graph = copy.deepcopy(piece)
    for node in [node for node in graph.nodes if is_a(node, Op.INDEXES)]:
        op, args = packet(node), arguments(node)
        if is_a(node, Op.LOSS):
            index, dim = args[1], 1
        elif op is aten.index:
            index, dim = args[1][-1], len(args[1]) - 1
        else:
            index, dim = args[0] if op is aten.one_hot else argument(node, "index") or args[1], argument(node, "dim", 0)
        with graph.inserting_before(node):
            size = args[1] if op is aten.one_hot else graph.call_function(aten.sym_size.int, (args[0], dim))
            allowed = op is aten.index, argument(node, "ignore_index", 0)
            node.replace_input_with(index, graph.call_function(check_index, (index, size, *allowed)))
    return graph
