"""torch's own varlen flash attention. It needs no install and no build."""

from typing import Any

import torch

from ragged_compile import _compat
from ragged_compile.kernels.attention.base import (
    AttentionKernel,
    clear_blind_rows,
    library_refusal,
    library_reluctance,
    widened,
)
from ragged_compile.kernels.attention.call import AttentionCall, Config, Gradients
from ragged_compile.kernels.attention.plan import Pattern


def _padded_size(config: Config) -> int:
    return -(-max(config.head_dim, config.value_dim) // 8) * 8


def _arguments(call: AttentionCall) -> tuple[Any, Any, list[int], float, bool, tuple[int, int] | None]:
    """Returns the arguments that torch's forward and backward share."""
    plan, size = call.plan, _padded_size(call.config)
    q, k, v = (widened(heads, size) for heads in (call.q, plan.visible_rows(call.k), plan.visible_rows(call.v)))
    # A graph freezes the longest lengths, so they are bounds. At 1, it assumes one query in every segment.
    longest = [max(2, most) for most in ((q.shape[0], k.shape[0]) if plan.static else plan.longest)]
    window = plan.window if plan.pattern is Pattern.WINDOW else None
    return (q, k, v), plan.device_offsets, longest, call.config.scale, plan.pattern is Pattern.CAUSAL, window


class VarlenFlashKernel(AttentionKernel):
    """The kernel that calls torch's varlen flash attention, on heads padded to a multiple of 8."""

    name = "flash"

    def refusal(self, call: AttentionCall) -> str | None:
        if call.config.device.type == "cuda" and not torch.backends.cuda.is_flash_attention_available():
            return "this torch was built without flash attention"
        return library_refusal(call.config, call.plan)

    def reluctance(self, call: AttentionCall) -> str | None:
        if call.plan.static:
            return "captured, it launches blocks for the longest possible length in every segment"
        return library_reluctance(call.plan)

    def run(self, call: AttentionCall) -> None:
        fits = call.config.value_dim == _padded_size(call.config) and not call.out.storage_offset() % 8
        result, log_sums = _compat.varlen_flash_attention(*_arguments(call), out=call.out if fits else None)
        if result is not call.out:
            call.out.copy_(result[..., : call.config.value_dim])
        if call.lse is not None:
            call.lse.copy_(log_sums.t())
        clear_blind_rows(call.plan, call.out, call.lse)

    def backward(self, call: AttentionCall, gradients: Gradients) -> None:
        assert call.lse is not None
        plan, size = call.plan, _padded_size(call.config)
        # This kernel marks a row that sees no key with +inf, where we use -inf.
        log_sums = call.lse.t().nan_to_num(torch.nan, neginf=torch.inf).contiguous()
        results = widened(gradients.out, size), widened(call.out, size), log_sums
        found = _compat.varlen_flash_backward(results, *_arguments(call))
        spans = [slice(offsets[0], offsets[-1]) for offsets in (plan.q_offsets, plan.k_offsets, plan.k_offsets)]
        for total, part, written in zip(gradients[2:5], found, spans, strict=True):
            total[written] = part[written, :, : total.shape[2]]
        if plan.has_blind_segment:
            gradients.q.masked_fill_(call.lse.isneginf()[..., None], 0)
