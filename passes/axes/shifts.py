"""Describes the ops that move tokens along the columns or read their neighbours, and so shift which rows are needed.

conv1d(x, w, padding=2), with 5 taps:  column j of the result reads columns j - 2 to j + 2 of x
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import fx

from ragged_compile._compat import aten, expression, guard_or_false
from ragged_compile.ops.caches import write_columns
from ragged_compile.ops.layout import Layout
from ragged_compile.ops.relative_positions import skew
from ragged_compile.passes.graph.nodes import argument, arguments, operand, packet, shape, value
from ragged_compile.passes.rules import Op, is_a

_UNFOLDING = "kernel_size", "dilation", "padding", "stride"


class Shift(NamedTuple):
    """The columns of an operand that each column of a result reads.

    Result column j reads the operand columns `j * stride + offset + t * dilation`, for each t below `taps`.
    """

    offset: Any = 0
    stride: int = 1
    taps: int = 1
    dilation: int = 1
    edge: str = "constant"  # This is `pad`'s mode, which says what a column outside the operand holds.
    columns: fx.Node | None = None  # If set, operand column j lands in result column `columns[..., j]` instead.


def setting_along(node: fx.Node, name: str, dim: int) -> Any:
    """Returns a convolution's stride, padding or dilation along one axis of its operand."""
    given = argument(node, name)
    return given[min(dim - 2, len(given) - 1)] if isinstance(given, list | tuple) else given


def _convolution(node: fx.Node, layout: Layout) -> dict[fx.Node, Shift] | None:
    assert layout.column
    dim, kernel = layout.column.dim, shape(operand(node, 1))
    if len(shape(node)) != len(kernel) or dim < 2 or (layout.sequence and layout.sequence.dim != 0):
        return None
    stride, padding, dilation = (setting_along(node, name, dim) for name in ("stride", "padding", "dilation"))
    if isinstance(padding, str):
        padding = dilation * (kernel[dim] - 1) // 2 if padding == "same" else 0
    if not all(isinstance(number, int) for number in (padding, stride, kernel[dim], dilation)):
        return None
    return {operand(node): Shift(-padding, stride, kernel[dim], dilation)}


def _unfolded(node: fx.Node, layout: Layout) -> dict[fx.Node, Shift] | None:
    """Returns the shift of `F.unfold` on an image one pixel wide, which lays each column's neighbours side by side."""
    taps, dilation, padding, stride = (setting_along(node, name, 2) for name in _UNFOLDING)
    across = [setting_along(node, name, 3) for name in ("kernel_size", "padding")]
    is_narrow = shape(operand(node))[3:] == (1,) and across == [1, 0]
    fits = is_narrow and layout.column and layout.column.dim == 2 and not (layout.sequence and layout.sequence.dim)
    return {operand(node): Shift(-padding, stride, taps, dilation)} if fits and not node.all_input_nodes[1:] else None


def _skewed(node: fx.Node, layout: Layout) -> dict[fx.Node, Shift] | None:
    assert layout.column
    rank = len(shape(node))
    fits = layout.column.dim == rank - 2 and not (layout.sequence and layout.sequence.dim >= rank - 2)
    return {operand(node): Shift(taps=argument(node, "reach"))} if fits else None


def _pad(node: fx.Node, layout: Layout) -> dict[fx.Node, Shift] | None:
    assert layout.column
    widths = list(argument(node, "pad")) + [0] * 2 * len(shape(node))
    before, after = ({len(shape(node)) - 1 - i: width for i, width in enumerate(widths[side::2])} for side in (0, 1))
    moves_sequences = layout.sequence and (before[layout.sequence.dim] != 0 or after[layout.sequence.dim] != 0)
    crops = argument(node, "mode") != "constant" and not all(isinstance(w, int) and w >= 0 for w in widths)
    if moves_sequences or crops or not isinstance(before[layout.column.dim], int):
        return None
    return {operand(node): Shift(-before[layout.column.dim], edge=argument(node, "mode"))}


def _joined(node: fx.Node, layout: Layout) -> dict[fx.Node, Shift] | None:
    assert layout.column
    parts, dim = argument(node, "tensors"), layout.column.dim
    if len(set(parts)) < len(parts) or any(len(shape(part)) != len(shape(node)) for part in parts):
        return None
    starts = itertools.accumulate((shape(part)[dim] for part in parts), initial=0)
    return {part: Shift(-start) for part, start in zip(parts, starts, strict=False)}


def _overwritten(node: fx.Node, layout: Layout) -> dict[fx.Node, Shift] | None:
    """Returns the shifts of `x[:, a:b] = y`.

    They say that `x` is read where `y` lands, which is needless but harmless.
    """
    shifts = {operand(node): Shift()}
    start = argument(node, "start") or 0
    start = value(start) if isinstance(start, fx.Node) else start
    if packet(node) is aten.slice_scatter and argument(node, "step") == 1 and guard_or_false(start >= 0):
        shifts[operand(node, 1)] = Shift(-expression(start))
    return None if node.args[0] is node.args[1] else shifts


def _written(node: fx.Node, layout: Layout) -> dict[fx.Node, Shift] | None:
    """Returns the shifts of `cache.index_copy(dim, columns, x)`, or of `cache[:, :, columns] = x`."""
    assert layout.column
    if packet(node) is aten.index_copy:
        cache, dim, columns, new = arguments(node)
    else:
        cache, (*skipped, columns), new = arguments(node)[:3]
        dim = len(skipped)
        if any(skipped) or columns is None or argument(node, "accumulate") or value(columns).dtype != torch.int64:
            return None
    dim %= len(shape(node))
    fits = len(shape(columns)) == 1 and shape(new) == (*shape(cache)[:dim], *shape(columns), *shape(cache)[dim + 1 :])
    if not fits or dim != layout.column.dim or new is cache:
        return None
    return {cache: Shift(), new: Shift(columns=columns)}


def shifts_of(node: fx.Node, layout: Layout) -> dict[fx.Node, Shift] | None:
    """Returns the shift of each operand that otherwise has the result's layout, or None if `node` is no such op."""
    assert layout.column
    op = packet(node)
    if is_a(node, Op.CONVOLUTION):
        return _convolution(node, layout)
    if op is aten.im2col:
        return _unfolded(node, layout)
    if node.target is skew:
        return _skewed(node, layout)
    if node.target is write_columns:
        has_layout = layout.column.dim == argument(node, "dim") and not (layout.sequence and layout.sequence.dim)
        fits = has_layout and node.args[0] is not node.args[3]
        return {operand(node): Shift(), operand(node, 3): Shift(columns=operand(node, 2))} if fits else None
    if op is aten.pad:
        return _pad(node, layout)
    if node.target in (aten.index_copy.default, aten.index_put.default):
        return _written(node, layout)
    if op not in (aten.cat, aten.slice_scatter, aten.select_scatter):
        return None
    if argument(node, "dim") % len(shape(node)) != layout.column.dim:
        return None
    return _joined(node, layout) if op is aten.cat else _overwritten(node, layout)
