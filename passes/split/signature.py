"""Writes down a graph's arguments as functions of its integer ones, so that the runtime can trace for all shapes."""

from typing import Any

import sympy
from torch import Tensor, fx

from ragged_compile._compat import expression, size_source
from ragged_compile.program import Signature, Size, TensorType


def signature_of(graph: fx.Graph) -> Signature:
    """Describes each argument in terms of the integer ones. An argument that can't be described so gets None."""
    examples = [expression(node.meta.get("val")) for node in graph.find_nodes(op="placeholder")]
    is_size = [isinstance(example, sympy.Symbol) and example.is_integer for example in examples]
    symbols = {example: at for at, example in enumerate(examples) if is_size[at]}

    def size(given: Any) -> Size | None:
        if isinstance(given := expression(given), int):
            return given
        follows = isinstance(given, sympy.Expr) and given.free_symbols <= symbols.keys()
        return size_source(given, list(symbols)) if follows else None

    def described(example: Any) -> Size | TensorType | None:
        if not isinstance(example, Tensor):
            return size(example)
        shape, stride = (tuple[Any, ...](map(size, sizes)) for sizes in (example.shape, example.stride()))
        return None if None in shape + stride else TensorType(shape, stride, example.dtype, example.device)

    return Signature(tuple(symbols.values()), tuple(map(described, examples)))
