"""Builds a plan on the host, in time linear in the padded batch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels.plan import Pattern, aligned


def encode(
    pattern: Pattern,
    size: int,
    lo: Tensor,
    hi: Tensor,
    offsets: tuple[list[int], list[int]],
    key_index: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The (table, header) form that `Plan.of` reads."""
    q_offsets, k_offsets = offsets
    header = [pattern, size, key_index is not None, *q_offsets, *k_offsets]
    gap = [0] * (aligned(len(q_offsets)) - len(q_offsets))
    filler = lo.new_zeros(aligned(size) - lo.shape[0])
    parts = [lo, filler, hi, filler, lo.new_tensor([*q_offsets, *gap, *k_offsets, *gap])]
    table = torch.cat(parts if key_index is None else [*parts, key_index]).int()
    return table, table.new_tensor(header)


def plan_lengths(lengths: Tensor, causal: bool, size: int) -> tuple[Tensor, Tensor]:
    """Self-attention within segments of the given lengths."""
    offsets = list(itertools.accumulate(lengths.tolist(), initial=0))
    segment = torch.repeat_interleave(lengths, output_size=offsets[-1])
    ends = lengths.cumsum(0)
    lo = (ends - lengths).index_select(0, segment)
    hi = torch.arange(1, offsets[-1] + 1, device="cpu") if causal else ends.index_select(0, segment)
    return encode(Pattern.CAUSAL if causal else Pattern.FULL, size, lo, hi, (offsets, offsets), None)


def plan_batch(facts: list[Tensor], causal: bool, size: int) -> tuple[Tensor, Tensor]:
    """`facts` are [rows, columns]: the packed queries, the packed keys, the keys that can be seen, and
    optionally each query's first and end column, which then replace `causal`."""
    queries, keys, visible, *runs = facts
    all_keys_visible = keys is visible or torch.equal(keys, visible)
    if not runs and all_keys_visible and (queries is keys or torch.equal(queries, keys)):
        return plan_lengths(queries.sum(1), causal, size)

    row, column = queries.nonzero().unbind(1)
    width = visible.shape[1]
    if runs:
        first, end = (run[row, column] for run in runs)
    else:
        first, end = 0, (column + 1).clamp_(max=width) if causal else width
    seen_before = F.pad(visible.flatten().cumsum(0), (1, 0))
    lo, hi = seen_before[row * width + first], seen_before[row * width + end]
    q_offsets, k_offsets = _cut(row, lo, hi, seen_before[row * width], int(seen_before[-1]))
    key_index = None if all_keys_visible else visible[keys].nonzero()[:, 0]
    pattern = _pattern(lo, hi, q_offsets, k_offsets)
    return encode(pattern, size, lo, hi, (q_offsets.tolist(), k_offsets.tolist()), key_index)


def _cut(row: Tensor, lo: Tensor, hi: Tensor, row_start: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """Cuts at each batch row, and within a row wherever no interval crosses: documents and chunks."""
    sees = hi > lo
    reached = F.pad((hi * sees).cummax(0).values, (1, 0))[:-1]
    wanted = lo.masked_fill(~sees, keys).flip(0).cummin(0).values.flip(0)
    new_row = row != F.pad(row, (1, 0), value=-1)[:-1]
    starts = (new_row | (sees & (reached > row_start) & (reached <= wanted))).nonzero()[:, 0]
    k_starts = torch.where(new_row, row_start, wanted)[starts]
    return F.pad(starts, (0, 1), value=len(row)), F.pad(k_starts, (0, 1), value=keys)


def _pattern(lo: Tensor, hi: Tensor, q_offsets: Tensor, k_offsets: Tensor) -> Pattern:
    segment = torch.repeat_interleave(q_offsets.diff())
    k_start, k_end, q_end = k_offsets[segment], k_offsets[segment + 1], q_offsets[segment + 1]
    if torch.equal(lo, k_start):
        if torch.equal(hi, k_end):
            return Pattern.FULL
        diagonal = k_end - q_end + torch.arange(1, len(lo) + 1, device="cpu")
        if torch.equal(hi, diagonal):
            return Pattern.CAUSAL
    return Pattern.INTERVALS
