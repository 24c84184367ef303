"""Launches the Triton kernels. The registry chooses the forward's tiling."""

import math
from typing import Any

import torch

from ragged_compile.kernels.attention import dropout
from ragged_compile.kernels.attention.base import MAX_HEAD_DIM, AttentionKernel
from ragged_compile.kernels.attention.call import AttentionCall, Gradients, broadcast_strides
from ragged_compile.kernels.attention.family import attention_family
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.attention.triton import split_keys
from ragged_compile.kernels.attention.triton.tiles import backward_constants, forward_constants, forward_tilings
from ragged_compile.kernels.registry import Kernel, is_order_fixed
from ragged_compile.kernels.triton_support import launch, triton_refusal, triton_reluctance

# Where a kernel won't read a tensor, any pointer stands in for it.


def _strides(call: AttentionCall) -> list[int]:
    return [stride for heads in (call.q, call.k, call.v) for stride in heads.stride()[:2]]


def _unit(call: AttentionCall) -> int:
    """Returns the unit in which a kernel is given the strides, from which it learns their alignment."""
    return math.gcd(8, *_strides(call))


def _score_arguments(call: AttentionCall, unit: int) -> tuple[Any, ...]:
    strides = (stride // unit for stride in _strides(call))
    bias: tuple[Any, ...] = call.out, call.plan.table, call.plan.table, 0, 0, 0, 0
    if call.bias:
        values = call.bias.values.view(torch.uint8) if call.bias.values.dtype == torch.bool else call.bias.values
        bias = values, *call.bias[1:], *broadcast_strides(values)
    return call.config.scale, *strides, call.config.softcap, *bias


def _dropout_arguments(call: AttentionCall) -> tuple[Any, ...]:
    rate = call.config.dropout
    return call.plan.table if call.seed is None else call.seed, dropout.threshold(rate), dropout.keep_scale(rate)


def _key_index(plan: Plan) -> torch.Tensor:
    return plan.table if plan.key_index is None else plan.key_index


def _attend(call: AttentionCall, tiling: int, mends: bool = False) -> None:
    from ragged_compile.kernels.attention.triton.forward import attention

    (q, k, v, plan, config, out, lse, *_), unit = call, _unit(call)
    constants = forward_constants(config, plan.indexed, forward_tilings(config)[tiling], lse is not None, mends)
    segments = len(plan.q_offsets) - 1
    grid = q.shape[0] // constants["BLOCK_M"] + segments + 1, config.heads
    tensors = q, k, v, out, out if lse is None else lse, *plan.intervals, plan.device_offsets[0], _key_index(plan)
    arguments = *tensors, segments, q.shape[0], *_score_arguments(call, unit), *_dropout_arguments(call)
    launch(config.device, attention[grid], *arguments, UNIT=unit, **constants)


def mend(call: AttentionCall) -> None:
    """Repairs a library kernel's output in one pass: it zeros the rows with no key, and recomputes any with a NaN."""
    _attend(call, 0, mends=True)


class _TilingKernel(Kernel[AttentionCall]):
    """Triton's forward with one of its tilings, so that the registry can time them against each other."""

    def __init__(self, number: int) -> None:
        self.name, self._number = f"tiling {number}", number

    def refusal(self, call: AttentionCall) -> str | None:
        return None if self._number < len(forward_tilings(call.config)) else "there are fewer tilings"

    def run(self, call: AttentionCall) -> None:
        _attend(call, self._number)


_FIRST = _TilingKernel(0)
TILINGS = attention_family("Triton's attention", [_FIRST, _TilingKernel(1), _TilingKernel(2)], _FIRST)


class TritonKernel(AttentionKernel):
    """Our flash attention for the GPU, which reads any intervals and key index in place."""

    name = "triton"

    def refusal(self, call: AttentionCall) -> str | None:
        if max(call.config.head_dim, call.config.value_dim) > MAX_HEAD_DIM:
            return f"it takes head sizes up to {MAX_HEAD_DIM}"
        if call.config.trains_bias and torch.are_deterministic_algorithms_enabled():
            return "it adds up a bias's gradient in no fixed order, and deterministic algorithms are on"
        return triton_refusal(call.config.device, call.config.dtype)

    def reluctance(self, call: AttentionCall) -> str | None:
        return triton_reluctance(call.config.device)

    def run(self, call: AttentionCall) -> None:
        if split_keys.serves(call):
            return split_keys.attend(call)
        plan, key = call.plan, (self, call.config)
        if key not in plan.resources:
            has_choice = plan.segments and len(forward_tilings(call.config)) > 1 and not is_order_fixed()
            plan.resources[key] = TILINGS.choose(call).kernel if has_choice else _FIRST
        plan.resources[key].run(call)

    def backward(self, call: AttentionCall, gradients: Gradients) -> None:
        from ragged_compile.kernels.attention.triton.backward import attention_backward

        plan, config, segments, unit = call.plan, call.config, len(call.plan.q_offsets) - 1, _unit(call)
        tensors = *call[:3], gradients.out, call.lse, *gradients[1:5], *plan.intervals, *plan.device_offsets
        d_bias: tuple[Any, ...] = gradients.delta, 0, 0, 0, 0
        if gradients.bias is not None:
            d_bias = gradients.bias, *broadcast_strides(gradients.bias)
        rest = *_score_arguments(call, unit), *d_bias, *_dropout_arguments(call)
        sides = (False, plan.q_offsets[-1], config.heads), (True, plan.k_offsets[-1], config.kv_heads)
        for for_keys, size, heads in sides:
            constants = backward_constants(config, plan.indexed, for_keys)
            kernel = attention_backward[size // constants["BLOCK_N" if for_keys else "BLOCK_M"] + segments, heads]
            launch(config.device, kernel, *tensors, _key_index(plan), segments, size, *rest, UNIT=unit, **constants)
