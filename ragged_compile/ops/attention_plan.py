"""Builds attention's plans on the host, in time linear in the size of the padded batch.

A plan gives each packed query one interval `[lo, hi)` of keys, and divides the queries and keys into segments that no
attention crosses. Each `plan_` function returns the table and the header that `Plan.of` reads.
"""

import itertools
import operator
import sys
from array import array

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels.attention.plan import Pattern, aligned


def _tensor(values: array) -> Tensor:
    return torch.frombuffer(values, dtype=torch.int32)


def _encode(
    pattern: Pattern,
    size: int,
    segments: int,
    q_offsets: list[int],
    k_offsets: list[int],
    indexed: bool,
    window: tuple[int, int] = (0, 0),
) -> tuple[array, Tensor]:
    """Returns a plan's table, with empty intervals and no key index yet, and its header.

    If there are fewer than `segments` segments, empty ones make up the number.
    """
    spare = segments + 1 - len(q_offsets)
    q_offsets, k_offsets = q_offsets + q_offsets[-1:] * spare, k_offsets + k_offsets[-1:] * spare
    gap = [0] * (aligned(len(q_offsets)) - len(q_offsets))
    table = array("i", bytes(8 * aligned(size))) + array("i", q_offsets + gap + k_offsets + gap)
    return table, _tensor(array("i", [pattern, *window, size, indexed, *q_offsets, *k_offsets])).clone()


def plan_lengths(lengths: list[int], causal: bool, size: int, segments: int = 0) -> tuple[Tensor, Tensor]:
    """Plans self-attention within segments of the given lengths.

    This is the usual case. It fills the table by repeating bytes, which at serving sizes is faster than dispatching
    tensor ops.
    """
    lengths = list(filter(None, lengths))
    offsets = list(itertools.accumulate(lengths, initial=0))
    table, header = _encode(Pattern.CAUSAL if causal else Pattern.FULL, size, segments, offsets, offsets, False)
    words, tokens, hi_start = [offset.to_bytes(4, sys.byteorder) for offset in offsets], offsets[-1], aligned(size)
    table[:tokens] = array("i", b"".join(map(operator.mul, words, lengths)))
    table[hi_start : hi_start + tokens] = array("i", b"".join(map(operator.mul, words[1:], lengths)))
    result = _tensor(table).clone()  # The clone lies in torch's own memory, which is aligned for the kernels.
    if causal:
        torch.arange(1, tokens + 1, device="cpu", out=result[hi_start : hi_start + tokens])
    return result, header


