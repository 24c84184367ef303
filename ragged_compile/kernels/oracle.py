"""Attention by its definition, a segment at a time: what every kernel must agree with."""

import torch
from torch import Tensor

from ragged_compile.kernels.job import Job
from ragged_compile.kernels.plan import Plan, Segment

_CHECKED_QUERIES = 64


def allowed_pairs(plan: Plan, segment: Segment) -> Tensor:
    lo, hi = (bound[segment.q_start : segment.q_end, None] for bound in plan.intervals)
    keys = torch.arange(segment.k_start, segment.k_end, device=lo.device)
    return (keys >= lo) & (keys < hi)


def attend_segment(job: Job, k: Tensor, v: Tensor, segment: Segment) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of one segment's queries, in at least fp32. K and V are `plan.visible_rows`."""
    config, dtype = job.config, torch.promote_types(job.q.dtype, torch.float32)
    queries = job.q[segment.q_start : segment.q_end].transpose(0, 1).to(dtype)
    keys, values = (
        x[segment.k_start : segment.k_end]
        .transpose(0, 1)
        .to(dtype)
        .repeat_interleave(config.heads // config.kv_heads, 0)
        for x in (k, v)
    )
    scores = queries @ keys.mT * config.scale
    if config.softcap:
        scores = (scores / config.softcap).tanh() * config.softcap
    if job.bias:
        scores = scores + job.bias.block(job.plan, segment)
    scores = scores.masked_fill(~allowed_pairs(job.plan, segment), float("-inf"))
    lse = scores.logsumexp(-1, keepdim=True)
    return (scores.softmax(-1) @ values).masked_fill(lse == float("-inf"), 0).transpose(0, 1), lse[..., 0].t()


def attend(job: Job) -> None:
    assert job.lse is not None
    job.out.zero_()
    job.lse.fill_(float("-inf"))
    k, v = job.plan.visible_rows(job.k), job.plan.visible_rows(job.v)
    for segment in job.plan.segments:
        rows = slice(segment.q_start, segment.q_end)
        job.out[rows], job.lse[rows] = attend_segment(job, k, v, segment)


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Compares where `expected` is finite, with room for rounding and TF32 but not for a real fault."""
    if not (actual.is_floating_point() or actual.is_complex()) or not actual.numel():
        return torch.equal(actual, expected)
    finite = expected.isfinite()
    error = torch.where(finite, actual - expected, 0).abs().max()
    tolerance = 5e-2 if actual.dtype.itemsize < 4 else 5e-3
    return bool(error <= tolerance * expected.where(finite, 0).abs().max())


def spot_check(job: Job) -> bool:
    """Checks a kernel's output at both ends of the first, the longest and the last segment."""
    plan = job.plan
    k, v = plan.visible_rows(job.k), plan.visible_rows(job.v)
    longest = max(plan.segments, key=lambda segment: segment.q_end - segment.q_start)
    for whole in {plan.segments[0], longest, plan.segments[-1]}:
        for start in {whole.q_start, max(whole.q_start, whole.q_end - _CHECKED_QUERIES)}:
            part = whole._replace(q_start=start, q_end=min(whole.q_end, start + _CHECKED_QUERIES))
            if not agree(job.out[part.q_start : part.q_end], attend_segment(job, k, v, part)[0]):
                return False
    return True
