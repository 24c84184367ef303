"""Gives one symbol to sizes that the model assumes are equal, and has Dynamo guard on their equality.

    memory: [s1, S, D];  memory.view(s0, -1, D), with s0 from another input   ->   s1 is s0

Each input comes with size symbols of its own, and tokens can't be followed from one symbol to another.
"""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten, expression, size_hint
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import argument, is_sdpa, is_tensor, operand, packet, symbols_in, value

Pairs = Iterator[tuple[Any, Any]]


def _of_attention(node: fx.Node) -> Pairs:
    """Yields the pairs of sizes that should agree among attention's operands: batch sizes, and key counts."""
    query, key, values = (value(operand(node, position)).shape for position in range(3))
    yield from ((key[0], query[0]), (values[0], query[0]), (values[-2], key[-2]))
    if (mask := argument(node, "attn_mask")) and value(mask).ndim:
        yield key[-2], value(mask).shape[-1]


def _unshared(first: Any, second: Any, inputs: dict[Any, torch.SymInt]) -> Pairs:
    """Pairs each symbol that only `first` has with one that only `second` has, and whose example value is the same."""
    own, others = symbols_in(first), symbols_in(second)
    candidates = [size for symbol, size in inputs.items() if symbol in others - own]
    for size in [size for symbol, size in inputs.items() if symbol in own - others]:
        at = next((at for at, other in enumerate(candidates) if size_hint(other) == size_hint(size)), None)
        if at is not None:
            yield size, candidates.pop(at)


def _of_product(node: fx.Node, inputs: dict[Any, torch.SymInt]) -> Pairs:
    """Yields the symbols to equate, axis by axis, between the operands of an elementwise product.

    If the operands were flattened, Dynamo knows only that the products of their sizes are equal.
    """
    for sizes in zip(*(value(source).shape[::-1] for source in node.all_input_nodes), strict=False):
        yield from _unshared(sizes[:1], sizes[1:], inputs)


def _simplify_broadcast(node: fx.Node) -> None:
    """Rewrites a size that is a sum as the plain symbol that it is broadcast with.

    A mask that was joined from blocks has the sum of their lengths as its size, and would pass that on to the scores.
    """
    reversed_shapes = [value(source).shape[::-1] for source in node.all_input_nodes if is_tensor(source)]
    for sizes in zip(*reversed_shapes, strict=False):
        plain = [size for size in sizes if isinstance(expression(size), sympy.Symbol) and size_hint(size) > 1]
        for size in sizes if plain else ():
            is_sum = isinstance(expression(size), sympy.Add) and symbols_in([size]) == symbols_in(plain[:1])
            if is_sum and size_hint(size) == size_hint(plain[0]):
                _compat.write_as(size, plain[0])


def _simplify_features(linear: fx.Node) -> None:
    """Rewrites the symbolic width of a linear layer's input as the constant width of its weight.

    Frames that were stacked by `reshape(B, S // 8, -1)` have a width that only seems to vary with S.
    """
    given, taken = (value(operand(linear, at)).shape[-1] for at in (0, 1))
    if isinstance(taken, int) and size_hint(given) == taken and symbols_in([given]) and not expression(given).is_Symbol:
        _compat.write_as(given, taken)


def equate_sizes(graph: fx.Graph) -> None:
    given = [value(node) for node in graph.find_nodes(op="placeholder")]
    inputs = {expression(size): size for size in given if isinstance(size, torch.SymInt)}
    for node in graph.nodes if inputs else ():
        if node.target is aten.linear.default:
            _simplify_features(node)
        if rules.rule_of(node) is rules.pointwise:
            _simplify_broadcast(node)
        if is_sdpa(node):
            pairs = _of_attention(node)
        elif packet(node) in (aten.view, aten.reshape) and isinstance(node.args[1], list):
            pairs = _unshared(value(operand(node)).shape, _compat.tree_leaves(fx.map_arg(node.args[1:], value)), inputs)
        elif node.target is aten.mul.Tensor and all(map(is_tensor, node.args)):
            pairs = _of_product(node, inputs)
        else:
            continue
        for own, other in pairs:
            if expression(own) != expression(other) and size_hint(own) == size_hint(other) > 1:
                # This adds the guard. It is written as a difference so that the terms that they share cancel.
                bool(own - other == 0)
                # A guard on strides leaves sizes such as Max(1, s + 1), so prefer the form that has no Max.
                for odd, plain in (own, other), (other, own):
                    if "Max" in str(expression(odd)) and "Max" not in str(expression(plain)):
                        _compat.write_as(odd, plain)
