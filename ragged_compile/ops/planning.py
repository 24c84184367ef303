"""Builds a plan on the host, in time linear in the padded batch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels.plan import Pattern, aligned


def _encode(
    pattern: Pattern,
    size: int,
    segments: int,
    lo: Tensor,
    hi: Tensor,
    offsets: tuple[list[int], list[int]],
    key_index: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The (table, header) form that `Plan.of` reads. Spare segments, up to `segments`, get length zero."""
    q_offsets, k_offsets = (each + each[-1:] * (segments + 1 - len(each)) for each in offsets)
    header = [pattern, size, key_index is not None, *q_offsets, *k_offsets]
    gap = [0] * (aligned(len(q_offsets)) - len(q_offsets))
    filler = lo.new_zeros(aligned(size) - lo.shape[0])
    parts = [lo, filler, hi, filler, lo.new_tensor([*q_offsets, *gap, *k_offsets, *gap])]
    table = torch.cat(parts if key_index is None else [*parts, key_index]).int()
    return table, table.new_tensor(header)


def plan_lengths(lengths: Tensor, causal: bool, size: int, segments: int = 0) -> tuple[Tensor, Tensor]:
    """Self-attention within segments of the given lengths."""
    offsets = list(itertools.accumulate(filter(None, lengths.tolist()), initial=0))
    segment = torch.repeat_interleave(lengths, output_size=offsets[-1])
    ends = lengths.cumsum(0)
    lo = (ends - lengths).index_select(0, segment)
    hi = torch.arange(1, offsets[-1] + 1, device="cpu") if causal else ends.index_select(0, segment)
    return _encode(
        Pattern.CAUSAL if causal else Pattern.FULL, size, segments, lo, hi, (offsets, offsets), None
    )


def plan_batch(facts: list[Tensor], causal: bool, size: int, segments: int = 0) -> tuple[Tensor, Tensor]:
    """Plans `size` packed queries, in exactly `segments` segments if that is given.

    `facts` are [rows, columns]: the packed queries, the packed keys, the keys that can be seen, and
    optionally each query's first and end column, which then replace `causal`.
    """
    queries, keys, visible, *runs = facts
    all_keys_visible = keys is visible or torch.equal(keys, visible)
    if not runs and all_keys_visible and (queries is keys or torch.equal(queries, keys)):
        return plan_lengths(queries.sum(1), causal, size, segments)

    row, column = queries.nonzero().unbind(1)
    width = visible.shape[1]
    if runs:
        first, end = (run[row, column] for run in runs)
    else:
        first, end = 0, (column + 1).clamp_(max=width) if causal else width
    seen_before = F.pad(visible.flatten().cumsum(0), (1, 0))
    lo, hi = seen_before[row * width + first], seen_before[row * width + end]
    q_offsets, k_offsets = _cut(row, lo, hi, seen_before[row * width], int(seen_before[-1]), segments)
    key_index = None if all_keys_visible else visible[keys].nonzero()[:, 0]
    # A window is causal on a short batch, but a captured kernel must serve the long ones too.
    pattern = Pattern.INTERVALS if runs and segments else _pattern(lo, hi, q_offsets, k_offsets)
    return _encode(pattern, size, segments, lo, hi, (q_offsets.tolist(), k_offsets.tolist()), key_index)


def _cut(
    row: Tensor, lo: Tensor, hi: Tensor, row_start: Tensor, keys: int, bound: int
) -> tuple[Tensor, Tensor]:
    """Cuts at each batch row, and within a row wherever no interval crosses: documents and chunks."""
    sees = hi > lo
    reached = F.pad((hi * sees).cummax(0).values, (1, 0))[:-1]
    wanted = lo.masked_fill(~sees, keys).flip(0).cummin(0).values.flip(0)
    new_row = row != F.pad(row, (1, 0), value=-1)[:-1]
    starts = (new_row | (sees & (reached > row_start) & (reached <= wanted))).nonzero()[:, 0]
    if bound and len(starts) > bound:
        starts = new_row.nonzero()[:, 0]
    k_starts = torch.where(new_row, row_start, wanted)[starts]
    return F.pad(starts, (0, 1), value=len(row)), F.pad(k_starts, (0, 1), value=keys)


def _pattern(lo: Tensor, hi: Tensor, q_offsets: Tensor, k_offsets: Tensor) -> Pattern:
    segment = torch.repeat_interleave(q_offsets.diff())
    if torch.equal(lo, k_offsets[segment]):
        if torch.equal(hi, k_offsets[segment + 1]):
            return Pattern.FULL
        if torch.equal(q_offsets, k_offsets) and torch.equal(hi, torch.arange(1, len(lo) + 1, device="cpu")):
            return Pattern.CAUSAL
    return Pattern.INTERVALS
