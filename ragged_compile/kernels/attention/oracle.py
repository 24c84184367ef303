"""Attention by its definition, a segment at a time: what every kernel must agree with."""

import torch
from torch import Tensor

from ragged_compile.kernels.attention import dropout
from ragged_compile.kernels.attention.call import Gradients, Job
from ragged_compile.kernels.attention.plan import Plan, Segment

_CHECKED_QUERIES = 64


def allowed_pairs(plan: Plan, segment: Segment) -> Tensor:
    lo, hi = (bound[segment.q_start : segment.q_end, None] for bound in plan.intervals)
    keys = torch.arange(segment.k_start, segment.k_end, device=lo.device)
    return (keys >= lo) & (keys < hi)


def _heads(job: Job, k: Tensor, v: Tensor, segment: Segment) -> list[Tensor]:
    """q, k and v as [heads, tokens, size], in at least fp32."""
    dtype, group = torch.promote_types(job.q.dtype, torch.float32), job.config.heads // job.config.kv_heads
    keys = (x[segment.k_start : segment.k_end].transpose(0, 1).to(dtype) for x in (k, v))
    queries = job.q[segment.q_start : segment.q_end].transpose(0, 1).to(dtype)
    return [queries, *(x.repeat_interleave(group, 0) if group > 1 else x for x in keys)]


def _scores(job: Job, queries: Tensor, keys: Tensor, segment: Segment) -> tuple[Tensor, Tensor]:
    """After the soft cap, and then with the bias and the mask too."""
    config = job.config
    capped = queries @ keys.mT * config.scale
    if config.softcap:
        capped = (capped / config.softcap).tanh() * config.softcap
    scores = capped + job.bias.block(segment) if job.bias else capped
    return capped, scores.masked_fill(~allowed_pairs(job.plan, segment), float("-inf"))


def _dropped(job: Job, weights: Tensor, segment: Segment) -> Tensor:
    if job.seed is None:
        return weights
    kept = dropout.kept(job.seed, job.config.dropout, job.config.heads, range(*segment[:2]), range(*segment[2:]))
    return weights * kept * dropout.keep_scale(job.config.dropout)


def attend_segment(job: Job, k: Tensor, v: Tensor, segment: Segment) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of one segment's queries, in at least fp32. K and V are `plan.visible_rows`."""
    queries, keys, values = _heads(job, k, v, segment)
    _, scores = _scores(job, queries, keys, segment)
    lse, weights = scores.logsumexp(-1, keepdim=True), _dropped(job, scores.softmax(-1), segment)
    return (weights @ values).masked_fill(lse == float("-inf"), 0).transpose(0, 1), lse[..., 0].t()


def add_segment_gradients(job: Job, k: Tensor, v: Tensor, segment: Segment, gradients: Gradients) -> None:
    assert job.lse is not None
    config, rows, seen = job.config, slice(*segment[:2]), slice(*segment[2:])
    queries, keys, values = _heads(job, k, v, segment)
    capped, scores = _scores(job, queries, keys, segment)
    lse, delta = (x[rows].t()[..., None] for x in (job.lse, gradients.delta))
    weights = (scores - lse.masked_fill(lse == float("-inf"), 0)).exp()
    kept, d_out = _dropped(job, weights, segment), gradients.out[rows].transpose(0, 1).to(weights.dtype)
    d_scores = kept * (d_out @ values.mT) - weights * delta
    if job.bias and gradients.bias is not None:
        job.bias.add_block(gradients.bias, segment, d_scores)
    d_scores = d_scores * (config.scale * (1 - (capped / config.softcap).square()) if config.softcap else config.scale)
    gradients.q[rows] = (d_scores @ keys).transpose(0, 1)
    for total, part in ((gradients.k, d_scores.mT @ queries), (gradients.v, kept.mT @ d_out)):
        total[seen] += part.unflatten(0, (config.kv_heads, -1)).sum(1).transpose(0, 1)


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
