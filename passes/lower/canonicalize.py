"""Gives each operation one spelling, and stops nodes from using a tensor only for its shape or type.

    a, b = x.chunk(2, -1); m = x.new_ones(x.size(1))   ->   a, b = slice(x, ...), slice(x, ...); m = full([s], 1)

A node that read only `x`'s size would otherwise make all of `x`'s rows needed. Aliasing is unchanged.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten, expression
from ragged_compile.ops.caches import write_columns
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    arguments,
    is_tensor,
    operand,
    packet,
    redirect,
    replace,
    shape,
    value,
)
from ragged_compile.passes.lower.einsums import as_matmul

# A rewrite returns the node's replacement, or None to leave it as it is.
Rewrite = Callable[[fx.Node, Builder], fx.Node | None]


def _reshape(node: fx.Node, build: Builder) -> fx.Node | None:
    changes_input = packet(node) in (aten.unsqueeze_, aten.squeeze_) and operand(node).op == "placeholder"
    if changes_input or value(node).dtype != value(operand(node)).dtype:
        return None
    if build.can_compute(*shape(node)):
        return build.respell(node, aten.reshape.default, operand(node), build.sizes(shape(node)))
    return build.respell(node, aten.reshape.default, *node.args) if node.target is aten.view.default else None


def _expand(node: fx.Node, build: Builder) -> fx.Node | None:
    if not build.can_compute(*shape(node)):
        return None
    return build.respell(node, aten.expand.default, operand(node), build.sizes(shape(node)))


def _permute(node: fx.Node, build: Builder) -> fx.Node:
    """Rewrites a transposing op as `permute`.

    It learns the order of the axes by applying the op to a tensor whose sizes number them.
    """
    numbered = torch.empty([axis + 2 for axis in range(value(node).ndim)], device="meta")
    order = [size - 2 for size in node.target(numbered, *node.args[1:]).shape]  # type: ignore[operator]
    return build.respell(node, aten.permute.default, operand(node), order)


def _convert(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites a conversion as `to(dtype)`, or as `clone` if it only copies. A change of device or layout stays."""
    source, result = value(operand(node)), value(node)
    if source.device != result.device or source.layout != result.layout:
        return None
    if source.dtype == result.dtype and _compat.storage_id(source) != _compat.storage_id(result):
        return build.call(aten.clone.default, operand(node))
    return build.cast(operand(node), result.dtype)


def _full(fill: Callable[[fx.Node], Any]) -> Rewrite:
    """Returns a rewrite that turns a node into `full`, with the value that `fill` gives for that node."""

    def rewrite(node: fx.Node, build: Builder) -> fx.Node | None:
        if not build.can_compute(*shape(node)):
            return None
        sizes, result = build.sizes(shape(node)), value(node)
        return build.call(aten.full.default, sizes, fill(node), dtype=result.dtype, device=result.device)

    return rewrite


