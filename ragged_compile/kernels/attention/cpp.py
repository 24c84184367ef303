"""Calls the C++ kernel."""

import struct

import torch
from torch import Tensor

from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention import dropout
from ragged_compile.kernels.attention.base import MAX_HEAD_DIM, Kernel, clear_filler_rows
from ragged_compile.kernels.attention.call import Config, Gradients, Job, broadcast_strides
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.cpp import build

_CALL = struct.Struct("18P17q2d")  # `Call` in attention.cpp


def _launch(function: str, job: Job, gradients: tuple[Tensor | None, ...]) -> None:
    q, k, v, plan, config, out, lse, bias, _, seed = job
    values, q_places, k_places = (bias.values.float(), *bias[1:]) if bias else (None,) * 3
    tensors = q, k, v, out, lse, *plan.intervals, plan.device_offsets[0], plan.key_index, values, q_places, k_places
    call = _CALL.pack(
        *[0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, seed, *gradients)],
        len(plan.q_offsets) - 1, *config[:4], torch.get_num_threads(),
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2],
        *((0,) * 4 if values is None else broadcast_strides(values)),
        dropout.threshold(config.dropout), config.scale, dropout.keep_scale(config.dropout),
    )  # fmt: skip
    getattr(build.library(), function)(call)


class CppKernel(Kernel):
    name = "cpp"
    capturable = False

    def refusal(self, config: Config, plan: Plan) -> str | None:
        if config.device.type != "cpu" or cuda.of(config.device):
            return "it runs on the CPU"
        if config.dtype != torch.float32 or config.softcap or max(config.head_dim, config.value_dim) > MAX_HEAD_DIM:
            return f"it takes fp32, head sizes up to {MAX_HEAD_DIM}, and no soft cap"
        if config.trains_bias:
            return "it gives no gradient to a bias"
        return found if isinstance(found := build.library(), str) else None

    def run(self, job: Job) -> None:
        _launch("forward", job, (None,) * 5)
        clear_filler_rows(job.plan, job.out, job.lse)

    def backward(self, job: Job, gradients: Gradients) -> None:
        _launch("backward", job, gradients[:5])
