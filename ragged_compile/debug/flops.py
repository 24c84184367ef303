"""Counts the floating-point operations of one run's matrix products and mixers, padded and as they ran."""

import math

from ragged_compile.frontend.checking.sizes import Sizes
from ragged_compile.frontend.variant import GraphRun
from ragged_compile.ops.row_expressions import NONE
from ragged_compile.passes.graph.nodes import shape
from ragged_compile.passes.rules import summed_length


def count_flops(run: GraphRun) -> tuple[int, int]:
    """Returns the FLOPs of the forward pass: those that a padded run takes, and those that this run took."""
    needs, row_sets, selection = run.variant.needs, run.variant.row_sets, run.selection
    if needs is None:
        return 0, 0
    analysis, padded, packed = needs.analysis, 0, 0
    size = Sizes(analysis.module.graph, run.arguments)
    for node in analysis.module.graph.nodes:
        mixer, ran = analysis.mixers.get(node), run.attended.get(node.name) if selection else None
        if node.op != "call_function" or needs.of[node] == NONE:
            continue
        if mixer and node is mixer.output and (counts := mixer.flops(size, node in needs.packed, ran)):
            whole, done = counts
        elif (length := summed_length(node)) != 0:
            whole = done = 2 * size(math.prod(shape(node)) * length)
            if selection and row_sets and node in needs.packed:
                row_set = row_sets.index(row_sets.tokens(node).space)
                done = whole * selection.counts[row_set] // math.prod(selection.shapes[row_set])
        else:
            continue
        padded, packed = padded + whole, packed + done
    return padded, packed
