"""Ragged attention from torch's own dense kernels. It runs on any device, with nothing to build.

Long segments are read in place, one call each. Short ones would drown in call overhead, so those of
similar length are gathered into a small padded batch. Irregular intervals are cut into blocks of queries,
each reading only the keys that it can see. What the CPU's fused kernel can't do is done by the definition.
"""

import collections
import dataclasses

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention import oracle
from ragged_compile.kernels.attention.base import AttentionKernel, clear_filler_rows
from ragged_compile.kernels.attention.call import AttentionCall, Config, Gradients
from ragged_compile.kernels.attention.plan import Pattern, Plan, Segment

_QUERY_BLOCK = 128
_SHORT = 16  # Segments up to this long are batched.
_LENGTH_STEP = 4
_WORTH_BATCHING = 4


@dataclasses.dataclass(frozen=True)
class _Block:
    """The queries and keys of one dense call. If `masked`, their intervals are passed to it as a mask."""

    segment: Segment
    causal: bool = False
    masked: bool = False


@dataclasses.dataclass(frozen=True)
class _ShortSegments:
    """Short segments as one padded batch. Each is padded with its own last row, so that nothing leaks between them."""

    queries: Tensor  # It holds row numbers, as [segments, width].
    keys: Tensor
    allowed: Tensor  # [segments, 1, queries, keys]
    real: Tensor  # These positions in the flattened batch aren't padding.
    rows: Tensor  # They fill these rows of the output.


def _batch(plan: Plan, segments: list[Segment]) -> _ShortSegments:
    device = plan.table.device
    q_start, q_end, k_start, k_end = torch.tensor(segments, device=device).unsqueeze(2).unbind(1)
    queries = q_start + torch.arange(max(s.q_end - s.q_start for s in segments), device=device)
    keys = k_start + torch.arange(max(s.k_end - s.k_start for s in segments), device=device)
    real = (queries < q_end).flatten().nonzero()[:, 0]
    queries = queries.minimum(q_end - 1)
    lo, hi = (bound[queries][:, None, :, None] for bound in plan.intervals)
    allowed = (keys[:, None, None] >= lo) & (keys[:, None, None] < hi)
    return _ShortSegments(queries, keys.minimum(k_end - 1), allowed, real, queries.flatten()[real])


def _is_fused(config: Config) -> bool:
    """Tells whether torch's fused CPU kernel can serve this configuration."""
    is_plain = not (config.softcap or config.dropout)
    return config.device.type == "cpu" and config.head_dim == config.value_dim and is_plain


def _blocks(plan: Plan, segment: Segment, bounds: list[list[int]] | None, blockwise: bool) -> list[_Block]:
    """Cuts a segment into dense calls. With `bounds`, the intervals as lists, each reads only the keys that it sees."""
    keys = segment.k_end - segment.k_start
    # torch's causal diagonal starts at the top left, so it matches ours only in a square.
    square_causal = plan.pattern is Pattern.CAUSAL and keys == segment.q_end - segment.q_start
    # With no mask and less than one vector of keys, the CPU's flash kernel turns NaN scores into zeros.
    if (plan.pattern is Pattern.FULL or square_causal) and not blockwise and keys >= _SHORT:
        return [_Block(segment, causal=plan.pattern is Pattern.CAUSAL)]
    blocks = []
    for start in range(segment.q_start, segment.q_end, _QUERY_BLOCK):
        block = segment._replace(q_start=start, q_end=min(start + _QUERY_BLOCK, segment.q_end))
        if bounds:
            seeing = [(lo, hi) for lo, hi in bounds[start : block.q_end] if lo < hi] or [(0, 0)]
            block = block._replace(k_start=min(seeing)[0], k_end=max(hi for _, hi in seeing))
        blocks.append(_Block(block, masked=True))
    return blocks


