"""Counts the floating-point operations of one run's matrix products and attentions, padded and as they ran."""

import math
from typing import Any

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.debug.sizes import Sizes
from ragged_compile.frontend.compiled_graph import GraphRun
from ragged_compile.ops.experts import expert_matmul
from ragged_compile.ops.row_expressions import NONE
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import arguments, operand, packet, shape


def _summed_length(node: fx.Node) -> Any:
    """How many products each element of the result sums; 0 if the op is no matrix product."""
    op = packet(node)
    if op in (aten.conv1d, aten.conv2d):
        return math.prod(shape(operand(node, 1))[1:])
    if op is aten.einsum:
        equation, sources = arguments(node)[:2]
        operands, _, result = equation.replace(" ", "").partition("->")
        texts = [text.rpartition("...")[2] for text in operands.split(",")]
        sizes = {
            c: n for t, s in zip(texts, sources, strict=True) for c, n in zip(t[::-1], shape(s)[::-1], strict=False)
        }
        return math.prod(size for letter, size in sizes.items() if letter not in result)
    if op in (*rules.MATRIX_PRODUCTS, aten.baddbmm) or node.target is expert_matmul:
        return shape(operand(node, int(op in (aten.addmm, aten.baddbmm))))[-1]
    return 0


def count_flops(run: GraphRun) -> tuple[int, int]:
    """Of the forward pass. Padded attention counts every pair, as a dense mask makes it."""
    needs, row_sets, selection = run.variant.needs, run.variant.row_sets, run.selection
    if needs is None:
        return 0, 0
    analysis, padded, packed = needs.analysis, 0, 0
    size = Sizes(analysis.module.graph, run.arguments)
    for node in analysis.module.graph.nodes:
        attention = analysis.attentions.get(node)
        if node.op != "call_function" or needs.of[node] == NONE:
            continue
        if attention and (node in needs.packed or attention.softmax is None):
            per_pair = 2 * size(shape(attention.query)[-1] + shape(attention.value)[-1])
            whole = done = per_pair * size(math.prod(shape(node)[:-1]) * shape(attention.key)[-2])
            if selection and node.name in run.attended:
                plan, config = run.attended[node.name]
                done = per_pair * config.heads * int((plan.intervals[1] - plan.intervals[0]).clamp(min=0).sum())
        elif (length := _summed_length(node)) != 0:
            whole = done = 2 * size(math.prod(shape(node)) * length)
            if selection and row_sets and node in needs.packed:
                row_set = row_sets.index(row_sets.tokens(node).space)
                done = whole * selection.counts[row_set] // math.prod(selection.shapes[row_set])
        else:
            continue
        padded, packed = padded + whole, packed + done
    return padded, packed
