"""Flash attention over a plan's intervals. Importing this module imports Triton."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so only constants have them.

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def keeps(seed, slot, position, drop_below):
    """Returns the mask of the weights that dropout keeps, as `dropout.kept` does. A slot is row * heads + head."""
    of_queries, of_keys = tl.load(seed + 2 * slot).to(tl.int32), tl.load(seed + 2 * position + 1).to(tl.int32)
    return ((of_queries | 1)[:, None].to(tl.uint32) * (of_keys | 1).to(tl.uint32)).to(tl.int32) >= drop_below


@triton.jit
def load_bias(at):
    """Loads a tile of the bias as fp32. Bytes are a boolean mask, and become 0 or -inf."""
    added = tl.load(at)
    if added.dtype == tl.uint8:
        added = tl.where(added != 0, 0.0, float("-inf"))
    return added.to(tl.float32)


@triton.jit
def find_tile(offsets, segments, size, BLOCK: tl.constexpr):
    """Returns this program's segment, the start of its tile, and the segment's end. No tile spans two segments.

    Segment s owns the programs from offsets[s] // BLOCK + s on, which is always enough. So the grid depends
    only on the bounds on tokens and segments, and a captured launch serves every layout. The filler rows,
    up to `size`, are one more segment.
    """
    program, segment = tl.program_id(0), -1
    for chunk in range(0, segments + 1, 128):
        index = chunk + tl.arange(0, 128)
        first_program = tl.load(offsets + index, index <= segments, 0) // BLOCK + index
        segment += tl.sum(((first_program <= program) & (index <= segments)).to(tl.int32))
    start = tl.load(offsets + segment, segment >= 0, 0)  # Keys may start late, which leaves programs spare.
    end = tl.where(segment >= 0, tl.load(offsets + segment + 1, segment < segments, size), 0)
    return segment, start + (program - start // BLOCK - segment) * BLOCK, end


@triton.jit
def accumulate(
    state, query, keys, bias, dropping, start, stop, end, lo, hi, scale, softcap,
    MASKED: tl.constexpr, INDEXED: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, UPCAST: tl.constexpr,
    CAPPED: tl.constexpr, BIASED: tl.constexpr, DROPS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Folds the key tiles from `start` to `stop` into the online softmax, in base 2."""
    total, peak, weight = state
    k_base, v_base, key_index, k_stride, v_stride = keys
    key_dims, value_dims = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    for tile in range(start, stop, BLOCK_N):
        position = tile + tl.arange(0, BLOCK_N)
        # Rows past `end` belong to another sequence, and a NaN there would survive a zero weight.
        inside = position < end if MASKED else tl.full([BLOCK_N], True, tl.int1)
        row = (tl.load(key_index + position, inside, 0) if INDEXED else position).to(tl.int64)
        k = tl.load(k_base + row[:, None] * k_stride + key_dims, inside[:, None] & (key_dims < HEAD_DIM), 0.0)
        v = tl.load(v_base + row[:, None] * v_stride + value_dims, inside[:, None] & (value_dims < VALUE_DIM), 0.0)
        if UPCAST:
            k, v = k.to(tl.float32), v.to(tl.float32)
        scores = tl.dot(query, tl.trans(k), input_precision=PRECISION) * scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        if BIASED:
            bias_rows, k_places, bias_k_stride = bias
            column = tl.load(k_places + 2 * position + 1, inside, 0)
            added = load_bias(bias_rows[:, None] + column * bias_k_stride)
            scores += tl.where(added == float("-inf"), added, tl.maximum(added, -1e38, tl.PropagateNan.ALL) * LOG2_E)
        if MASKED:
            scores = tl.where((position >= lo[:, None]) & (position < hi[:, None]), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        probabilities = tl.exp2(scores - shift[:, None])
        decay = tl.exp2(peak - shift)
        weight = weight * decay + tl.sum(probabilities, 1)
        if DROPS:
            seed, slot, drop_below, keep_scale = dropping
            probabilities = tl.where(keeps(seed, slot, position, drop_below), probabilities * keep_scale, 0.0)
        total = tl.dot(probabilities.to(v.dtype), v, total * decay[:, None], input_precision=PRECISION)
        peak = new_peak
    return total, peak, weight


@triton.jit(do_not_specialize=["segments", "size", "drop_below"])
def attention(
    q, k, v, out, lse, lo_table, hi_table, offsets, key_index, segments, size, scale,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride,
    softcap, bias, q_places, k_places, bias_row_stride, bias_head_stride, bias_q_stride, bias_k_stride,
    seed, drop_below, keep_scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    INDEXED: tl.constexpr, WITH_LSE: tl.constexpr, UPCAST: tl.constexpr, CAPPED: tl.constexpr, BIASED: tl.constexpr,
    DROPS: tl.constexpr, PRECISION: tl.constexpr, UNIT: tl.constexpr, MENDS: tl.constexpr,
):  # fmt: skip
    """Computes the forward. One program serves one head of one tile of queries.

    The heads' strides count in `UNIT`s: Triton itself notes only multiples of 16, and without knowing the alignment it
    loads element by element, and spills. With `MENDS`, another kernel has filled `out`, and only the tiles that hold a
    NaN or a row with no key are computed again.
    """
    head = tl.program_id(1)
    _, tile_start, segment_end = find_tile(offsets, segments, size, BLOCK_M)
    if tile_start >= segment_end:
        return

    row = tile_start + tl.arange(0, BLOCK_M)
    live = row < segment_end
    lo, hi = tl.load(lo_table + row, live, 0), tl.load(hi_table + row, live, 0)
    key_dims, value_dims = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    if MENDS:
        found_at = out + (row.to(tl.int64)[:, None] * HEADS + head) * VALUE_DIM + value_dims
        found = tl.load(found_at, live[:, None] & (value_dims < VALUE_DIM), 0.0).to(tl.float32)
        if tl.max(((found != found) | (live & (lo >= hi))[:, None]).to(tl.int32)) == 0:
            return
    end = tl.max(tl.where(lo < hi, hi, 0))
    start = tl.min(tl.where(lo < hi, lo, end))
    # Whole tiles that every query sees need no mask.
    inner_start = tl.minimum(start + tl.cdiv(tl.maximum(tl.max(lo) - start, 0), BLOCK_N) * BLOCK_N, end)
    inner_end = inner_start + tl.maximum(tl.min(tl.where(live, hi, end)) - inner_start, 0) // BLOCK_N * BLOCK_N

    row = row.to(tl.int64)
    query_at = q + (head.to(tl.int64) * q_head_stride + row[:, None] * q_stride) * UNIT + key_dims
    query = tl.load(query_at, live[:, None] & (key_dims < HEAD_DIM), 0.0)
    if UPCAST:
        query = query.to(tl.float32)
    kv_head = (head // GROUP).to(tl.int64)
    k, v = k + kv_head * k_head_stride * UNIT, v + kv_head * v_head_stride * UNIT
    keys = k, v, key_index, k_stride * UNIT, v_stride * UNIT
    state = (
        tl.zeros([BLOCK_M, BLOCK_V], tl.float32),
        tl.full([BLOCK_M], float("-inf"), tl.float32),
        tl.zeros([BLOCK_M], tl.float32),
    )
    bias_rows = bias
    if BIASED:
        sequence, column = tl.load(q_places + 2 * row, live, 0), tl.load(q_places + 2 * row + 1, live, 0)
        bias_rows = bias + sequence * bias_row_stride + head.to(tl.int64) * bias_head_stride + column * bias_q_stride
    dropping = seed, row * HEADS + head, drop_below, keep_scale
    edges = start, inner_start, inner_end, end
    for part in tl.static_range(3):
        state = accumulate(
            state, query, keys, (bias_rows, k_places, bias_k_stride), dropping,
            edges[part], edges[part + 1], end, lo, hi, scale * LOG2_E, softcap * LOG2_E,
            part != 1, INDEXED, HEAD_DIM, VALUE_DIM, BLOCK_N, BLOCK_D, BLOCK_V, UPCAST, CAPPED, BIASED, DROPS,
            PRECISION,
        )  # fmt: skip

    total, peak, weight = state
    blind = (lo >= hi) | (weight == 0)
    weight = tl.where(blind, 1.0, weight)
    result = tl.where(blind[:, None], 0.0, total / weight[:, None])
    out_at = out + (row[:, None] * HEADS + head) * VALUE_DIM + value_dims
    tl.store(out_at, result.to(out.dtype.element_ty), live[:, None] & (value_dims < VALUE_DIM))
    if WITH_LSE:
        tl.store(lse + row * HEADS + head, (peak + tl.log2(weight)) / LOG2_E, live)
