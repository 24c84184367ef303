"""torch's own varlen flash attention. It needs no install and no build."""

import torch

from ragged_compile import _compat
from ragged_compile.kernels.base import Kernel, clear_blind_rows, library_refusal, widened
from ragged_compile.kernels.job import Config, Job
from ragged_compile.kernels.plan import Pattern, Plan


class VarlenFlashKernel(Kernel):
    name = "flash"

    def refusal(self, config: Config, plan: Plan) -> str | None:
        if config.device.type == "cuda" and not torch.backends.cuda.is_flash_attention_available():
            return "this torch was built without flash attention"
        return library_refusal(config, plan)

    def reluctance(self, config: Config, plan: Plan) -> str | None:
        return "captured, it launches blocks for the longest possible length in every segment" if plan.static else None

    def run(self, job: Job) -> None:
        q, k, v, plan, config, out, lse, *_ = job
        size = -(-max(config.head_dim, config.value_dim) // 8) * 8
        q, k, v = (widened(heads, size) for heads in (q, plan.visible_rows(k), plan.visible_rows(v)))
        # A graph freezes the longest lengths, so they are bounds. At 1, it assumes one query in every segment.
        longest = [max(2, most) for most in ((q.shape[0], k.shape[0]) if plan.static else plan.longest)]
        causal, window = plan.pattern is Pattern.CAUSAL, plan.window if plan.pattern is Pattern.WINDOW else None
        result, log_sums = _compat.varlen_flash_attention(
            (q, k, v), plan.device_offsets, longest, config.scale, causal, window
        )
        out.copy_(result[..., : config.value_dim])
        if lse is not None:
            lse.copy_(log_sums.t())
        clear_blind_rows(plan, out, lse)
