"""Notices attention scores that are large enough to outweigh a mask's finite fill, such as -10000.

The padded model would then give weight to hidden keys, so the call must run padded. Each attention adds to a counter on
its own device if a row's largest score has passed a limit, and the call reads that counter once, at its end.
"""

import functools
import math

import torch
from torch import Tensor

from ragged_compile.core.remarks import Reason, Refusal

_OUTWEIGHS_ALL = -1e30
_MARGIN = 10  # We assume that a hidden key's score is at most this many times the largest visible one.


def strong_fill(dtype: torch.dtype) -> float:
    """Returns the threshold at or below which a mask's fill can't be undone by any score or bias."""
    return max(_OUTWEIGHS_ALL, torch.finfo(dtype).min / 2)


def limit_for(fill: float, dtype: torch.dtype) -> float:
    """Returns the size of score up to which a fill hides its keys, or 0 if it always does."""
    return -fill / _MARGIN if fill > strong_fill(dtype) else 0.0


def largest_input(score_limit: float) -> float:
    """Returns the size up to which a hidden row's input values are trusted to give it ordinary scores."""
    return score_limit / _MARGIN


def require_small_bias(bias: Tensor, fill: float, source: str) -> None:
    if fill > strong_fill(bias.dtype) and bias.numel() and bias.max() > -fill / 2:
        raise Refusal(Reason.UNSUPPORTED_ATTENTION, "a bias is large enough to undo the mask", source)


@functools.cache
def _count_on(device: torch.device) -> Tensor:
    """Returns the device's counter of attentions whose scores passed their limit.

    It is never reset, so that one call can't hide what another has found. It keeps one address, as CUDA graphs write to
    it.
    """
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int64, device=device)


def note_scores(largest: Tensor, limit: float) -> None:
    """Adds to the device's counter if some score is larger in size than `limit`.

    `largest` holds each row's largest score or its log-sum-exp, and -inf where a row sees no key.
    """
    if largest.numel():
        _count_on(largest.device).add_(largest.detach().nan_to_num(0, math.inf, 0).abs_().amax() > limit)


class ScoreWatch:
    """A snapshot of a device's counter, which must be taken before a call's first attention."""

    def __init__(self, device: torch.device) -> None:
        self._before = _count_on(device).clone()

    def has_passed_a_limit(self) -> bool:
        return bool(_count_on(self._before.device) != self._before)


def refusal(source: str) -> Refusal:
    return Refusal(Reason.LARGE_SCORES, "attention's scores are large enough to outweigh its mask's fill", source)
