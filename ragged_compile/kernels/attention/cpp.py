"""Calls the C++ attention kernel, which is in cpu/cpp/attention.cpp."""

import struct

import torch
from torch import Tensor

from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention import dropout
from ragged_compile.kernels.attention.base import MAX_HEAD_DIM, AttentionKernel, clear_filler_rows
from ragged_compile.kernels.attention.call import AttentionCall, Gradients, broadcast_strides
from ragged_compile.kernels.cpu import build

_CALL = struct.Struct("8P5q13P14q2d")  # This is `Call` in attention.h.
_TYPES = (torch.float32, torch.bfloat16)


def _addresses(tensors: tuple[Tensor | None, ...]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def encoded(call: AttentionCall, gradients: tuple[Tensor | None, ...] = (None,) * 5) -> bytes:
    """Packs a call as the C++ reads it. It is valid only while the tensors live. The bias must be boolean or fp32."""
    q, k, v, plan, config, out, lse, bias, _, seed = call
    values, q_places, k_places = bias or (None,) * 3
    first = q, out, k, v, *plan.intervals, plan.device_offsets[0], plan.key_index
    later = None, None, None, lse, values, q_places, k_places, seed, *gradients
    return _CALL.pack(
        *_addresses(first), len(plan.q_offsets) - 1, *k.stride()[:2], *v.stride()[:2], *_addresses(later),
        _TYPES.index(config.dtype), *config[:4], torch.get_num_threads(), *q.stride()[:2],
        *((0,) * 4 if values is None else broadcast_strides(values)), values is not None and values.dtype == torch.bool,
        dropout.threshold(config.dropout), config.scale, dropout.keep_scale(config.dropout),
    )  # fmt: skip


def _launch(function: str, call: AttentionCall, gradients: tuple[Tensor | None, ...]) -> None:
    if call.bias and call.bias.values.dtype != torch.bool:
        call = call._replace(bias=call.bias._replace(values=call.bias.values.float()))
    getattr(build.library(), function)(encoded(call, gradients))


class CppKernel(AttentionKernel):
    """Our flash attention for the CPU."""

    name = "cpp"
    capturable = False

    def refusal(self, call: AttentionCall) -> str | None:
        config = call.config
        if config.device.type != "cpu" or cuda.of(config.device):
            return "it runs on the CPU"
        if config.dtype not in _TYPES or config.softcap or max(config.head_dim, config.value_dim) > MAX_HEAD_DIM:
            return f"it takes fp32 and bf16, head sizes up to {MAX_HEAD_DIM}, and no soft cap"
        if config.trains and config.dtype != torch.float32:
            return "its backward takes only fp32"
        if config.trains_bias:
            return "it gives no gradient to a bias"
        return build.refusal()

    def run(self, call: AttentionCall) -> None:
        _launch("forward", call, (None,) * 5)
        clear_filler_rows(call.plan, call.out, call.lse)

    def backward(self, call: AttentionCall, gradients: Gradients) -> None:
        _launch("backward", call, gradients[:5])