def _fill(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites a fill, as in `x[:, 1] = 0`, so that it doesn't read the tensor that it overwrites."""
    fill: Any = node.args[1]
    if not is_tensor(fill):
        return _full(lambda node: fill)(node, build)
    if not build.can_compute(*shape(node)) or value(fill).device != value(node).device:
        return None
    spread = build.call(aten.expand.default, build.cast(fill, value(node).dtype), build.sizes(shape(node)))
    return build.call(aten.clone.default, spread, memory_format=torch.contiguous_format)


def _part(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites one result of `unbind` as a `select`, and one result of a split as a `slice`."""
    whole, index = arguments(node)
    if packet(whole) is aten.unbind:
        return build.call(aten.select.int, operand(whole), argument(whole, "dim"), index)
    if packet(whole) not in (aten.split, aten.split_with_sizes, aten.chunk, aten.unsafe_split, aten.tensor_split):
        return None
    dim = argument(whole, "dim")
    edges = [0, *itertools.accumulate(expression(part.shape[dim]) for part in value(whole))]
    bounds = edges[index : index + 2]
    if not build.can_compute(*bounds) or edges[-1] != shape(operand(whole))[dim]:  # `tensor_split`'s parts may overlap.
        return None
    return build.call(aten.slice.Tensor, operand(whole), dim, *build.sizes(bounds))


def _narrow(node: fx.Node, build: Builder) -> fx.Node | None:
    source, dim, start, length = node.args
    if not isinstance(start, int) or start < 0 or node.target is not aten.narrow.default:
        return None
    end = start + length if isinstance(length, int) else build.call(operator.add, length, start)
    return build.call(aten.slice.Tensor, source, dim, start, end)


def _repeat(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites `repeat`, `tile` and `repeat_interleave` as reshapes, an `expand` and a copy."""
    source = operand(node)
    if not (build.can_compute(*shape(node)) and value(source).ndim) or 0 in shape(node):
        return None
    if packet(node) is aten.repeat_interleave:
        if node.target is not aten.repeat_interleave.self_int or (dim := argument(node, "dim")) is None:
            return None
        if (each := rules.quotient(shape(node)[dim], shape(source)[dim])) is None:
            return None
        repeated = build.repeat_each(source, dim, each)
    else:
        sizes = (1,) * (value(node).ndim - value(source).ndim) + shape(source)
        if None in (times := [rules.quotient(*pair) for pair in zip(shape(node), sizes, strict=True)]):
            return None
        repeated = build.repeat(build.reshape(source, sizes), times, [1] * len(times))
    return build.call(aten.clone.default, repeated, memory_format=torch.contiguous_format)


def _masked_write(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites `x[mask] = fill` as `where`, if every marked place gets the same value."""
    target, (mask, *others), fill = arguments(node)[:3]
    if others or mask is None or value(mask).dtype != torch.bool or argument(node, "accumulate"):
        return None
    spare = value(target).ndim - value(mask).ndim
    if value(fill).ndim > spare or not build.can_compute(*shape(target)):
        return None
    # Dynamo doesn't learn that the mask's sizes are the target's, so the reshape says so.
    marks = build.reshape(mask, shape(target)[: value(mask).ndim] + (1,) * spare)
    return build.call(aten.where.self, marks, fill, target)


def _cache_write(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites `cache.scatter(2, positions[:, None, :, None].expand_as(new), new)` as `write_columns`."""
    if node.target is not aten.scatter.src:
        return None
    dim = argument(node, "dim") % max(1, value(node).ndim)
    if not 0 < dim < value(node).ndim - 1:
        return None
    cache, _, index, new = arguments(node)
    others = [axis for axis in range(1, value(node).ndim) if axis != dim]
    if shape(index) != shape(new) or any(shape(new)[axis] != shape(cache)[axis] for axis in (0, *others)):
        return None
    if any(rules.varies_along(index, axis) for axis in others) or not build.can_compute(*shape(new)):
        return None
    for axis in reversed(others):
        index = build.call(aten.select.int, index, axis, 0)
    return build.call(write_columns, cache, dim, index, new)


def _dropout(node: fx.Node, build: Builder) -> fx.Node | None:
    """Removes a dropout that drops nothing."""
    return operand(node) if not argument(node, "train") or argument(node, "p") == 0 else None


def _attention(node: fx.Node, build: Builder) -> fx.Node | None:
    """Gives a head axis to attention whose operands are [sequences, tokens, size]."""
    if {value(operand(node, position)).ndim for position in range(3)} != {3}:
        return None
    if argument(node, "enable_gqa") and len({shape(operand(node, position))[0] for position in range(3)}) > 1:
        return None  # The first axis holds heads in that case, and not sequences.

    def with_heads(source: fx.Node) -> fx.Node:
        return build.call(aten.unsqueeze.default, source, 1) if getattr(value(source), "ndim", 0) == 3 else source

    args, kwargs = fx.map_arg((node.args, node.kwargs), with_heads)
    return build.call(aten.squeeze.dim, build.call(node.target, *args, **kwargs), 1)


_FAMILIES: list[tuple[Rewrite, tuple[Any, ...]]] = [
    (_reshape, (aten.view, _compat.UNSAFE_VIEW.overloadpacket, aten.view_as, aten.reshape_as)),
    (_reshape, (aten.flatten, aten.unflatten, aten.ravel)),
    (_reshape, (aten.unsqueeze, aten.squeeze, aten.unsqueeze_, aten.squeeze_)),
    (_repeat, (aten.repeat, aten.tile, aten.repeat_interleave)),
    (as_matmul, (aten.einsum,)),
    (_masked_write, (aten.index_put,)),
    (_expand, (aten.expand_as, aten.broadcast_to)),
    (_permute, (aten.transpose, aten.t, aten.mT, aten.numpy_T, aten.movedim, aten.moveaxis, aten.swapaxes)),
    (_convert, (aten.to, aten.type_as, _compat.TO_COPY.overloadpacket)),
    (_full(lambda node: 0), (aten.zeros, aten.zero, aten.zeros_like, aten.new_zeros, aten.empty_like, aten.new_empty)),
    (_full(lambda node: 1), (aten.ones, aten.ones_like, aten.new_ones)),
    (_full(lambda node: argument(node, "fill_value")), (aten.full_like, aten.new_full)),
    (_full(lambda node: node.args[0]), (aten.scalar_tensor,)),
    (_fill, (aten.fill,)),
    (_part, (operator.getitem,)),
    (_narrow, (aten.narrow,)),
    (_cache_write, (aten.scatter,)),
    (_dropout, (aten.dropout, aten.dropout_, aten.feature_dropout, aten.alpha_dropout)),
    (_attention, (aten.scaled_dot_product_attention,)),
    (lambda node, build: operand(node), (aten.alias, aten.detach_)),
]
_REWRITES = {op: rewrite for rewrite, ops in _FAMILIES for op in ops}


def _scalar(node: fx.Node, build: Builder) -> Any:
    """Replaces a constant scalar with its value, and a tensor's size with arithmetic on the integer inputs."""
    expr = expression(value(node))
    if not isinstance(expr, sympy.Basic):
        return expr
    reads_size = packet(node) in (aten.sym_size, aten.sym_numel)
    return build.size(expr) if reads_size and build.can_compute(expr) else None


def canonicalize(build: Builder) -> None:
    for node in list(build.graph.nodes):
        previous = node.prev
        is_scalar = isinstance(value(node), int | float | torch.SymInt | torch.SymFloat)
        if node.op == "placeholder" and is_scalar and isinstance(expression(value(node)), int):
            redirect(node, expression(value(node)))  # This size turned out to be constant.
        elif node.op == "call_function" and "out" not in node.kwargs:
            rewrite = _scalar if is_scalar else _REWRITES.get(packet(node))
            replacement = rewrite(node, build.before(node)) if rewrite else None
            if replacement is not None:
                # A new node takes over the old fake value, because the fake values of later views share its storage.
                if replacement is node.prev is not previous:
                    replacement.meta["val"] = value(node)
                replace(node, replacement)
