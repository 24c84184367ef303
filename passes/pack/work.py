"""Counts the multiplications of a graph's linear layers, for `stats().saved_work`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import expression
from ragged_compile.passes.graph.nodes import example_of, is_tensor, shape, value
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.pack.row_sets import RowSets
from ragged_compile.passes.rules import Op, is_a, quotient, summed_length

_LAYER_NAMES = ("linear", "matmul", "mm", "addmm", "conv1d")


@dataclasses.dataclass(frozen=True)
class PaddedWork:
    """The number of multiplications in the padded graph, as a function of its integer arguments."""

    source: str
    positions: tuple[int, ...]

    @staticmethod
    def of(counts: Sequence[Any], sizes: Sequence[Any]) -> "PaddedWork":
        """Sums the layers' `counts`, leaving out any that depends on a tensor's values.

        `sizes` are the graph's example inputs.
        """
        symbols = {expression(size): at for at, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
        total = sympy.Add(*(count for count in map(sympy.sympify, counts) if count.free_symbols <= symbols.keys()))
        used = list(total.free_symbols)
        return PaddedWork(_compat.size_source(total, used), tuple(symbols[symbol] for symbol in used))

    def __call__(self, arguments: Sequence[Any]) -> int:
        return int(_compat.evaluate_size(self.source, *[arguments[at] for at in self.positions]))


def _layers(analysis: Analysis) -> dict[fx.Node, Any]:
    """Returns the number of multiplications in each product of input values with a weight."""

    def is_layer(node: fx.Node) -> bool:
        has_weight = any(is_tensor(source) and source not in analysis.data for source in node.all_input_nodes)
        return node in analysis.data and is_a(node, Op.MATMUL) and has_weight

    layers = filter(is_layer, analysis.module.graph.nodes)
    return {node: math.prod(shape(node)) * summed_length(node) for node in layers}


def padded_work(analysis: Analysis) -> PaddedWork:
    inputs = analysis.module.graph.find_nodes(op="placeholder")
    return PaddedWork.of(list(_layers(analysis).values()), [value(node) for node in inputs])


def unlowered_work(graph: fx.Graph) -> PaddedWork:
    """Counts the work in a graph of Dynamo's that wasn't lowered, from the products that take a parameter directly."""
    counts = []
    for node in graph.nodes:
        result = example_of(node)
        if getattr(node.target, "__name__", node.target) not in _LAYER_NAMES or not isinstance(result, Tensor):
            continue
        for weight in map(example_of, node.all_input_nodes):
            if isinstance(weight, torch.nn.Parameter) and weight.ndim > 1:
                outputs = result.shape[1 if weight.ndim == 3 else -1]
                product = math.prod(map(expression, (*result.shape, *weight.shape)))
                counts.append(quotient(product, expression(outputs)) or 0)
    return PaddedWork.of(counts, [example_of(node) for node in graph.find_nodes(op="placeholder")])


def work_per_token(row_sets: RowSets) -> list[int]:
    """Returns, for each row set, the multiplications that skipping one token saves."""
    totals, hint = [0] * len(row_sets.members), row_sets.needs.axes.hint
    for node, count in _layers(row_sets.needs.analysis).items():
        if node in row_sets.needs.packed:
            space = row_sets.tokens(node).space
            totals[row_sets.index(space)] += hint(count) // hint(space.sequences * space.columns)
    return totals
