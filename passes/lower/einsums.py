"""Rewrites an `einsum` that is a batched matrix product as `matmul`, which is the form that the mixers know.

einsum("bqhd,bkhd->bhqk", q, k)   ->   permute(q) @ permute(k)
"""

import math
import re

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.passes.graph.nodes import Builder, arguments, shape, value

_UNNAMED = "0123456789"  # These letters stand for the axes under "...".
_ONE_ROW = "^"  # This stands for the rows of a left operand that is a vector.


def _spelled_out(text: str, node: fx.Node) -> str:
    """Replaces "..." with a letter for each axis that it covers, counted from the last as broadcasting does."""
    return text.replace("...", _UNNAMED[: len(shape(node)) - len(text) + 3][::-1])


def _arranged(node: fx.Node, text: str, order: list[str], build: Builder) -> fx.Node:
    """Puts the axes that `text` names in this order. An axis that it doesn't name gets size 1."""
    moved = build.call(aten.permute.default, node, [text.index(letter) for letter in order if letter in text])
    return build.reshape(moved, [shape(node)[text.index(letter)] if letter in text else 1 for letter in order])


def as_matmul(node: fx.Node, build: Builder) -> fx.Node | None:
    """Returns the node's replacement, or None if it is no batched product over one axis."""
    equation, sources = arguments(node)[:2]
    if "->" not in equation or len(sources) != 2 or not build.can_compute(*shape(sources[0]), *shape(sources[1])):
        return None
    if value(sources[0]).dtype != value(sources[1]).dtype:
        return None
    *texts, result = map(_spelled_out, re.split(",|->", equation.replace(" ", "")), [*sources, node])
    shared = [letter for letter in result if all(letter in text for text in texts)]
    free = [letter for letter in result if letter not in shared]
    summed = {letter for text in texts for letter in text if letter not in result}
    if not (shared and free) or len(summed) != 1 or any(len(set(t)) < len(t) or summed - set(t) for t in texts):
        return None
    # The operand that gives the result's last free axis goes on the right.
    if free[-1] not in texts[1]:
        texts, sources = texts[::-1], sources[::-1]
    # Of the left operand's own axes the tokens give the rows, wherever the heads lie.
    sizes, columns = dict(zip(result, shape(node), strict=True)), free[-1]
    own = [letter for letter in reversed(free) if letter in texts[0]]
    rows = max(
        own, key=lambda x: sizes[x] if isinstance(sizes[x], int) and sizes[x] != 1 else math.inf, default=_ONE_ROW
    )
    batch = [letter for letter in result if letter not in (rows, columns)]
    if (len(free) != 2 or rows not in free) and (len(batch) > 2 or len({text[0] for text in (*texts, result)}) > 1):
        return None
    # An axis that only one operand has makes `matmul` repeat the other. That is worth it only for the heads of
    # multi-query attention, which are fewer than the tokens, unless there is only one token.
    tokens = sizes.get(rows, 0)
    for heads in (sizes[letter] for letter in batch if letter in free):
        if not isinstance(heads, int) or (isinstance(tokens, int) and tokens != 1 and heads > tokens):
            return None
    (inner,) = summed
    if len({shape(source)[text.index(inner)] for source, text in zip(sources, texts, strict=True)}) > 1:
        return None
    left = _arranged(sources[0], texts[0], [*batch, rows, inner], build)
    right = _arranged(sources[1], texts[1], [*batch, inner, columns], build)
    product, order = build.call(aten.matmul.default, left, right), [*batch, rows, columns]
    if rows not in result:
        product = build.reshape(product, [*shape(product)[:-2], shape(product)[-1]])
        order.remove(rows)
    return build.call(aten.permute.default, product, [*map(order.index, result)])
