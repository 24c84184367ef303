"""Notices a gradient in the rows that an output lacks, and backpropagates that part of it through the padded graph."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile.ops.boundary import spread
from ragged_compile.ops.define import define, take_held
from ragged_compile.ops.layout import Places, layout_of, tokens_first

_found = threading.local()


class PaddedBackward:
    """Holds the function that backpropagates through the padded graph, for all the guards of one call.

    The function is set after the call, once the outputs have their recipe.
    """

    gradients: Callable[[int, Tensor, Mapping[int, Tensor | None]], list[Tensor | None]]


def _look(by_token: Tensor, missing: Tensor) -> Tensor:
    features = list(range(2, by_token.ndim))
    largest = torch.maximum(by_token.amax(features), -by_token.amin(features)) if features else by_token.abs()
    # Only finite values count, since an overflow under GradScaler gives 0 * inf = NaN in rows that were rightly masked.
    is_read = (missing & (largest > 0) & largest.isfinite()).any()
    _found.is_read |= bool(is_read)
    return is_read


# This op reports by a side effect, because vmap can loop over an op but can't branch on its result.
_look_for_a_read = define(
    "look_for_a_read(Tensor gradient, Tensor missing) -> Tensor", _look, lambda _, missing: missing.new_empty(())
)


def _reaches(gradient: Tensor, missing: Tensor, places: Places) -> bool:
    """Tells whether a gradient reaches a missing row. One that will itself be differentiated counts even where zero."""
    if gradient.requires_grad and torch.is_grad_enabled():
        return bool(missing.any())
    _found.is_read = False
    real = gradient.abs() if gradient.is_complex() else gradient
    _look_for_a_read(tokens_first(real, layout_of(places), *missing.shape), missing)
    return _found.is_read


class _Guard(torch.autograd.Function):
    """An identity whose backward sends the missing rows' gradient to the sources, through the padded graph."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, settings: tuple[Any, ...], *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.count, numbers = len(sources), settings[-1]
        ctx.held = *settings[:-1], {at: x if at >= 0 else None for at, x in zip(numbers, sources, strict=True)}
        return padded.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        held, late = take_held(ctx), [None] * ctx.count
        if gradient is not None:
            missing, places, backward, position, sources = held
            if _reaches(gradient, missing, places):
                is_missing = spread(missing, layout_of(places), gradient.shape)
                late = backward.gradients(position, gradient.where(is_missing, 0), sources)
                gradient = gradient.masked_fill(is_missing, 0)
        return gradient, None, *late


def guard(
    padded: Tensor, missing: Tensor, places: Places, backward: PaddedBackward, position: int,
    numbers: Sequence[int], *sources: Tensor,
) -> Tensor:  # fmt: skip
    """Returns the output `padded`, with a backward that diverts any gradient in its `missing` rows to the padded graph.

    `position` is its place among the outputs, and `sources` are the tensors with gradients that it was computed from.
    `numbers` identifies each of those, by an argument's position or by `~position` of an earlier output.
    """
    if not (padded.requires_grad and torch.is_grad_enabled() and padded.numel()):
        return padded
    return _Guard.apply(padded, (missing, places, backward, position, numbers), *sources)
