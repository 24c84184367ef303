"""A graph's symbolic sizes and sets of rows, as they were on one run."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ragged_compile._compat import expression
from ragged_compile.ops.layout import Layout, Place
from ragged_compile.ops.row_expressions import Evaluator, Need, reads_of
from ragged_compile.ops.select import Selection
from ragged_compile.passes.graph.nodes import value


class Sizes:
    """The values that a graph's symbolic sizes had on one run."""

    def __init__(self, graph: fx.Graph, arguments: Sequence[Any]) -> None:
        given = zip(graph.find_nodes(op="placeholder"), arguments, strict=True)
        self._known = {expression(value(node)): size for node, size in given if isinstance(value(node), torch.SymInt)}
        self._known = {symbol: size for symbol, size in self._known.items() if isinstance(symbol, sympy.Symbol)}

    def __call__(self, size: Any) -> int:
        """Evaluates a size. One that depends on a tensor's values gives 0."""
        size = sympy.sympify(sympy.sympify(size).xreplace(self._known))
        return 0 if size.free_symbols else int(size)

    def layout(self, layout: Layout) -> Layout:
        return Layout(*(place and Place(place.dim, self(place.inner)) for place in layout))


def rows_in(need: Need, space: int, selection: Selection) -> Tensor:
    """Evaluates a need as a [sequences, columns] mask on the host, even one that `select` didn't have to read."""
    values, shapes = selection.values, selection.shapes
    reads = {atom: atom.read(values, *shapes[atom.space]).cpu() for atom in reads_of([need])}
    return Evaluator(values, shapes, reads)(need, space)
