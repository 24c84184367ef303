"""Attention by its definition, a segment at a time: what every kernel must agree with."""

import torch
from torch import Tensor

from ragged_compile.kernels.attention import dropout
from ragged_compile.kernels.attention.call import AttentionCall, Gradients, empty_lse
from ragged_compile.kernels.attention.plan import Plan, Segment
from ragged_compile.kernels.registry import agree

_CHECKED_QUERIES = 64


def allowed_pairs(plan: Plan, segment: Segment) -> Tensor:
    """Returns a [queries, keys] mask of the segment, which is true where a query sees a key."""
    lo, hi = (bound[segment.q_start : segment.q_end, None] for bound in plan.intervals)
    keys = torch.arange(segment.k_start, segment.k_end, device=lo.device)
    return (keys >= lo) & (keys < hi)


def _heads(call: AttentionCall, k: Tensor, v: Tensor, segment: Segment) -> list[Tensor]:
    """Returns a segment's q, k and v as [heads, tokens, size], in at least fp32."""
    dtype, group = torch.promote_types(call.q.dtype, torch.float32), call.config.heads // call.config.kv_heads
    keys = (x[segment.k_start : segment.k_end].transpose(0, 1).to(dtype) for x in (k, v))
    queries = call.q[segment.q_start : segment.q_end].transpose(0, 1).to(dtype)
    return [queries, *(x.repeat_interleave(group, 0) if group > 1 else x for x in keys)]


def _scores(call: AttentionCall, queries: Tensor, keys: Tensor, segment: Segment) -> tuple[Tensor, Tensor]:
    """Returns the scores twice: after the soft cap, and then with the bias and the mask too."""
    config = call.config
    capped = queries @ keys.mT * config.scale
    if config.softcap:
        capped = (capped / config.softcap).tanh() * config.softcap
    scores = capped + call.bias.block(segment) if call.bias else capped
    return capped, scores.masked_fill(~allowed_pairs(call.plan, segment), float("-inf"))


def _dropped(call: AttentionCall, weights: Tensor, segment: Segment) -> Tensor:
    if call.seed is None:
        return weights
    kept = dropout.kept(call.seed, call.config.dropout, call.config.heads, range(*segment[:2]), range(*segment[2:]))
    return weights * kept * dropout.keep_scale(call.config.dropout)


def attend_segment(call: AttentionCall, k: Tensor, v: Tensor, segment: Segment) -> tuple[Tensor, Tensor]:
    """Returns one segment's output and log-sum-exp, in at least fp32. K and V must come from `plan.visible_rows`."""
    queries, keys, values = _heads(call, k, v, segment)
    _, scores = _scores(call, queries, keys, segment)
    lse, weights = scores.logsumexp(-1, keepdim=True), _dropped(call, scores.softmax(-1), segment)
    return (weights @ values).masked_fill(lse == float("-inf"), 0).transpose(0, 1), lse[..., 0].t()


def add_segment_gradients(call: AttentionCall, k: Tensor, v: Tensor, segment: Segment, gradients: Gradients) -> None:
    """Writes one segment's gradient of q, and adds to those of k, v and the bias."""
    assert call.lse is not None
    config, rows, seen = call.config, slice(*segment[:2]), slice(*segment[2:])
    queries, keys, values = _heads(call, k, v, segment)
    capped, scores = _scores(call, queries, keys, segment)
    lse, delta = (x[rows].t()[..., None] for x in (call.lse, gradients.delta))
    weights = (scores - lse.masked_fill(lse == float("-inf"), 0)).exp()
    kept, d_out = _dropped(call, weights, segment), gradients.out[rows].transpose(0, 1).to(weights.dtype)
    d_scores = kept * (d_out @ values.mT) - weights * delta
    if call.bias and gradients.bias is not None:
        call.bias.add_block(gradients.bias, segment, d_scores)
    d_scores = d_scores * (config.scale * (1 - (capped / config.softcap).square()) if config.softcap else config.scale)
    gradients.q[rows] = (d_scores @ keys).transpose(0, 1)
    for total, part in ((gradients.k, d_scores.mT @ queries), (gradients.v, kept.mT @ d_out)):
        total[seen] += part.unflatten(0, (config.kv_heads, -1)).sum(1).transpose(0, 1)


def attend(call: AttentionCall) -> None:
    lse = empty_lse(call.q) if call.lse is None else call.lse
    call.out.zero_()
    lse.fill_(float("-inf"))
    k, v = call.plan.visible_rows(call.k), call.plan.visible_rows(call.v)
    for segment in call.plan.segments:
        rows = slice(segment.q_start, segment.q_end)
        call.out[rows], lse[rows] = attend_segment(call, k, v, segment)


def attend_differentiably(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp, in ops that autograd can differentiate twice. It ignores `call.out`."""
    k, v = call.plan.visible_rows(call.k), call.plan.visible_rows(call.v)
    out, lse = call.q.new_zeros(*call.q.shape[:2], v.shape[2]), empty_lse(call.q).fill_(float("-inf"))
    for segment in (segment for segment in call.plan.segments if segment.k_end > segment.k_start):
        queries, keys, values = _heads(call, k, v, segment)
        scores, rows = _scores(call, queries, keys, segment)[1], slice(segment.q_start, segment.q_end)
        is_blind = scores.isneginf().all(-1, keepdim=True)  # Such a row's softmax would make every gradient NaN.
        scores = scores.masked_fill(is_blind, 0)
        total = scores.logsumexp(-1, keepdim=True).masked_fill(is_blind, float("-inf"))
        total = total if call.sinks is None else torch.logaddexp(total, call.sinks[:, None, None])
        weights = (scores - total.masked_fill(is_blind, 0)).exp().masked_fill(is_blind, 0)
        out[rows], lse[rows] = (_dropped(call, weights, segment) @ values).transpose(0, 1), total[..., 0].t()
    return out, lse


def spot_check(call: AttentionCall) -> bool:
    """Checks a kernel's output at both ends of the first, the longest and the last segment."""
    plan = call.plan
    k, v = plan.visible_rows(call.k), plan.visible_rows(call.v)
    longest = max(plan.segments, key=lambda segment: segment.q_end - segment.q_start)
    for whole in {plan.segments[0], longest, plan.segments[-1]}:
        for start in {whole.q_start, max(whole.q_start, whole.q_end - _CHECKED_QUERIES)}:
            part = whole._replace(q_start=start, q_end=min(whole.q_end, start + _CHECKED_QUERIES))
            if not agree(call.out[part.q_start : part.q_end], attend_segment(call, k, v, part)[0]):
                return False
    return True
