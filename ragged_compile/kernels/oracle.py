"""Plain SDPA, a segment at a time: what every kernel must agree with."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels.plan import Plan, Segment

_CHECKED_QUERIES = 64


def allowed_pairs(plan: Plan, segment: Segment) -> Tensor:
    lo, hi = (bound[segment.q_start : segment.q_end, None] for bound in plan.intervals)
    keys = torch.arange(segment.k_start, segment.k_end, device=lo.device)
    return (keys >= lo) & (keys < hi)


def attend_segment(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, segment: Segment
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of one segment's queries, in at least fp32. K and V are `plan.visible_rows`."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    queries = q[segment.q_start : segment.q_end].transpose(0, 1).to(dtype)
    keys, values = (
        x[segment.k_start : segment.k_end].transpose(0, 1).to(dtype).repeat_interleave(q.shape[1] // k.shape[1], 0)
        for x in (k, v)
    )
    allowed = allowed_pairs(plan, segment)
    lse = (queries @ keys.mT * scale).masked_fill(~allowed, float("-inf")).logsumexp(-1)
    out = F.scaled_dot_product_attention(queries, keys, values, allowed, scale=scale)
    return out.masked_fill(~allowed.any(1, keepdim=True), 0).transpose(0, 1), lse.t()


def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> tuple[Tensor, Tensor]:
    out = q.new_zeros(q.shape[0], q.shape[1], v.shape[2])
    lse = q.new_full(q.shape[:2], float("-inf"), dtype=torch.promote_types(q.dtype, torch.float32))
    k, v = plan.visible_rows(k), plan.visible_rows(v)
    for segment in plan.segments:
        rows = slice(segment.q_start, segment.q_end)
        out[rows], lse[rows] = attend_segment(q, k, v, plan, scale, segment)
    return out, lse


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Compares where `expected` is finite, with room for rounding and TF32 but not for a real fault."""
    if not actual.is_floating_point() or not actual.numel():
        return torch.equal(actual, expected)
    finite = expected.isfinite()
    error = torch.where(finite, actual.float() - expected.float(), 0).abs().max()
    tolerance = 5e-2 if actual.dtype.itemsize < 4 else 5e-3
    return bool(error <= tolerance * expected.where(finite, 0).abs().max())


def spot_check(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, out: Tensor) -> bool:
    """Checks a kernel's `out` at both ends of the first, the longest and the last segment."""
    k, v = plan.visible_rows(k), plan.visible_rows(v)
    longest = max(plan.segments, key=lambda segment: segment.q_end - segment.q_start)
    for whole in {plan.segments[0], longest, plan.segments[-1]}:
        for start in {whole.q_start, max(whole.q_start, whole.q_end - _CHECKED_QUERIES)}:
            part = whole._replace(q_start=start, q_end=min(whole.q_end, start + _CHECKED_QUERIES))
            if not agree(out[part.q_start : part.q_end], attend_segment(q, k, v, plan, scale, part)[0]):
                return False
    return True
