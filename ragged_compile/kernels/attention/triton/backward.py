"""The backward of flash attention over a plan's intervals. Importing this module imports Triton.

It is launched twice: over tiles of queries for their gradient and the bias's, and over tiles of keys for theirs.
So only a bias, which sequences and heads may share, is added to atomically.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ragged_compile.kernels.attention.triton.forward import find_tile, keeps, load_bias


@triton.jit
def _rows(base, row, stride, live, SIZE: tl.constexpr, BLOCK: tl.constexpr, UPCAST: tl.constexpr):
    dims = tl.arange(0, BLOCK)
    tile = tl.load(base + row.to(tl.int64)[:, None] * stride + dims, live[:, None] & (dims < SIZE), 0.0)
    return tile.to(tl.float32) if UPCAST else tile


@triton.jit
def _store_rows(base, slot, tile, live, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    dims = tl.arange(0, BLOCK)
    at = base + slot.to(tl.int64)[:, None] * SIZE + dims
    tl.store(at, tile.to(base.dtype.element_ty), live[:, None] & (dims < SIZE))


@triton.jit
def _tile_gradients(
    tiles, row, live, position, inside, head, tables, scoring, biases, dropping,
    HEADS: tl.constexpr, CAPPED: tl.constexpr, BIASED: tl.constexpr, DROPS: tl.constexpr, TO_BIAS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Returns one tile's weights after dropout, and its gradient of q @ k.T. With `TO_BIAS` it adds to the bias's."""
    query, d_out, k, v = tiles
    lo_table, hi_table, lse, delta = tables
    scale, softcap = scoring
    slot = row.to(tl.int64) * HEADS + head
    lo, hi = tl.load(lo_table + row, live, 0), tl.load(hi_table + row, live, 0)
    seen = (position >= lo[:, None]) & (position < hi[:, None]) & inside[None, :]
    scores = tl.dot(query, tl.trans(k), input_precision=PRECISION) * scale
    if CAPPED:
        capped = 2 * tl.sigmoid(2 * scores / softcap) - 1
        scores = softcap * capped
    if BIASED:
        bias, d_bias, q_places, k_places, strides, d_strides = biases
        sequence, column = tl.load(q_places + 2 * row, live, 0), tl.load(q_places + 2 * row + 1, live, 0)
        key_column = tl.load(k_places + 2 * position + 1, inside, 0)
        wide_head = head + tl.zeros_like(column)
        at = (sequence * strides[0] + wide_head * strides[1] + column * strides[2])[:, None] + key_column * strides[3]
        scores += load_bias(bias + at)
    total = tl.load(lse + slot, live, 0.0)
    weights = tl.where(seen, tl.exp(scores - tl.where(total == float("-inf"), 0.0, total)[:, None]), 0.0)
    kept = weights
    if DROPS:
        seed, drop_below, keep_scale = dropping
        kept = tl.where(keeps(seed, slot, position, drop_below), weights * keep_scale, 0.0)
    d_weights = tl.dot(d_out, tl.trans(v), input_precision=PRECISION)
    d_scores = tl.where(seen, kept * d_weights - weights * tl.load(delta + slot, live, 0.0)[:, None], 0.0)
    if TO_BIAS:
        at = (sequence * d_strides[0] + wide_head * d_strides[1] + column * d_strides[2])[:, None]
        tl.atomic_add(d_bias + at + key_column * d_strides[3], d_scores, seen)
    if CAPPED:
        d_scores *= 1 - capped * capped
    return kept, d_scores * scale


@triton.jit
def _rows_that_see(lo_table, hi_table, start, end, first_key, end_key):
    """Returns the shortest range within [start, end) that holds every row that sees a key in [first_key, end_key)."""
    first, last = end, start
    for chunk in range(start, end, 256):
        row = chunk + tl.arange(0, 256)
        sees = (tl.load(lo_table + row, row < end, 0) < end_key) & (tl.load(hi_table + row, row < end, 0) > first_key)
        first = tl.minimum(first, tl.min(tl.where(sees, row, end)))
        last = tl.maximum(last, tl.max(tl.where(sees, row + 1, start)))
    return first, tl.maximum(first, last)


