"""Reading and writing a KV cache where it lies."""

import torch
from torch import Tensor


def cache_rows(cache: Tensor, row_pitch: int) -> Tensor:
    """[rows, heads, columns, size] as [tokens, heads, size], with token (row, column) at row * row_pitch + column.

    The view's tokens overlap its heads, so only the rows that a key index names mean anything.
    """
    rows, heads, columns, size = cache.shape
    if cache.stride(3) != 1 or (rows > 1 and cache.stride(0) != row_pitch * cache.stride(2)):
        strides = row_pitch * heads * size, size, heads * size, 1  # not as it was traced, so it is copied after all
        cache = cache.new_empty_strided(cache.shape, strides).copy_(cache)
    return cache.as_strided(((rows - 1) * row_pitch + columns, heads, size), (cache.stride(2), cache.stride(1), 1))


def write_slice(
    cache: Tensor, new: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """`slice_scatter`, in place."""
    torch.ops.aten.slice.Tensor(cache, dim, start, end, step).copy_(new)
    return cache
