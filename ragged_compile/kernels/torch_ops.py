"""Ragged attention from torch's own dense kernels. It runs on any device, and is the CPU's kernel.

Long segments are read in place, one call each. Short ones would drown in call overhead, so those of
similar length are gathered into a small padded batch. Irregular intervals are cut into blocks of queries,
each reading only the keys that it can see.
"""

import collections
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.kernels import oracle
from ragged_compile.kernels.base import Kernel
from ragged_compile.kernels.plan import Config, Pattern, Plan, Segment

_QUERY_BLOCK = 128
_SHORT = 16  # segments up to this long are batched
_LENGTH_STEP = 4
_WORTH_BATCHING = 4


@dataclasses.dataclass(frozen=True)
class _Block:
    segment: Segment
    causal: bool = False
    masked: bool = False


@dataclasses.dataclass(frozen=True)
class _Batch:
    """Each segment is padded with its own last row, so that nothing leaks between them."""

    queries: Tensor  # [segments, width] row numbers
    keys: Tensor
    allowed: Tensor  # [segments, 1, queries, keys]
    real: Tensor  # the positions in the flattened batch that aren't padding
    rows: Tensor  # and the output rows that they fill


def _batch(plan: Plan, segments: list[Segment]) -> _Batch:
    device = plan.table.device
    q_start, q_end, k_start, k_end = torch.tensor(segments, device=device).unsqueeze(2).unbind(1)
    queries = q_start + torch.arange(max(s.q_end - s.q_start for s in segments), device=device)
    keys = k_start + torch.arange(max(s.k_end - s.k_start for s in segments), device=device)
    real = (queries < q_end).flatten().nonzero()[:, 0]
    queries = queries.minimum(q_end - 1)
    lo, hi = (bound[queries][:, None, :, None] for bound in plan.intervals)
    allowed = (keys[:, None, None] >= lo) & (keys[:, None, None] < hi)
    return _Batch(queries, keys.minimum(k_end - 1), allowed, real, queries.flatten()[real])


def _blocks(plan: Plan, segment: Segment, bounds: list[list[int]] | None) -> list[_Block]:
    # With no mask and less than one vector of keys, the CPU's flash kernel turns NaN scores into zeros.
    if plan.pattern is not Pattern.INTERVALS and segment.k_end - segment.k_start >= _SHORT:
        return [_Block(segment, causal=plan.pattern is Pattern.CAUSAL)]
    blocks = []
    for start in range(segment.q_start, segment.q_end, _QUERY_BLOCK):
        block = segment._replace(q_start=start, q_end=min(start + _QUERY_BLOCK, segment.q_end))
        if bounds:
            seeing = [(lo, hi) for lo, hi in bounds[start : block.q_end] if lo < hi] or [(0, 0)]
            block = block._replace(k_start=min(seeing)[0], k_end=max(hi for _, hi in seeing))
        blocks.append(_Block(block, masked=True))
    return blocks


def _schedule(plan: Plan) -> tuple[list[_Block], list[_Batch]]:
    on_host = plan.table.is_cpu  # elsewhere, reading the intervals back would wait for the device
    by_length = collections.defaultdict(list)
    for segment in plan.segments:
        keys = segment.k_end - segment.k_start
        length = max(segment.q_end - segment.q_start, keys)
        by_length[-(-length // _LENGTH_STEP) if on_host and keys and length <= _SHORT else None].append(segment)
    bounds = torch.stack(plan.intervals, 1).tolist() if on_host and plan.pattern is Pattern.INTERVALS else None
    blocks, batches = [], []
    for group, segments in by_length.items():
        if group and len(segments) >= _WORTH_BATCHING:
            batches.append(_batch(plan, segments))
        else:
            blocks += [block for segment in segments for block in _blocks(plan, segment, bounds)]
    return blocks, batches


def _gather(heads: Tensor, rows: Tensor) -> Tensor:
    return heads.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)


def _dense(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, causal: bool, scale: float) -> Tensor:
    """All are [batch, heads, tokens, size]."""
    if q.is_cpu and q.shape[3] == v.shape[3] and allowed is None:
        return _compat.cpu_flash_attention(q, k, v, 0.0, causal, scale=scale)[0]
    out = F.scaled_dot_product_attention(
        q, k, v, allowed, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out if allowed is None or q.is_cpu else out.masked_fill(~allowed.any(-1, keepdim=True), 0)


class TorchKernel(Kernel):
    name = "torch"
    capturable = False  # it reads the layout on the host

    def refusal(self, config: Config, plan: Plan) -> str | None:
        return None

    def run(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, config: Config, out: Tensor, lse: Tensor | None) -> None:
        if self not in plan.derived:
            plan.derived[self] = _schedule(plan)
        blocks, batches = plan.derived[self]
        k, v = plan.visible_rows(k), plan.visible_rows(v)
        queries, keys, values, results = (x.transpose(0, 1)[None] for x in (q, k, v, out))
        for block in blocks:
            q_start, q_end, k_start, k_end = block.segment
            target = results.narrow(2, q_start, q_end - q_start)
            if k_start == k_end:
                target.zero_()
                continue
            allowed = oracle.allowed_pairs(plan, block.segment) if block.masked else None
            asking = queries.narrow(2, q_start, q_end - q_start)
            seen = keys.narrow(2, k_start, k_end - k_start), values.narrow(2, k_start, k_end - k_start)
            target.copy_(_dense(asking, *seen, allowed, block.causal, config.scale))
        for batch in batches:
            gathered = _gather(q, batch.queries), _gather(k, batch.keys), _gather(v, batch.keys)
            result = _dense(*gathered, batch.allowed, False, config.scale).transpose(1, 2).flatten(0, 1)
            out.index_copy_(0, batch.rows, result.index_select(0, batch.real))
        if plan.q_offsets[-1] < q.shape[0]:
            out[plan.q_offsets[-1] :] = 0
        if lse is not None:  # SDPA doesn't return it
            lse.fill_(float("-inf"))
            for segment in plan.segments:
                lse[segment.q_start : segment.q_end] = oracle.attend_segment(q, k, v, plan, config.scale, segment)[1]