@triton.jit(do_not_specialize=["segments", "size", "drop_below"])
def attention_backward(
    q, k, v, d_out, lse, delta, d_q, d_k, d_v, lo_table, hi_table, offsets, k_offsets, key_index, segments, size, scale,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride,
    softcap, bias, q_places, k_places, bias_row_stride, bias_head_stride, bias_q_stride, bias_k_stride,
    d_bias, d_bias_row_stride, d_bias_head_stride, d_bias_q_stride, d_bias_k_stride, seed, drop_below, keep_scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    INDEXED: tl.constexpr, UPCAST: tl.constexpr, CAPPED: tl.constexpr, BIASED: tl.constexpr, DROPS: tl.constexpr,
    TO_BIAS: tl.constexpr, FOR_KEYS: tl.constexpr, PRECISION: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """Computes the gradients of k and v if `FOR_KEYS`, and else those of q and the bias.

    `size` is the last offset of the side that the programs tile. The gradients must start as zeros.
    """
    tables, scoring, dropping = (lo_table, hi_table, lse, delta), (scale, softcap), (seed, drop_below, keep_scale)
    strides = bias_row_stride, bias_head_stride, bias_q_stride, bias_k_stride
    d_strides = d_bias_row_stride, d_bias_head_stride, d_bias_q_stride, d_bias_k_stride
    biases = bias, d_bias, q_places, k_places, strides, d_strides
    own_head = tl.program_id(1).to(tl.int64)
    q_stride, k_stride, v_stride = q_stride * UNIT, k_stride * UNIT, v_stride * UNIT
    q_head_stride, k_head_stride, v_head_stride = q_head_stride * UNIT, k_head_stride * UNIT, v_head_stride * UNIT
    if FOR_KEYS:
        segment, first, end = find_tile(k_offsets, segments, size, BLOCK_N)
        if first >= end:
            return
        position = first + tl.arange(0, BLOCK_N)
        inside = position < end
        at = tl.load(key_index + position, inside, 0) if INDEXED else position
        keys = _rows(k + own_head * k_head_stride, at, k_stride, inside, HEAD_DIM, BLOCK_D, UPCAST)
        values = _rows(v + own_head * v_head_stride, at, v_stride, inside, VALUE_DIM, BLOCK_V, UPCAST)
        d_keys, d_values = tl.zeros([BLOCK_N, BLOCK_D], tl.float32), tl.zeros([BLOCK_N, BLOCK_V], tl.float32)
        start, stop = tl.load(offsets + segment), tl.load(offsets + segment + 1)
        start, stop = _rows_that_see(lo_table, hi_table, start, stop, first, first + BLOCK_N)
        # This is one loop with no branch, so that Triton can pipeline it.
        for step in range(0, tl.cdiv(stop - start, BLOCK_M) * GROUP):
            row, head = start + step // GROUP * BLOCK_M + tl.arange(0, BLOCK_M), own_head * GROUP + step % GROUP
            live = row < stop
            query = _rows(q + head * q_head_stride, row, q_stride, live, HEAD_DIM, BLOCK_D, UPCAST)
            d_rows = _rows(d_out + head * VALUE_DIM, row, HEADS * VALUE_DIM, live, VALUE_DIM, BLOCK_V, UPCAST)
            kept, d_scores = _tile_gradients(
                (query, d_rows, keys, values), row, live, position, inside, head, tables, scoring, biases,
                dropping, HEADS, CAPPED, BIASED, DROPS, False, PRECISION,
            )  # fmt: skip
            d_values = tl.dot(tl.trans(kept.to(d_rows.dtype)), d_rows, d_values, input_precision=PRECISION)
            d_keys = tl.dot(tl.trans(d_scores.to(query.dtype)), query, d_keys, input_precision=PRECISION)
        _store_rows(d_k, position * (HEADS // GROUP) + own_head, d_keys, inside, HEAD_DIM, BLOCK_D)
        _store_rows(d_v, position * (HEADS // GROUP) + own_head, d_values, inside, VALUE_DIM, BLOCK_V)
    else:
        segment, first, end = find_tile(offsets, segments, size, BLOCK_M)
        if first >= end:
            return
        row = first + tl.arange(0, BLOCK_M)
        live = row < end
        lo, hi = tl.load(lo_table + row, live, 0), tl.load(hi_table + row, live, 0)
        last_key = tl.max(tl.where(lo < hi, hi, 0))
        query = _rows(q + own_head * q_head_stride, row, q_stride, live, HEAD_DIM, BLOCK_D, UPCAST)
        d_rows = _rows(d_out + own_head * VALUE_DIM, row, HEADS * VALUE_DIM, live, VALUE_DIM, BLOCK_V, UPCAST)
        d_query = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for tile in range(tl.min(tl.where(lo < hi, lo, last_key)), last_key, BLOCK_N):
            position = tile + tl.arange(0, BLOCK_N)
            inside = position < last_key
            at = tl.load(key_index + position, inside, 0) if INDEXED else position
            keys = _rows(k + own_head // GROUP * k_head_stride, at, k_stride, inside, HEAD_DIM, BLOCK_D, UPCAST)
            values = _rows(v + own_head // GROUP * v_head_stride, at, v_stride, inside, VALUE_DIM, BLOCK_V, UPCAST)
            _, d_scores = _tile_gradients(
                (query, d_rows, keys, values), row, live, position, inside, own_head, tables, scoring, biases,
                dropping, HEADS, CAPPED, BIASED, DROPS, TO_BIAS, PRECISION,
            )  # fmt: skip
            d_query = tl.dot(d_scores.to(keys.dtype), keys, d_query, input_precision=PRECISION)
        _store_rows(d_q, row * HEADS + own_head, d_query, live, HEAD_DIM, BLOCK_D)
