"""What is traced in place of those functions of torch's that would break the graph."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.core.stand_in import ModuleCall
from ragged_compile.ops import ctc

_HARMLESS = "activation", _compat.REPLICATE


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any,
    blank: int = 0, reduction: str = "mean", zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    """The `where` names the frames that the loss reads."""
    frames, labels = torch.as_tensor(input_lengths), torch.as_tensor(target_lengths)
    if torch.is_autocast_enabled(log_probs.device.type) and log_probs.dtype != torch.float64:
        log_probs = log_probs.float()
    if log_probs.ndim == 3:
        read = torch.arange(log_probs.shape[0], device=log_probs.device)[:, None] < frames.to(log_probs.device)
        log_probs = torch.where(read[..., None], log_probs, 0)
    return ctc.ctc_loss(log_probs, targets, frames, labels, blank, reduction, zero_infinity)


def causal_hint(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """Given no hint, torch.nn's layers compare the mask with a causal one. Using the mask itself gives the same."""
    return is_causal is True


def _has_torchs_own_layers(stack: Any) -> bool:
    """Another layer may go by the hint alone."""
    layers = list(getattr(stack, "layers", [None]))
    if not all(type(layer) in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer) for layer in layers):
        return False
    set_on_layers = (own for layer in layers for name, own in vars(layer).items() if name not in _HARMLESS)
    is_replaced = any(callable(own) and not isinstance(own, ModuleCall) for own in set_on_layers)
    attentions = [layer.self_attn for layer in layers]
    return not is_replaced and all(type(x) is nn.MultiheadAttention and "forward" not in vars(x) for x in attentions)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {F.ctc_loss: ctc_loss}  # also for eager code's calls


def install() -> None:
    _compat.substitute(F.ctc_loss, ctc_loss, None)
    _compat.substitute_causal_hint(causal_hint, _has_torchs_own_layers)
    _compat.settle_flag(F.scaled_dot_product_attention, "is_causal")
