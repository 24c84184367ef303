"""Packs a convolution along the columns. It runs between the pieces, from one row set to another."""

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.convolution import convolve, windows_of
from ragged_compile.passes.axes.shifts import setting_along
from ragged_compile.passes.graph.nodes import argument, operand, shape
from ragged_compile.passes.pack.builder import PackedBuilder


def packed_convolution(node: fx.Node, new: PackedBuilder) -> fx.Node:
    """Adds a convolution that computes only the needed rows of `node`, and returns its packed result."""
    row_sets, needs, source = new.row_sets, new.row_sets.needs, operand(node)
    own, given, shift = row_sets.tokens(node), row_sets.tokens(source), needs.axes.shifts[node][source]
    assert own.layout.column
    dim, is_packed, axes = own.layout.column.dim, source in needs.packed, range(2, len(shape(node)))
    spaces = row_sets.index(own.space), row_sets.index(given.space)
    rows = row_sets.kept(needs.of[node]), row_sets.kept(needs.convolved[node])
    span = (shift.taps - 1) * shift.dilation + 1
    windows = new.once(windows_of, new.selection, spaces, rows, is_packed, shift.stride, span, -shift.offset)
    stride, dilation = ([setting_along(node, name, axis) for axis in axes] for name in ("stride", "dilation"))
    padding = [0 if axis == dim else setting_along(node, "padding", axis) for axis in axes]
    features = [needs.axes.hint(size) for axis, size in enumerate(shape(source)) if axis not in (0, dim)]
    x = new.to_rows(source, given) if is_packed else new.padded[source]
    weight, bias = (new.padded.get(argument(node, name)) for name in ("weight", "bias"))
    groups = argument(node, "groups")
    result = new.call(convolve, x, weight, bias, windows, features, dim, stride, padding, dilation, groups)
    form = new.form(node, own)
    return new.from_rows(new.call(aten.reshape.default, result, form.gathered.view_sizes), own.space, form)
