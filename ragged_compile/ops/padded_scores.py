"""Run-time checks for an attention whose scores stay padded while the layers around it are packed."""

import math

import torch
from torch import Tensor

from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.ops import large_scores


def require_small(scores: Tensor, unread_queries: Tensor, limit: float, source: str) -> Tensor:
    """Returns `scores`, or refuses the call if those of a query that is read could outweigh the mask's fill.

    `scores` is [sequences, heads, queries, keys], with the fill already in it. `large_scores` explains the limit.
    """
    largest = scores.detach().amax(3).nan_to_num(0, neginf=0).abs().amax(1)
    if (largest.masked_fill(unread_queries, 0) > limit).any():
        raise large_scores.refusal(source)
    return scores


def hide(scores: Tensor, hidden_keys: Tensor, fill: float, source: str, *biases: Tensor) -> Tensor:
    """Returns `scores` with -inf in place of the mask's `fill`, or refuses the call if the biases could undo that."""
    if biases:
        large_scores.require_small_bias(torch.stack([bias.amax() for bias in biases]).relu().sum(), fill, source)
    return scores.masked_fill(hidden_keys[:, None, None], -math.inf)


def require_hidden(weights: Tensor, unread_queries: Tensor, hidden_keys: Tensor, source: str) -> Tensor:
    """Returns `weights`, or refuses the call if a query that is read gives weight to a hidden key.

    The scores of hidden keys come from rows that weren't computed.
    """
    strays = weights.detach().ne(0).any(1) & ~unread_queries[:, :, None] & hidden_keys[:, None]
    if strays.any():
        raise Refusal(Reason.HIDDEN_ROW, "a row that the model reads gives weight to a hidden key", source)
    return weights
