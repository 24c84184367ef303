"""Launches the Triton kernels for a decode step: on a plan, or in a CUDA graph on whatever `Addresses` name."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.attention.triton.tiles import block_size
from ragged_compile.kernels.triton_support import allows_tf32, dot_constants, launch

UNIT = 8  # The strides in `Addresses` count in units of this many elements.
_MOST_SPLITS, _LARGEST_GROUP, _TILE_BYTES = 16, 64, 16384


class Addresses(NamedTuple):
    """Where one layer's cache and plan lie on one decode step. decode.py reads these fields by position."""

    k: int
    k_stride: int
    k_head_stride: int
    v: int
    v_stride: int
    v_head_stride: int
    lo: int
    hi: int
    key_index: int
    sequences: int  # It points to the int64 sequence of each of the first `count_` rows.
    count_: int
    pitch: int  # A new entry goes to the row sequence * pitch + column of the cache.
    column: int


def takes_group(heads: int, kv_heads: int) -> bool:
    """Tells whether one program can serve all the query heads that share a KV head."""
    return heads // kv_heads <= _LARGEST_GROUP


def constants_for(q: Tensor, kv_heads: int, value_dim: int, softcap: float) -> dict[str, Any]:
    """Returns the constants of `attend_splits`. It aims at enough splits to give each multiprocessor two programs."""
    (rows, heads, head_dim), gpu = q.shape, cuda.of(q.device)
    wanted = math.ceil(2 * gpu.multiprocessors / (rows * kv_heads)) if gpu else 2
    return dot_constants(q.dtype, allows_tf32(q)) | {
        "HEADS": heads,
        "GROUP": heads // kv_heads,
        "HEAD_DIM": head_dim,
        "VALUE_DIM": value_dim,
        "SPLITS": min(_MOST_SPLITS, 1 << (wanted - 1).bit_length()),
        "BLOCK_G": block_size(heads // kv_heads),
        "BLOCK_N": max(16, min(64, _TILE_BYTES // (block_size(max(head_dim, value_dim)) * q.itemsize))),
        "BLOCK_D": block_size(head_dim),
        "BLOCK_V": block_size(value_dim),
        "CAPPED": bool(softcap),
    }


def _attend(
    q: Tensor, kv_heads: int, scale: float, softcap: float, out: Tensor, lse: Tensor | None, *cache: Any, **how: Any
) -> None:
    from ragged_compile.kernels.attention.triton.decode import attend_splits, merge_splits

    (rows, heads, value_dim), constants = out.shape, constants_for(q, kv_heads, out.shape[2], softcap)
    parts = q.new_empty(rows, heads, constants["SPLITS"], value_dim, dtype=torch.float32)
    part_lse, grid = parts.new_empty(parts.shape[:3]), (rows, kv_heads, constants["SPLITS"])
    arguments = q, parts, part_lse, scale, softcap, *q.stride()[:2], *cache
    launch(q.device, attend_splits[grid], *arguments, **constants, **how)
    merging = {name: constants[name] for name in ("VALUE_DIM", "SPLITS", "BLOCK_V")}
    results = out, part_lse if lse is None else lse
    launch(q.device, merge_splits[(rows * heads,)], parts, part_lse, *results, **merging, WITH_LSE=lse is not None)


def serves(call: AttentionCall) -> bool:
    config = call.config
    is_plain = not (config.biased or config.dropout or config.trains)
    return call.plan.is_decode and is_plain and takes_group(config.heads, config.kv_heads)


def attend(call: AttentionCall) -> None:
    q, k, v, plan, config, out, lse, *_ = call
    unit = math.gcd(UNIT, *(strides := (*k.stride()[:2], *v.stride()[:2])))
    cache = plan.table, k, v, *plan.intervals, plan.key_index, *(stride // unit for stride in strides)
    _attend(q, config.kv_heads, config.scale, config.softcap, out, lse, *cache, INDIRECT=False, UNIT=unit)


def attend_indirectly(
    where: Tensor, kv_heads: int, value_dim: int, scale: float, softcap: float, q: Tensor, *new: Tensor
) -> tuple[Tensor]:
    """Runs a decode step's attention on the cache and the plan whose `Addresses` are in `where`.

    `new` are the layer's new keys and values, which are first written to the cache. A layer that only reads its cache
    has none.
    """
    from ragged_compile.kernels.attention.triton.decode import write_entries

    q, *given = (x if x.stride(2) == 1 else x.contiguous() for x in (q, *new))
    if given:
        sizes = {
            "HEAD_DIM": q.shape[2],
            "VALUE_DIM": value_dim,
            "BLOCK_D": block_size(q.shape[2]),
            "BLOCK_V": block_size(value_dim),
        }
        strides = (stride for x in given for stride in x.stride()[:2])
        launch(q.device, write_entries[len(q), kv_heads], *given, where, *strides, **sizes)
    out, unread = q.new_empty(*q.shape[:2], value_dim), (*[where] * 5, 0, 0, 0, 0)
    _attend(q, kv_heads, scale, softcap, out, None, where, *unread, INDIRECT=True, UNIT=UNIT)
    return (out,)
