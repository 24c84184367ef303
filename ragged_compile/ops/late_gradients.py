"""Notices a gradient in the rows that an output lacks, and has the padded graph carry that part of it back."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile.ops.define import define, take_held
from ragged_compile.ops.layout import Places, layout_of, tokens_first

_found = threading.local()


class PaddedBackward:
    """The guards of one call share it. Its function is set after the call, once the outputs have their recipe."""

    gradients: Callable[[int, Tensor, Mapping[int, Tensor | None]], list[Tensor | None]]


def _look(by_token: Tensor, missing: Tensor) -> Tensor:
    features = list(range(2, by_token.ndim))
    largest = torch.maximum(by_token.amax(features), -by_token.amin(features)) if features else by_token.abs()
    # An overflow under GradScaler makes NaN of 0 * inf in rows that were rightly masked.
    is_read = (missing & (largest > 0) & largest.isfinite()).any()
    _found.is_read |= bool(is_read)
    return is_read


# It is an op with a side effect, because vmap can loop over an op, but can't branch on its result.
_look_for_a_read = define(
    "look_for_a_read(Tensor gradient, Tensor missing) -> Tensor", _look, lambda _, missing: missing.new_empty(())
)


def _reaches(gradient: Tensor, missing: Tensor, places: Places) -> bool:
    """A gradient that will be differentiated itself counts even where it is zero."""
    if gradient.requires_grad and torch.is_grad_enabled():
        return bool(missing.any())
    _found.is_read, found = False, gradient
    _look_for_a_read(
        tokens_first(found.abs() if found.is_complex() else found, layout_of(places), *missing.shape), missing
    )
    return _found.is_read


class _Guard(torch.autograd.Function):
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
                is_missing = torch.zeros(gradient.shape, dtype=torch.bool, device=missing.device)
                by_token = tokens_first(is_missing, layout_of(places), *missing.shape)
                by_token.copy_(missing[(..., *[None] * (by_token.ndim - 2))])
                late = backward.gradients(position, gradient.where(is_missing, 0), sources)
                gradient = gradient.masked_fill(is_missing, 0)
        return gradient, None, *late


def guard(
    padded: Tensor, missing: Tensor, places: Places, backward: PaddedBackward, position: int,
    numbers: Sequence[int], *sources: Tensor,
) -> Tensor:  # fmt: skip
    """`padded` is the output at `position`, and `sources` are the tensors with gradients that it was computed from.

    `numbers` tells which those are: an argument's position, or the complement of an earlier output's.
    """
    if not (padded.requires_grad and torch.is_grad_enabled() and padded.numel()):
        return padded
    return _Guard.apply(padded, (missing, places, backward, position, numbers), *sources)
