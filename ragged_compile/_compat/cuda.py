"""Flash attention's ATen ops, and the CUDA allocator."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def varlen_flash_attention(
    qkv: Sequence[Tensor], offsets: Sequence[Tensor], longest: Sequence[int], scale: float,
    causal: bool = False, window: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the log-sum-exp as [heads, tokens]. The public `varlen_attn` differs between releases."""
    left, right = window or (None, None)
    return torch.ops.aten._flash_attention_forward.default(
        *qkv, *offsets, *longest, 0.0, causal, False, scale=scale, window_size_left=left, window_size_right=right
    )[:2]


def varlen_flash_backward(
    results: Sequence[Tensor], qkv: Sequence[Tensor], offsets: Sequence[Tensor], longest: Sequence[int], scale: float,
    causal: bool, window: tuple[int, int] | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`results` are the output's gradient, the output and the log-sum-exp."""
    (gradient, out, lse), (left, right) = results, window or (None, None)
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=out.device), out.new_empty(0, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward.default(
        gradient, *qkv, out, lse, *offsets, *longest, 0.0, causal, *no_dropout,
        scale=scale, window_size_left=left, window_size_right=right,
    )  # fmt: skip


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Before torch 2.13, an invalidated capture leaves the allocator still routing to its pool."""
    with contextlib.suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