def _schedule(plan: Plan, blockwise: bool, biased: bool) -> tuple[list[_Block], list[_ShortSegments]]:
    """Divides a plan into dense calls and batches of short segments.

    `blockwise` says that each call's scores will be built whole in memory, so the calls are kept small.
    """
    on_host = plan.table.is_cpu  # Elsewhere, reading the intervals back would wait for the device.
    by_length = collections.defaultdict(list)
    for segment in plan.segments:
        keys = segment.k_end - segment.k_start
        length = max(segment.q_end - segment.q_start, keys)
        by_length[-(-length // _LENGTH_STEP) if on_host and keys and length <= _SHORT else None].append(segment)
    ragged = plan.pattern > Pattern.CAUSAL or (blockwise and plan.pattern is Pattern.CAUSAL)
    bounds = torch.stack(plan.intervals, 1).tolist() if on_host and ragged else None
    blocks, batches = [], []
    for group, segments in by_length.items():
        if group and not (blockwise or biased) and len(segments) >= _WORTH_BATCHING:
            batches.append(_batch(plan, segments))
        else:
            blocks += [block for segment in segments for block in _blocks(plan, segment, bounds, blockwise)]
    return blocks, batches


def _gather(heads: Tensor, rows: Tensor) -> Tensor:
    return heads.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)


def _fused(q: Tensor, k: Tensor, v: Tensor, added: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the fused kernel's output and log-sum-exp. q, k and v are [batch, heads, tokens, size]."""
    if causal and scale <= 0:  # torch hides the later keys first, and this scale would undo that.
        q, scale = q * scale, 1.0
    return _compat.cpu_flash_attention(q, k, v, 0.0, causal, attn_mask=added, scale=scale)


def _additive(allowed: Tensor, q: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.where(allowed, q.new_zeros(()) if bias is None else bias, float("-inf"))


def _run_block(call: AttentionCall, heads: list[Tensor], block: _Block) -> None:
    """Computes one block into the call's results. `heads` are q, k, v and out, as [1, heads, tokens, size]."""
    q_start, q_end, k_start, k_end = block.segment
    q, out = (x.narrow(2, q_start, q_end - q_start) for x in (heads[0], heads[3]))
    if k_start == k_end or not _is_fused(call.config):
        keys, values = (x[0].transpose(0, 1) for x in heads[1:3])
        call.out[q_start:q_end], lse = oracle.attend_segment(call, keys, values, block.segment)
    else:
        wide = torch.promote_types(q.dtype, torch.float32)
        added = call.bias.block(block.segment)[None].to(wide) if call.bias else None
        if block.masked:
            added = _additive(oracle.allowed_pairs(call.plan, block.segment), q, added)
        k, v = (x.narrow(2, k_start, k_end - k_start) for x in heads[1:3])
        result, lse = _fused(q, k, v, added, block.causal, call.config.scale)
        out.copy_(result)
        if call.lse is not None:
            lse = (lse if added is None else _blind_to_minus_inf(lse, added))[0].t()
    if call.lse is not None:
        call.lse[q_start:q_end] = lse


def _blind_to_minus_inf(lse: Tensor, added: Tensor) -> Tensor:
    return lse.masked_fill(added.isneginf().all(-1), float("-inf"))


def _run_batch(call: AttentionCall, k: Tensor, v: Tensor, batch: _ShortSegments) -> None:
    added = _additive(batch.allowed, call.q)
    gathered = _gather(call.q, batch.queries), _gather(k, batch.keys), _gather(v, batch.keys)
    result, lse = _fused(*gathered, added, False, call.config.scale)
    call.out.index_copy_(0, batch.rows, result.transpose(1, 2).flatten(0, 1).index_select(0, batch.real))
    if call.lse is not None:
        call.lse[batch.rows] = _blind_to_minus_inf(lse, added).transpose(1, 2).flatten(0, 1)[batch.real]


class TorchKernel(AttentionKernel):
    """The kernel that runs torch's dense attention on each block or batch of segments."""

    name = "torch"
    capturable = False  # It reads the layout on the host.

    def is_last_resort(self, call: AttentionCall) -> bool:
        """On an accelerator it is slower than padded attention, as it launches several kernels for each segment."""
        return call.config.device.type != "cpu" or cuda.of(call.config.device) is not None

    def _scheduled(self, call: AttentionCall, blockwise: bool) -> tuple[list[_Block], list[_ShortSegments]]:
        key = self, blockwise, call.config.biased
        if key not in call.plan.derived:
            call.plan.derived[key] = _schedule(call.plan, *key[1:])
        return call.plan.derived[key]

    def run(self, call: AttentionCall) -> None:
        # Each block's part of a boolean mask is converted to floats, so the blocks must be small.
        is_dense_mask = call.bias is not None and call.bias.values.dtype == torch.bool
        blocks, batches = self._scheduled(call, blockwise=is_dense_mask or not _is_fused(call.config))
        k, v = call.plan.visible_rows(call.k), call.plan.visible_rows(call.v)
        heads = [x.transpose(0, 1)[None] for x in (call.q, k, v, call.out)]
        for block in blocks:
            _run_block(call, heads, block)
        for batch in batches:
            _run_batch(call, k, v, batch)
        clear_filler_rows(call.plan, call.out, call.lse)

    def backward(self, call: AttentionCall, gradients: Gradients) -> None:
        k, v = call.plan.visible_rows(call.k), call.plan.visible_rows(call.v)
        wide = torch.promote_types(call.q.dtype, torch.float32)  # Many blocks add to each key, so the sums are wide.
        sums = gradients._replace(k=gradients.k.to(wide), v=gradients.v.to(wide))
        for block in self._scheduled(call, blockwise=True)[0]:
            if block.segment.k_start < block.segment.k_end:
                oracle.add_segment_gradients(call, k, v, block.segment, sums)
        gradients.k.copy_(sums.k)
        gradients.v.copy_(sums.v)
