"""Computes a linear head and its cross-entropy a chunk of rows at a time, so that only one chunk's logits exist."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# These bound a chunk's size. With fewer rows, most of the time would go on reading the weight.
_MOST_LOGITS, _LEAST_ROWS = 1 << 23, 128


def chunked_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, between: Sequence[tuple[Any, ...]], target: Tensor, *settings: Any
) -> Tensor:
    """Returns each row's loss, in `target`'s shape.

    `between` holds the pointwise ops that are applied to the logits, each with its constants. With several chunks, the
    backward computes each chunk's logits again.
    """
    classes, ignore_index, smoothing = settings

    def losses(rows: Tensor, labels: Tensor) -> Tensor:
        # The weight is cast for each chunk, so that the chunks' gradients add up in the weight's own precision.
        logits = F.linear(rows, weight.to(rows.dtype), bias)
        for op, *constants in between:
            logits = op(logits, *constants)
        return F.cross_entropy(
            logits, labels, classes, ignore_index=ignore_index, reduction="none", label_smoothing=smoothing
        )

    rows, labels, size = x.reshape(-1, x.shape[-1]), target.flatten(), max(_LEAST_ROWS, _MOST_LOGITS // len(weight))
    if len(rows) <= size:
        return losses(rows, labels).view(target.shape)
    chunks = zip(rows.split(size), labels.split(size), strict=True)
    parts = [checkpoint(losses, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    return torch.cat(parts).view(target.shape)
