"""torch's memory-efficient attention. It serves the cards before sm_80, such as the T4 and the V100, and fp32 too."""

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention.base import (
    AttentionKernel,
    clear_blind_rows,
    library_reluctance,
    segments_refusal,
    widened,
)
from ragged_compile.kernels.attention.call import AttentionCall, Gradients
from ragged_compile.kernels.attention.plan import Pattern, Plan
from ragged_compile.kernels.triton_support import triton_refusal

_LSE_ALIGNMENT = 32  # The kernel keeps its log-sum-exps as [segments, heads, longest], with the last axis rounded up.


def _padded_size(size: int) -> int:
    return -(-size // 8) * 8


def _problem(call: AttentionCall) -> _compat.EfficientAttention:
    """Describes a call to torch's op. Keys are repeated for each head, as not every release takes grouped heads."""
    plan, group = call.plan, call.config.heads // call.config.kv_heads
    keys = (plan.visible_rows(x) for x in (call.k, call.v))
    operands = call.q, *(x.repeat_interleave(group, 1) if group > 1 else x for x in keys)
    q, k, v = (widened(x, _padded_size(x.shape[2])) for x in operands)
    window = plan.window[0] + 1 if plan.pattern is Pattern.WINDOW else None  # It counts the query's own key.
    is_causal = plan.pattern is not Pattern.FULL
    return _compat.EfficientAttention(q, k, v, plan.device_offsets, plan.longest, is_causal, call.config.scale, window)


def _places_of_queries(plan: Plan) -> tuple[Tensor, Tensor]:
    """Returns each query's segment, and its position within that."""
    if "query places" not in plan.derived:
        offsets = plan.device_offsets[0].long()
        segment = torch.repeat_interleave(offsets.diff(), output_size=plan.q_offsets[-1])
        plan.derived["query places"] = segment, torch.arange(len(segment), device=offsets.device) - offsets[segment]
    return plan.derived["query places"]


class MemoryEfficientKernel(AttentionKernel):
    name = "efficient"
    capturable = False  # Its grid follows the longest segment, and one for the longest possible would mostly idle.

    def refusal(self, call: AttentionCall) -> str | None:
        if (gpu := cuda.of(call.config.device)) is None or cuda.is_rocm():
            return "it needs an NVIDIA GPU"
        dtypes = torch.float32, torch.float16, *([torch.bfloat16] if gpu.capability >= (8, 0) else [])
        if call.config.dtype not in dtypes:
            return f"it takes fp32 and fp16, and bf16 from sm_80 on, but not {call.config.dtype} here"
        if call.plan.pattern is Pattern.WINDOW and call.plan.window[1]:
            return "its windows have no right edge"
        return segments_refusal(call.config, call.plan)

    def reluctance(self, call: AttentionCall) -> str | None:
        if triton_refusal(call.config.device):
            return None
        return "it can't be captured" if call.plan.static else library_reluctance(call.plan)

    def run(self, call: AttentionCall) -> None:
        if call.plan.segments and call.plan.k_offsets[-1]:
            result, log_sums = _problem(call).forward(with_lse=call.lse is not None)
            call.out.copy_(result[..., : call.config.value_dim])
            if call.lse is not None:
                segment, position = _places_of_queries(call.plan)
                call.lse[: len(segment)] = log_sums[segment, :, position]
        clear_blind_rows(call.plan, call.out, call.lse)

    def backward(self, call: AttentionCall, gradients: Gradients) -> None:
        assert call.lse is not None
        plan, config, (segment, position) = call.plan, call.config, _places_of_queries(call.plan)
        width = -(-plan.longest[0] // _LSE_ALIGNMENT) * _LSE_ALIGNMENT
        log_sums = call.lse.new_full((len(plan.q_offsets) - 1, config.heads, width), torch.inf)
        log_sums[segment, :, position] = call.lse[: len(segment)].nan_to_num(torch.nan, neginf=torch.inf)
        d_out, out = (widened(x, _padded_size(config.value_dim)) for x in (gradients.out, call.out))
        d_q, *of_keys = _problem(call).backward(d_out, out, log_sums)
        # It leaves the rows outside its segments unwritten.
        queries, keys = slice(plan.q_offsets[-1]), slice(plan.k_offsets[0], plan.k_offsets[-1])
        gradients.q[queries] = d_q[queries, :, : config.head_dim]
        for total, part in zip((gradients.k, gradients.v), of_keys, strict=True):
            total[keys] = part[keys, :, : total.shape[2]].unflatten(1, (config.kv_heads, -1)).sum(2)
        if plan.has_blind_segment:
            gradients.q.masked_fill_(call.lse.isneginf()[..., None], 0)
