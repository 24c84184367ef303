"""Turns a batch's masks into its token count, its row index and its plans. Importing this module imports Triton."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ragged_compile.kernels.attention.triton.marks import Mark

PACKED, KEY = tl.constexpr(int(Mark.PACKED)), tl.constexpr(int(Mark.KEY))
ASKS, MUST_SEE = tl.constexpr(int(Mark.ASKS)), tl.constexpr(int(Mark.MUST_SEE))
NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def _marked(marks, at, end, MARK: tl.constexpr):
    """Returns 1 for each place in `at` that has the mark, and 0 for the others and outside [0, end)."""
    return ((tl.load(marks + at, (at >= 0) & (at < end), 0) & MARK) != 0).to(tl.int32)


@triton.jit
def _count(marks, end, MARK: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.int32)
    for start in range(0, end, BLOCK):
        total += _marked(marks, start + tl.arange(0, BLOCK), end, MARK)
    return tl.sum(total)


@triton.jit
def _ranks(flags, before):
    """Returns the number of flags ahead of each place, and the number ahead of the next block."""
    return before + tl.cumsum(flags, 0) - flags, before + tl.sum(flags)


@triton.jit
def _plan_sequence(
    marks, band, tables, places, positions, summary, row, rows, columns, packed, keys, room, BLOCK: tl.constexpr
):  # fmt: skip
    """Writes the intervals, key index and places of the sequence numbered `row`.

    `packed` and `keys` count the tokens and keys of earlier sequences. Column c sees the keys in [c + low, c + high).
    """
    lo_table, hi_table, key_index = tables
    low = tl.minimum(tl.maximum(tl.load(band), -columns), columns)
    high = tl.minimum(tl.maximum(tl.load(band + 1), -columns), columns)
    before_low, before_high = keys + _count(marks, low, KEY, BLOCK), keys + _count(marks, high, KEY, BLOCK)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        is_packed, is_key = _marked(marks, column, columns, PACKED), _marked(marks, column, columns, KEY)
        rank, packed = _ranks(is_packed, packed)
        key_rank, keys = _ranks(is_key, keys)
        lo, before_low = _ranks(_marked(marks, column + low, columns, KEY), before_low)
        hi, before_high = _ranks(_marked(marks, column + high, columns, KEY), before_high)
        hi = tl.where(_marked(marks, column, columns, ASKS) != 0, tl.maximum(lo, hi), lo)
        fits = (is_packed != 0) & (rank < room)
        tl.store(lo_table + rank, lo, fits)
        tl.store(hi_table + rank, hi, fits)
        tl.store(key_index + key_rank, rank, fits & (is_key != 0))
        if tl.program_id(1) == 0:
            tl.store(places + 2 * rank, row, fits)
            tl.store(places + 2 * rank + 1, column, fits)
            tl.store(positions + row * columns + column, tl.where(fits, rank, -1), column < columns)
        if tl.program_id(1) == tl.num_programs(1) - 1:
            among_keys = tl.where(fits & (is_key != 0), key_rank, -1)
            tl.store(positions + (rows + row) * columns + column, among_keys, column < columns)
        if tl.max(_marked(marks, column, columns, MUST_SEE) * (hi == lo).to(tl.int32)) > 0:
            tl.store(summary + 2, 1)


@triton.jit
def _plan_filler(marks, tables, places, rows, columns, packed, keys, room, BLOCK: tl.constexpr):
    """Writes the entries of the filler rows, which copy the first packed row and see no key."""
    lo_table, hi_table, key_index = tables
    firsts = tl.full([BLOCK], NOWHERE, tl.int32)
    for start in range(0, rows * columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        firsts = tl.minimum(firsts, tl.where(_marked(marks, at, rows * columns, PACKED) != 0, at, NOWHERE))
    first = tl.where(packed > 0, tl.min(firsts), 0)
    for start in range(keys, room, BLOCK):
        rank = start + tl.arange(0, BLOCK)
        is_filler = (rank >= packed) & (rank < room)
        tl.store(key_index + rank, 0, rank < room)
        tl.store(lo_table + rank, 0, is_filler)
        tl.store(hi_table + rank, 0, is_filler)
        if tl.program_id(1) == 0:
            tl.store(places + 2 * rank, first // columns, is_filler)
            tl.store(places + 2 * rank + 1, first % columns, is_filler)


@triton.jit(do_not_specialize=["rows", "columns", "room", "segments", "pitch"])
def plan(
    marks, bands, all_tables, places, positions, summaries, rows, columns, room, segments, pitch,
    ROW_BLOCK: tl.constexpr, SCAN_BLOCK: tl.constexpr,
):  # fmt: skip
    """Plans a batch of `rows` sequences into `room` packed rows. `DevicePlanner` holds the buffers.

    One program serves one sequence under one mask, and one more for each mask writes the totals. Each counts the
    earlier sequences for itself, so none waits for another.
    """
    sequence, mask = tl.program_id(0), tl.program_id(1)
    marks += mask * rows * columns
    table, summary = all_tables + mask * 5 * pitch, summaries + mask * 3
    tables, q_offsets, k_offsets = (table, table + pitch, table + 4 * pitch), table + 2 * pitch, table + 3 * pitch
    packed = _count(marks, sequence * columns, PACKED, SCAN_BLOCK)
    keys = _count(marks, sequence * columns, KEY, SCAN_BLOCK)
    if sequence < rows:
        tl.store(q_offsets + sequence, packed)
        tl.store(k_offsets + sequence, keys)
        _plan_sequence(
            marks + sequence * columns, bands + 2 * mask, tables, places, positions, summary, sequence, rows,
            columns, packed, keys, room, ROW_BLOCK,
        )  # fmt: skip
    else:
        tl.store(summary, packed)
        tl.store(summary + 1, keys)
        for start in range(rows, segments + 1, ROW_BLOCK):
            spare = start + tl.arange(0, ROW_BLOCK)
            tl.store(q_offsets + spare, packed, spare <= segments)
            tl.store(k_offsets + spare, keys, spare <= segments)
        _plan_filler(marks, tables, places, rows, columns, packed, keys, room, SCAN_BLOCK)
