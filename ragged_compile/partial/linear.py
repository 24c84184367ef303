"""Runs a caller's linear layer on a partial tensor, such as a head after a graph break.

It skips the missing rows in both the forward and the backward.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.ops.host_transfer import to_device
from ragged_compile.partial.dispatch import DraftHolder, MakePartial, run_op
from ragged_compile.partial.memory import Draft


class _Linear(torch.autograd.Function):
    """A linear layer whose backward takes only the `real` rows, if the gradient is zero in the others."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, real: Tensor, wrap: MakePartial) -> Tensor:
        ctx.save_for_backward(x, weight, real)
        if bias is None:
            return run_op(aten.mm.default, (x, weight.t()), {}, wrap)
        return run_op(aten.addmm.default, (bias, x, weight.t()), {}, wrap)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, real = ctx.saved_tensors
        is_packed = type(gradient) is Tensor and not torch.is_grad_enabled() and _is_zero_outside(gradient, real)
        own = gradient.index_select(0, real) if is_packed else gradient
        by_x = own @ weight if ctx.needs_input_grad[0] else None
        if is_packed and by_x is not None:
            by_x = by_x.new_zeros(x.shape).index_copy_(0, real, by_x)
        by_weight = own.t() @ (x.index_select(0, real) if is_packed else x) if ctx.needs_input_grad[1] else None
        return by_x, by_weight, own.sum(0) if ctx.needs_input_grad[2] else None, None, None


def _is_zero_outside(gradient: Tensor, rows: Tensor) -> bool:
    try:
        return not torch.maximum(gradient.amax(1), -gradient.amin(1)).index_fill_(0, rows, 0).any()
    except RuntimeError:  # A batched gradient has no one value to branch on.
        return False


def packed_linear(wrap: MakePartial, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Computes `F.linear` on the real rows alone, or returns None where torch's own should run.

    torch's own gives the same result, but its backward takes every row.
    """
    parameters = [x for x in (weight, bias) if x is not None]
    are_plain = all(type(x) in (Tensor, nn.Parameter) and x.dtype == input.dtype for x in parameters)
    has_usual_sizes = weight.ndim == 2 and input.ndim > 1 and input.shape[-1] == weight.shape[1] and weight.numel()
    if not (isinstance(input, DraftHolder) and are_plain and has_usual_sizes and (bias is None or bias.ndim == 1)):
        return None
    if input.memory.is_watched or not input.is_floating_point() or torch.is_autocast_enabled(input.device.type):
        return None
    if _compat.in_transform() or _compat.in_forward_mode() or _compat.is_being_traced(()):
        return None
    rows = input.reshape(-1, input.shape[-1])
    draft = rows.as_operand() if isinstance(rows, DraftHolder) else rows
    if not (type(draft) is Draft and draft.missing.shape == (len(rows), 1)):
        return None
    real = to_device((~draft.missing[:, 0]).nonzero()[:, 0], input.device)
    return _compat.UNSAFE_VIEW(_Linear.apply(rows, weight, bias, real, wrap), (*input.shape[:-1], len(weight)))
