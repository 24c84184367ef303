"""The CTC loss, as an op that Dynamo can trace.

torch's own op has a hidden result whose size depends on the values of its inputs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.define import define, no_double_backward


def _fake(
    log_probs: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int, reduction: str, *_: Any
) -> Tensor:
    return log_probs.new_empty(log_probs.shape[1:-1] if reduction == "none" else ())


ctc_loss = define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, "
    "str reduction, bool zero_infinity) -> Tensor",
    F.ctc_loss,
    _fake,
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Computes the loss again in order to use torch's own backward, which is cheap beside the model's layers."""
    if torch.is_grad_enabled():
        no_double_backward(ctx)
    log_probs, *others = ctx.saved_tensors
    with torch.enable_grad():
        log_probs = log_probs.detach().requires_grad_()
        loss = F.ctc_loss(log_probs, *others, *ctx.settings)
    return *torch.autograd.grad(loss, log_probs, gradient), *[None] * 6


torch.library.register_autograd(ctc_loss, _backward, setup_context=_remember)


def frames_read(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Returns `log_probs` with zeros in the frames past each sequence's length.

    The loss ignores those frames anyway, and the explicit mask shows which frames it needs.
    """
    if log_probs.ndim != 3:
        return log_probs
    read = torch.arange(log_probs.shape[0], device=log_probs.device)[:, None] < lengths.to(log_probs.device)
    return torch.where(read[..., None], log_probs, 0)
