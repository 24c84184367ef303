"""Sizes and launches the Triton kernel."""

import functools
import importlib.util
import os
from typing import Any

import torch

from ragged_compile.kernels import gpu
from ragged_compile.kernels.base import MAX_HEAD_DIM, Kernel
from ragged_compile.kernels.job import Config, Job
from ragged_compile.kernels.plan import Plan


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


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
        "num_warps": warps,
        "num_stages": stages,
    }


def _bias_arguments(job: Job) -> tuple[Any, ...]:
    if job.bias is None:
        return job.out, job.plan.table, job.plan.table, 0, 0, 0, 0  # unread
    values = job.bias.values
    return *job.bias, *(0 if size == 1 else stride for size, stride in zip(values.shape, values.stride(), strict=True))


class TritonKernel(Kernel):
    name = "triton"

    def refusal(self, config: Config, plan: Plan) -> str | None:
        if config.device.type != "cuda" and not interpreting():
            return "it needs a CUDA device, or TRITON_INTERPRET=1"
        if (device := gpu.of(config.device)) and device.capability < (8, 0):
            return "it needs sm_80 or later"
        if not _installed():
            return "Triton isn't installed (pip install triton)"
        if config.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"it takes fp32, fp16 and bf16, not {config.dtype}"
        if max(config.head_dim, config.value_dim) > MAX_HEAD_DIM:
            return f"it takes head sizes up to {MAX_HEAD_DIM}"
        return None

    def reluctance(self, config: Config, plan: Plan) -> str | None:
        return None if gpu.of(config.device) else "its interpreter is for tests"

    def run(self, job: Job) -> None:
        q, k, v, plan, config, out, lse, *_ = job
        from ragged_compile.kernels.triton_attention import attention

        constants = settings(config, plan.indexed, lse is not None)
        segments = len(plan.q_offsets) - 1
        grid = q.shape[0] // constants["BLOCK_M"] + segments + 1, config.heads
        key_index = plan.table if plan.key_index is None else plan.key_index  # unread, but a pointer is due
        tensors = (
            q,
            k,
            v,
            out,
            out if lse is None else lse,
            *plan.intervals,
            plan.device_offsets[0],
            key_index,
        )
        strides = *q.stride()[:2], *k.stride()[:2], *v.stride()[:2]
        arguments = *tensors, segments, q.shape[0], config.scale, *strides, config.softcap, *_bias_arguments(job)
        if device := gpu.of(q.device):
            device.launch(attention[grid], *arguments, **constants)
        else:
            attention[grid](*arguments, **constants)
