"""Works out what each output of a packed graph lacks, and what the graph needs of its partial arguments."""

from torch import fx

from ragged_compile.ops.boundary import Boundary, StepCache, TokenRows
from ragged_compile.ops.row_expressions import ALL, NONE, Need
from ragged_compile.passes.graph.nodes import outputs, source_line
from ragged_compile.passes.pack.row_sets import RowSets


def first_positions(graph: fx.Graph) -> dict[fx.Node, int]:
    """Returns the first position of each node among the outputs, in the order in which the graph computes them."""
    returned = outputs(graph)
    return {node: returned.index(node) for node in sorted(graph.output_node().all_input_nodes)}


def _token_rows(row_sets: RowSets, node: fx.Node, position: int, rows: Need) -> TokenRows:
    inputs, (space, layout) = row_sets.needs.inputs, row_sets.needs.axes.tokens[node]
    return TokenRows(position, inputs.index(space), inputs.by_ref(layout), rows, source_line(node))


def _step_caches(row_sets: RowSets, arguments: dict[fx.Node, int], returned: dict[fx.Node, int]) -> list[StepCache]:
    """Returns the partial arguments that are caches, of which a decode step reads only the keys that its mask shows."""
    found = []
    for step, plan in enumerate(row_sets.steps):
        for mixer in row_sets.plans[plan]:
            for cache, grown in mixer.caches_read_by_mask.items():
                if cache.meta.get("is_partial"):
                    found.append(StepCache(arguments[cache], step, tuple(returned[x] for x in grown if x in returned)))
    return list(dict.fromkeys(found))


def boundary_of(row_sets: RowSets) -> Boundary:
    needs, graph = row_sets.needs, row_sets.needs.analysis.module.graph
    arguments = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    returned = first_positions(graph)
    missing = {node: rows for node in returned if (rows := needs.missing_from(node)) != NONE}
    caches, needed, whole = _step_caches(row_sets, arguments, returned), [], []
    for node, position in arguments.items():
        rows = needs.of[node] if node.meta.get("is_partial") else NONE
        if rows == NONE or any(cache.position == position for cache in caches):
            continue
        tokens = needs.axes.tokens.get(node)
        if rows != ALL and tokens and tokens.space.spans(tokens.layout) and not needs.axes.is_step:
            needed.append(_token_rows(row_sets, node, position, rows))
        else:
            whole.append(position)
    roots = needs.analysis.aliases.roots.items()
    return Boundary(
        omitted=tuple(_token_rows(row_sets, node, returned[node], rows) for node, rows in missing.items()),
        views={returned[view]: arguments[root] if root in arguments else ~returned[root] for view, root in roots},
        needed=tuple(needed),
        caches=tuple(caches),
        needed_whole=tuple(whole),
        omits_only_skipped_rows=all(
            node in needs.packed and needs.unpacked[node] == row_sets.members[needs.axes.tokens[node].space]
            for node in missing
        ),
    )
