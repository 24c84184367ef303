"""Sizes and launches the Triton kernels."""

import functools
import importlib.util
import os
from typing import Any

import torch

from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention import dropout
from ragged_compile.kernels.attention.base import MAX_HEAD_DIM, AttentionKernel
from ragged_compile.kernels.attention.call import AttentionCall, Config, Gradients, broadcast_strides
from ragged_compile.kernels.attention.plan import Plan


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_refusal(device: torch.device) -> str | None:
    """Why none of our Triton kernels can run there."""
    if device.type != "cuda" and not interpreting():
        return "it needs a CUDA device, or TRITON_INTERPRET=1"
    if (gpu := cuda.of(device)) and gpu.capability < (8, 0):
        return "it needs sm_80 or later"
    return None if _installed() else "Triton isn't installed (pip install triton)"


@functools.cache
def settings(config: Config, indexed: bool, with_lse: bool) -> dict[str, Any]:
    """The kernel's constants. Tiles shrink as rows widen, to fit the 99 KiB of shared memory of any sm_80+ GPU."""
    block_d, block_v = (max(16, 1 << (size - 1).bit_length()) for size in (config.head_dim, config.value_dim))
    width = max(block_d, block_v)
    if config.dtype == torch.float32:
        block_m, block_n, warps, stages = (32, 32, 4, 2) if width <= 64 else (16, 16, 4, 2)
    else:
        block_m, block_n, warps, stages = (
            (64, 64, 4, 3) if width <= 64 else (64, 32, 4, 3) if width <= 128 else (64, 16, 8, 2)
        )
    return {
        "HEADS": config.heads,
        "GROUP": config.heads // config.kv_heads,
        "HEAD_DIM": config.head_dim,
        "VALUE_DIM": config.value_dim,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "BLOCK_D": block_d,
        "BLOCK_V": block_v,
        "INDEXED": indexed,
        "WITH_LSE": with_lse,
        "UPCAST": interpreting() and config.dtype == torch.bfloat16,  # the interpreter's bf16 dot is garbage
        "CAPPED": bool(config.softcap),
        "BIASED": config.biased,
        "DROPS": bool(config.dropout),
        "num_warps": warps,
        "num_stages": stages,
    }


@functools.cache
def backward_settings(config: Config, indexed: bool, for_keys: bool) -> dict[str, Any]:
    """It holds twice as many tiles as the forward, so they are smaller."""
    constants = dict(settings(config, indexed, False))
    del constants["WITH_LSE"]
    block = 16 if config.dtype.itemsize * max(constants["BLOCK_D"], constants["BLOCK_V"]) > 256 else 32
    own = {"BLOCK_M": block, "BLOCK_N": block, "TO_BIAS": config.trains_bias and not for_keys, "FOR_KEYS": for_keys}
    return constants | own | {"num_warps": 4, "num_stages": 2}


# Where a kernel won't read a tensor, any pointer stands in for it.


def _score_arguments(call: AttentionCall) -> tuple[Any, ...]:
    strides = (stride for heads in (call.q, call.k, call.v) for stride in heads.stride()[:2])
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


def _launch(kernel: Any, call: AttentionCall, arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    if device := cuda.of(call.config.device):
        device.launch(kernel, *arguments, **constants)
    else:
        kernel(*arguments, **constants)


class TritonKernel(AttentionKernel):
    name = "triton"

    def refusal(self, call: AttentionCall) -> str | None:
        if why := triton_refusal(call.config.device):
            return why
        if call.config.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"it takes fp32, fp16 and bf16, not {call.config.dtype}"
        if max(call.config.head_dim, call.config.value_dim) > MAX_HEAD_DIM:
            return f"it takes head sizes up to {MAX_HEAD_DIM}"
        return None

    def reluctance(self, call: AttentionCall) -> str | None:
        return None if cuda.of(call.config.device) else "its interpreter is for tests"

    def run(self, call: AttentionCall) -> None:
        q, k, v, plan, config, out, lse, *_ = call
        from ragged_compile.kernels.attention.triton_forward import attention

        constants = settings(config, plan.indexed, lse is not None)
        segments = len(plan.q_offsets) - 1
        grid = q.shape[0] // constants["BLOCK_M"] + segments + 1, config.heads
        tensors = q, k, v, out, out if lse is None else lse, *plan.intervals, plan.device_offsets[0], _key_index(plan)
        arguments = *tensors, segments, q.shape[0], *_score_arguments(call), *_dropout_arguments(call)
        _launch(attention[grid], call, arguments, constants)

    def backward(self, call: AttentionCall, gradients: Gradients) -> None:
        from ragged_compile.kernels.attention.triton_backward import attention_backward

        plan, config, segments = call.plan, call.config, len(call.plan.q_offsets) - 1
        tensors = *call[:3], gradients.out, call.lse, *gradients[1:5], *plan.intervals, *plan.device_offsets
        d_bias = (
            (gradients.delta, 0, 0, 0, 0)
            if gradients.bias is None
            else (gradients.bias, *broadcast_strides(gradients.bias))
        )
        rest = *_score_arguments(call), *d_bias, *_dropout_arguments(call)
        for for_keys, size, heads in (
            (False, plan.q_offsets[-1], config.heads),
            (True, plan.k_offsets[-1], config.kv_heads),
        ):
            constants = backward_settings(config, plan.indexed, for_keys)
            grid = size // constants["BLOCK_M"] + segments, heads
            _launch(attention_backward[grid], call, (*tensors, _key_index(plan), segments, size, *rest), constants)
