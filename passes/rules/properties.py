"""The table of ops' properties, such as being a view or a matrix product. An op that isn't listed has none.

A wrong property can give a wrong value, so the tests check each against the op's rule, its schema or its results.
"""

import enum
import math
from typing import Any

from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.ops.caches import write_columns
from ragged_compile.ops.dropout import attend_and_drop
from ragged_compile.ops.eager_calls import eagerly
from ragged_compile.ops.experts import expert_matmul
from ragged_compile.passes.graph.nodes import arguments, operand, packet, shape


class Op(enum.Flag):
    """The properties that an op can have."""

    MATMUL = enum.auto()  # It is a matrix product that can run per token, which is the work that packing saves.
    PAIRWISE = enum.auto()  # It is a product that can compare each token of a sequence with every other.
    CONVOLUTION = enum.auto()
    LAYER = enum.auto()  # Its result is an activation, though it is no matrix product.
    LOSS = enum.auto()  # It is a classification loss, with an `ignore_index`.
    VIEW = enum.auto()  # Its result may share its operand's memory.
    WHOLE_VIEW = enum.auto()  # It is a view that holds every element of its operand.
    KEEPS_ORDER = enum.auto()  # It keeps the same elements in the same order, so a write through it is a reshape.
    COPY = enum.auto()  # Its result equals its one operand whenever their shapes are equal.
    RELAYOUT = enum.auto()  # It changes only the memory layout, even for autograd.
    MOVES = enum.auto()  # Each element of its result is an operand's element, or a constant.
    JOIN = enum.auto()  # It puts its operands' rows side by side, as a cache does.
    OVERWRITES = enum.auto()  # It returns a new copy of its first operand, with a part replaced.
    KEEPS_ZEROS = enum.auto()  # A row of zeros gives a row of zeros, if there is no bias.
    INDEXES = enum.auto()  # It takes a tensor of indices, which may be out of range.
    DIVIDES = enum.auto()  # On integers, it raises if a divisor is zero.
    READS_STRIDES = enum.auto()  # Its result depends on its operand's memory layout.


_VIEW = Op.VIEW | Op.MOVES | Op.KEEPS_ZEROS
_RELAYOUT = Op.RELAYOUT | Op.COPY | Op.MOVES | Op.KEEPS_ZEROS

PROPERTIES: dict[Any, Op] = {
    aten.linear: Op.MATMUL | Op.KEEPS_ZEROS,
    aten.mm: Op.MATMUL,
    aten.addmm: Op.MATMUL,
    _compat.INT_MM.overloadpacket: Op.MATMUL,
    aten.matmul: Op.MATMUL | Op.PAIRWISE,
    aten.bmm: Op.MATMUL | Op.PAIRWISE,
    aten.baddbmm: Op.MATMUL | Op.PAIRWISE,
    aten.einsum: Op.MATMUL | Op.PAIRWISE,
    expert_matmul.overloadpacket: Op.MATMUL,
    aten.conv1d: Op.MATMUL | Op.CONVOLUTION,
    aten.conv2d: Op.LAYER | Op.CONVOLUTION,
    eagerly.overloadpacket: Op.LAYER,
    aten.embedding: Op.LAYER | Op.INDEXES,
    aten.scaled_dot_product_attention: Op.LAYER,
    attend_and_drop.overloadpacket: Op.LAYER,
    aten.cross_entropy_loss: Op.LOSS | Op.INDEXES,
    aten.nll_loss_nd: Op.LOSS | Op.INDEXES,
    aten.reshape: _VIEW | Op.WHOLE_VIEW | Op.KEEPS_ORDER,
    aten.permute: _VIEW | Op.WHOLE_VIEW,
    aten.expand: _VIEW | Op.WHOLE_VIEW,
    aten.slice: _VIEW,
    aten.select: _VIEW,
    aten.squeeze: Op.KEEPS_ORDER,  # This and `unsqueeze` survive lowering only if a size depends on a tensor's values.
    aten.unsqueeze: Op.KEEPS_ORDER,
    aten.clone: _RELAYOUT,
    aten.contiguous: _RELAYOUT | Op.KEEPS_ORDER,
    aten.detach: Op.COPY | Op.MOVES | Op.KEEPS_ORDER,
    aten.to: Op.MOVES | Op.KEEPS_ZEROS,
    aten.pad: Op.COPY | Op.MOVES,
    aten.cat: Op.COPY | Op.MOVES | Op.JOIN | Op.KEEPS_ZEROS,
    aten.stack: Op.MOVES,
    aten.roll: Op.MOVES,
    aten.flip: Op.MOVES,
    aten.slice_scatter: Op.MOVES | Op.OVERWRITES | Op.JOIN,
    aten.index_copy: Op.MOVES | Op.OVERWRITES | Op.JOIN,
    aten.index_put: Op.MOVES | Op.OVERWRITES | Op.JOIN,
    write_columns.overloadpacket: Op.MOVES | Op.OVERWRITES | Op.JOIN,
    aten.select_scatter: Op.MOVES | Op.OVERWRITES,
    aten.index: Op.INDEXES,
    aten.index_select: Op.INDEXES,
    aten.gather: Op.INDEXES,
    aten.scatter: Op.INDEXES,
    aten.scatter_add: Op.INDEXES,
    aten.one_hot: Op.INDEXES,
    aten.mul: Op.KEEPS_ZEROS,
    aten.neg: Op.KEEPS_ZEROS,
    aten.nan_to_num: Op.KEEPS_ZEROS,
    aten.relu: Op.KEEPS_ZEROS,
    aten.gelu: Op.KEEPS_ZEROS,
    aten.silu: Op.KEEPS_ZEROS,
    aten.tanh: Op.KEEPS_ZEROS,
    aten.div: Op.DIVIDES,
    aten.floor_divide: Op.DIVIDES,
    aten.remainder: Op.DIVIDES,
    aten.fmod: Op.DIVIDES,
    aten.as_strided: Op.READS_STRIDES,
    aten.as_strided_: Op.READS_STRIDES,
    aten.as_strided_copy: Op.READS_STRIDES,
    aten.as_strided_scatter: Op.READS_STRIDES,
}


def is_a(node: fx.Node, kinds: Op) -> bool:
    """Returns whether the node's op has any of the properties in `kinds`."""
    return bool(PROPERTIES.get(packet(node), Op(0)) & kinds)


def summed_length(node: fx.Node) -> Any:
    """Returns the multiplications for each element of the result, or 0 if the op is no product or convolution."""
    op = packet(node)
    if is_a(node, Op.CONVOLUTION):
        return math.prod(shape(operand(node, 1))[1:])
    if op is aten.einsum:
        equation, sources = arguments(node)[:2]
        operands, _, result = equation.replace(" ", "").partition("->")
        texts = [text.rpartition("...")[2] for text in operands.split(",")]
        sizes = {
            c: n for t, s in zip(texts, sources, strict=True) for c, n in zip(t[::-1], shape(s)[::-1], strict=False)
        }
        return math.prod(size for letter, size in sizes.items() if letter not in result)
    return shape(operand(node, int(op in (aten.addmm, aten.baddbmm))))[-1] if is_a(node, Op.MATMUL) else 0