def plan_batch(
    facts: list[Tensor], causal: bool, size: int, segments: int = 0, key_rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Plans `size` packed queries, in exactly `segments` segments if that is given.

    `facts` are [sequences, columns]: the packed queries, the packed keys, the keys that can be seen, and
    optionally each query's first and end column, which then replace `causal`. `key_rows` gives each key's row
    in K and V, where that isn't its place among the packed keys.
    """
    queries, keys, visible, *runs = facts
    all_keys_visible = key_rows is None and (keys is visible or torch.equal(keys, visible))
    if not runs and all_keys_visible and (queries is keys or torch.equal(queries, keys)):
        return plan_lengths(queries.sum(1).tolist(), causal, size, segments)

    sequence, column = queries.nonzero().unbind(1)
    width = visible.shape[1]
    if runs:
        first, end = (run[sequence, column] for run in runs)
    else:
        first = torch.zeros_like(column)
        end = (column + 1).clamp_(max=width) if causal else first + width
    seen_before = F.pad(visible.flatten().cumsum(0), (1, 0))
    lo, hi = seen_before[sequence * width + first], seen_before[sequence * width + end]
    q_offsets, k_offsets = _cut(sequence, lo, hi, seen_before[sequence * width], int(seen_before[-1]), segments)
    # On a short batch a window looks causal, but a kernel in a CUDA graph must serve long batches too.
    pattern, window = (Pattern.INTERVALS, (0, 0)) if runs and segments else _pattern(lo, hi, q_offsets, k_offsets)
    blank, header = _encode(
        pattern, size, segments, q_offsets.tolist(), k_offsets.tolist(), not all_keys_visible, window
    )
    key_index = [] if all_keys_visible else [visible[keys].nonzero()[:, 0] if key_rows is None else key_rows[visible]]
    table = torch.cat([_tensor(blank), *(index.int() for index in key_index)])
    table[: len(lo)], table[aligned(size) : aligned(size) + len(hi)] = lo, hi
    return table, header


def plan_groups(queries: list[int], keys: list[int], size: int, key_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Plans segments in which every query sees every key.

    `queries` and `keys` hold each segment's counts, and `key_rows` lists the keys' rows in K and V, in order.
    """
    q_offsets, k_offsets = (list(itertools.accumulate(counts, initial=0)) for counts in (queries, keys))
    table, header = _encode(Pattern.FULL, size, 0, q_offsets, k_offsets, True)
    words, tokens = [offset.to_bytes(4, sys.byteorder) for offset in k_offsets], q_offsets[-1]
    for start, bounds in (0, words), (aligned(size), words[1:]):
        table[start : start + tokens] = array("i", b"".join(map(operator.mul, bounds, queries)))
    return torch.cat([_tensor(table), key_rows.int()]), header


def plan_intervals(
    lo: Tensor, hi: Tensor, queries: Tensor, keys: Tensor, key_rows: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Plans queries whose intervals `[lo, hi)` of keys are already known.

    `queries` and `keys` hold each sequence's counts. `key_rows` is as in `plan_batch`, but lists the keys in order.
    """
    sequence = torch.repeat_interleave(queries)
    q_offsets, k_offsets = _cut(sequence, lo, hi, (keys.cumsum(0) - keys)[sequence], int(keys.sum()), 0)
    pattern, window = _pattern(lo, hi, q_offsets, k_offsets)
    blank, header = _encode(pattern, len(lo), 0, q_offsets.tolist(), k_offsets.tolist(), key_rows is not None, window)
    table = torch.cat([_tensor(blank), *([] if key_rows is None else [key_rows.int()])])
    table[: len(lo)], table[aligned(len(lo)) : aligned(len(lo)) + len(hi)] = lo, hi
    return table, header


def _cut(sequence: Tensor, lo: Tensor, hi: Tensor, first_key: Tensor, keys: int, bound: int) -> tuple[Tensor, Tensor]:
    """Divides the queries and keys into segments, and returns the offsets of those among the queries and the keys.

    It cuts at each sequence, and within one wherever no interval crosses: between documents or chunks, and after a
    first query that sees no key. If that gives more segments than a nonzero `bound`, it cuts only at the sequences.
    `sequence` and `first_key` give each query's sequence, and the number of that sequence's first key.
    """
    sees = hi > lo
    reached = F.pad((hi * sees).cummax(0).values, (1, 0))[:-1]
    wanted = lo.masked_fill(~sees, keys).flip(0).cummin(0).values.flip(0)
    new_sequence = sequence != F.pad(sequence, (1, 0), value=-1)[:-1]
    starts = (new_sequence | (sees & (reached <= wanted))).nonzero()[:, 0]
    if bound and len(starts) > bound:
        starts = new_sequence.nonzero()[:, 0]
    k_starts = torch.where(new_sequence, first_key, wanted)[starts]
    return F.pad(starts, (0, 1), value=len(sequence)), F.pad(k_starts, (0, 1), value=keys)


def _pattern(lo: Tensor, hi: Tensor, q_offsets: Tensor, k_offsets: Tensor) -> tuple[Pattern, tuple[int, int]]:
    """Returns the simplest pattern that describes all the intervals, and the left and right edges if it is a window."""
    segment = torch.repeat_interleave(q_offsets.diff())
    start, end, position = k_offsets[segment], k_offsets[segment + 1], torch.arange(len(lo), device="cpu")
    from_start = torch.equal(lo, start)
    if from_start and torch.equal(hi, end):
        return Pattern.FULL, (0, 0)
    keys = k_offsets.diff()
    if not ((keys >= q_offsets.diff()) | (keys == 0)).all():
        return Pattern.INTERVALS, (0, 0)
    # This is the key that each query lines up with, when a segment's last query lines up with its last key.
    own = position + end - q_offsets[segment + 1]
    if from_start and torch.equal(hi, start.maximum(own + 1)):
        return Pattern.CAUSAL, (0, 0)
    sees = end > start
    left, right = int(((own - lo) * sees).max()), int(((hi - own - 1) * sees).max())
    lo_slides = torch.equal(lo, start.maximum(own - left))
    sliding = lo_slides and torch.equal(hi, end.minimum(own + right + 1).maximum(start))
    # The library kernels take a negative edge to mean that the window is unbounded on that side.
    return (Pattern.WINDOW, (left, right)) if sliding and min(left, right) >= 0 else (Pattern.INTERVALS, (0, 0))
