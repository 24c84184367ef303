"""Spells out the fused ops that torch.nn's attention layers use in inference, so that the passes can see inside."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import _compat

# This `mask_type` means a key padding mask. The others mean [queries, keys] and [batch, heads, queries, keys].
_KEY_PADDING = 1


def _attend(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, mask_type: int | None
) -> tuple[Tensor, Tensor]:
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:  # The fused ops take any non-zero value to mean hidden.
        hidden = mask.bool()
        scores = scores.masked_fill(hidden[:, None, None] if mask_type == _KEY_PADDING else hidden, float("-inf"))
    weights = scores.softmax(-1)
    return (weights @ v).transpose(1, 2).flatten(2), weights


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int,
    qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    q, k, v = map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    attended, weights = _attend(q, k, v, heads, mask, mask_type)
    return F.linear(attended, out_weight, out_bias), (weights.mean(1) if average else weights) if need_weights else None


def _encoder_layer(
    x: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float,
    norm_weight_1: Tensor, norm_bias_1: Tensor, norm_weight_2: Tensor, norm_bias_2: Tensor,
    up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attention(x: Tensor) -> Tensor:
        q, k, v = F.linear(x, qkv_weight, qkv_bias).chunk(3, -1)
        return F.linear(_attend(q, k, v, heads, mask, mask_type)[0], out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        activation = F.gelu if use_gelu else torch.relu
        return F.linear(activation(F.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, weight, bias in ((attention, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        norm = functools.partial(F.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    _compat.FUSED_ATTENTION: _multi_head_attention,
    _compat.FUSED_ENCODER_LAYER: _encoder_layer,
}
