"""Attention for one query a sequence, with its keys split among programs. Importing this module imports Triton.

With `INDIRECT`, a kernel finds the cache and the plan through `where`, a row of integers in the order of `Addresses`.
So a captured launch serves any cache, of any length.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ragged_compile.kernels.attention.triton.forward import LOG2_E, accumulate


@triton.jit
def _cache(where, like):
    """Returns a cache's address, and the strides of its tokens and its heads. All three keep each row on 16 bytes."""
    address = tl.multiple_of(tl.load(where).to(tl.pointer_type(like.dtype.element_ty)), 16)
    return address, tl.load(where + 1) * 8, tl.load(where + 2) * 8


@triton.jit
def _integers(where):
    return tl.load(where).to(tl.pointer_type(tl.int32))


@triton.jit
def _write(new, stride, head_stride, where, row, head, token, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    (cache, cache_stride, cache_head_stride), dims = _cache(where, new), tl.arange(0, BLOCK)
    entry = tl.load(new + row * stride + head * head_stride + dims, dims < SIZE)
    tl.store(cache + token * cache_stride + head * cache_head_stride + dims, entry, dims < SIZE)


@triton.jit
def write_entries(
    k, v, where, k_stride, k_head_stride, v_stride, v_head_stride,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Writes each live sequence's new key and value into its cache. One program serves one head of one row."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    if row < tl.load(where + 10):
        sequence = tl.load(tl.load(where + 9).to(tl.pointer_type(tl.int64)) + row)
        token = sequence * tl.load(where + 11) + tl.load(where + 12)
        _write(k, k_stride, k_head_stride, where, row, head, token, HEAD_DIM, BLOCK_D)
        _write(v, v_stride, v_head_stride, where + 3, row, head, token, VALUE_DIM, BLOCK_V)


@triton.jit
def attend_splits(
    q, parts, part_lse, scale, softcap, q_stride, q_head_stride, where,
    k, v, lo_table, hi_table, key_index, k_stride, k_head_stride, v_stride, v_head_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    INDIRECT: tl.constexpr, UNIT: tl.constexpr, UPCAST: tl.constexpr, CAPPED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Attends to one split of one query's keys in each program, for all the heads that share a KV head."""
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    if INDIRECT:
        (k_at, k_step, k_head_step), (v_at, v_step, v_head_step) = _cache(where, q), _cache(where + 3, q)
        lo, hi, index = tl.load(_integers(where + 6) + row), tl.load(_integers(where + 7) + row), _integers(where + 8)
    else:
        k_at, k_step, k_head_step = k, k_stride * UNIT, k_head_stride * UNIT
        v_at, v_step, v_head_step = v, v_stride * UNIT, v_head_stride * UNIT
        lo, hi, index = tl.load(lo_table + row), tl.load(hi_table + row), key_index
    share = tl.cdiv(tl.cdiv(tl.maximum(hi - lo, 0), SPLITS), BLOCK_N) * BLOCK_N
    start = lo + split * share
    stop = tl.minimum(start + share, hi)

    member, key_dims, value_dims = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    head, is_head = kv_head * GROUP + member, member < GROUP
    query_at = q + row * q_stride + head[:, None] * q_head_stride + key_dims
    query = tl.load(query_at, is_head[:, None] & (key_dims < HEAD_DIM), 0.0)
    if UPCAST:
        query = query.to(tl.float32)
    state = (
        tl.zeros([BLOCK_G, BLOCK_V], tl.float32),
        tl.full([BLOCK_G], float("-inf"), tl.float32),
        tl.zeros([BLOCK_G], tl.float32),
    )
    keys = k_at + kv_head * k_head_step, v_at + kv_head * v_head_step, index, k_step, v_step
    total, peak, weight = accumulate(
        state, query, keys, (q, q, 0), (q, 0, 0, 0), start, stop, stop, member * 0 + start, member * 0 + stop,
        scale * LOG2_E, softcap * LOG2_E, True, True, HEAD_DIM, VALUE_DIM, BLOCK_N, BLOCK_D, BLOCK_V, UPCAST, CAPPED,
        False, False, PRECISION,
    )  # fmt: skip
    weight, part = tl.where(weight == 0, 1.0, weight), (row * HEADS + head) * SPLITS + split
    stored = is_head[:, None] & (value_dims < VALUE_DIM)
    tl.store(parts + part[:, None] * VALUE_DIM + value_dims, total / weight[:, None], stored)
    tl.store(part_lse + part, peak + tl.log2(weight), is_head)


@triton.jit
def merge_splits(
    parts, part_lse, out, lse,
    VALUE_DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK_V: tl.constexpr, WITH_LSE: tl.constexpr,
):  # fmt: skip
    """Merges the splits' results by their log-sum-exps. One program serves one head of one query."""
    slot, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)
    part = slot * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(part_lse + part)
    peak = tl.max(logs)
    shares = tl.exp2(logs - tl.where(peak == float("-inf"), 0.0, peak))
    weight = tl.sum(shares)
    weight = tl.where(weight == 0, 1.0, weight)
    total = tl.sum(tl.load(parts + part[:, None] * VALUE_DIM + dims, dims[None] < VALUE_DIM, 0.0) * shares[:, None], 0)
    tl.store(out + slot * VALUE_DIM + dims, (total / weight).to(out.dtype.element_ty), dims < VALUE_DIM)
    if WITH_LSE:
        tl.store(lse + slot, (peak + tl.log2(weight)) / LOG2_E)
