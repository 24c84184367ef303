"""Scatters packed rows into padded tensors, and routes the gradients of those that are handed to the caller."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.ops.define import take_held
from ragged_compile.ops.layout import Places, Rows, layout_of, pack, sizes_if_whole, tokens_first


def _scatter(
    packed: Tensor, rows: Rows, unneeded: Tensor | None, places: Places, shape: list[int], order: list[int]
) -> Tensor:
    if unneeded is None and order == sorted(order) and sizes_if_whole(shape, rows, places):
        return packed.reshape(shape).clone(memory_format=torch.contiguous_format)
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    padded = packed.new_empty_strided(shape, strides).zero_()  # It is made from `packed`, so that vmap can batch it.
    # This is a view, since axes are only split and moved.
    target = tokens_first(padded, layout_of(places), rows.sequences, rows.columns)
    real = slice(rows.count)
    if target.is_contiguous():
        target.view(rows.sequences * rows.columns, *target.shape[2:]).index_copy_(0, rows.flat[real], packed[real])
    else:
        target[rows.sequence[real], rows.column[real]] = packed[real]
    if rows.repeats is not None:
        sequence, column, source = rows.repeats.unbind(1)
        target[sequence, column] = packed.index_select(0, source)
    if unneeded is not None:
        target[unneeded.unbind(1)] = packed.new_zeros(())
    return padded


def _left_out(packed: Tensor, rows: Rows, unneeded: Tensor | None) -> Tensor:
    """Marks the packed rows that an unpack doesn't copy."""
    marks = torch.arange(len(packed), device=packed.device) >= rows.count
    if unneeded is not None:
        marks |= torch.isin(rows.flat, unneeded[:, 0] * rows.columns + unneeded[:, 1])
    return marks.view(-1, *[1] * (packed.ndim - 1))


class _Unpack(torch.autograd.Function):
    """An unpack whose backward is a gather. Autograd's own, through writes to views, would copy the padded gradient."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, *where: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.held = where[:3]
        return _scatter(packed, *where)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        rows, unneeded, places = take_held(ctx)
        assert rows.repeats is None
        packed = None if gradient is None else pack(gradient, rows, places)
        if packed is not None and (unneeded is not None or rows.count < len(packed)):
            packed = packed.masked_fill(_left_out(packed, rows, unneeded), 0)
        return packed, None, None, None, None, None


def unpack(
    packed: Tensor, rows: Rows, unneeded: Tensor | None, places: Places, shape: list[int], order: list[int]
) -> Tensor:
    """Scatters packed rows into a new padded tensor, whose axes lie in memory in `order`.

    Rows outside the row set, and those in `unneeded`, are zero.
    """
    scatter = _Unpack.apply if packed.requires_grad and torch.is_grad_enabled() else _scatter
    return scatter(packed, rows, unneeded, places, shape, order)


class _Rejoin(torch.autograd.Function):
    """An identity on packed rows whose backward can make a detour through their padded copy.

    The detour costs a padded gradient, which may be as large as the logits, so it is taken only if the caller may look
    at that gradient.
    """

    @staticmethod
    def forward(ctx: Any, packed: Tensor, padded: Tensor, hooks: Any, *where: Any) -> Tensor:
        ctx.padded, ctx.hooks, ctx.held = weakref.ref(padded), hooks, where
        return packed.view_as(packed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        padded, where = ctx.padded(), take_held(ctx)
        others = [None] * (1 + len(where))
        if ctx.hooks or (padded is not None and padded.retains_grad) or _compat.backward_names_its_inputs():
            direct = gradient.masked_fill(~_left_out(gradient, *where[:2]), 0)
            return direct, _scatter(gradient, *where), *others
        return gradient, None, *others


def rejoin(packed: Tensor, padded: Tensor, *where: Any) -> Tensor:
    """Returns `packed` for the later layers, whose gradient then passes through `padded` as it would in eager.

    `padded` is the unpacked copy of `packed`, and `where` holds the other arguments that its unpack was given.
    """
    if not (padded.requires_grad and torch.is_grad_enabled()):
        return packed
    with padded.register_hook(lambda gradient: None) as handle:
        hooks = handle.hooks_dict_ref()  # The caller's hooks will be added to this dict, and may outlive the tensor.
    return _Rejoin.apply(packed, padded, hooks, *where)
