"""torch's own varlen flash attention. It needs no install and no build."""

from typing import Any

import torch

from ragged_compile import _compat
from ragged_compile.kernels.attention.base import Kernel, clear_blind_rows, library_refusal, library_reluctance, widened
from ragged_compile.kernels.attention.call import Config, Gradients, Job
from ragged_compile.kernels.attention.plan import Pattern, Plan


def _padded_size(config: Config) -> int:
    return -(-max(config.head_dim, config.value_dim) // 8) * 8


def _arguments(job: Job) -> tuple[Any, ...]:
    plan, size = job.plan, _padded_size(job.config)
    q, k, v = (widened(heads, size) for heads in (job.q, plan.visible_rows(job.k), plan.visible_rows(job.v)))
    # A graph freezes the longest lengths, so they are bounds. At 1, it assumes one query in every segment.
    longest = [max(2, most) for most in ((q.shape[0], k.shape[0]) if plan.static else plan.longest)]
    window = plan.window if plan.pattern is Pattern.WINDOW else None
    return (q, k, v), plan.device_offsets, longest, job.config.scale, plan.pattern is Pattern.CAUSAL, window


class VarlenFlashKernel(Kernel):
    name = "flash"

    def refusal(self, config: Config, plan: Plan) -> str | None:
        if config.device.type == "cuda" and not torch.backends.cuda.is_flash_attention_available():
            return "this torch was built without flash attention"
        return library_refusal(config, plan)

    def reluctance(self, config: Config, plan: Plan) -> str | None:
        if plan.static:
            return "captured, it launches blocks for the longest possible length in every segment"
        return library_reluctance(plan)

    def run(self, job: Job) -> None:
        result, log_sums = _compat.varlen_flash_attention(*_arguments(job))
        job.out.copy_(result[..., : job.config.value_dim])
        if job.lse is not None:
            job.lse.copy_(log_sums.t())
        clear_blind_rows(job.plan, job.out, job.lse)

    def backward(self, job: Job, gradients: Gradients) -> None:
        assert job.lse is not None
        plan, size = job.plan, _padded_size(job.config)
        log_sums = job.lse.t().nan_to_num(torch.nan, neginf=torch.inf).contiguous()  # its own sign for a blind row
        results = widened(gradients.out, size), widened(job.out, size), log_sums
        found = _compat.varlen_flash_backward(results, *_arguments(job))
        spans = [slice(offsets[0], offsets[-1]) for offsets in (plan.q_offsets, plan.k_offsets, plan.k_offsets)]
        for total, part, written in zip(gradients[2:5], found, spans, strict=True):
            total[written] = part[written, :, : total.shape[2]]
        if plan.has_blind_segment:
            gradients.q.masked_fill_(job.lse.isneginf()[..., None], 0)
