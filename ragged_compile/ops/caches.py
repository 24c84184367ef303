"""Reads and writes a KV cache in place, and tells when shared memory makes such a write unsafe."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.ops.define import define_composite


def pitch_of(cache: Tensor) -> int:
    """Returns a cache's pitch: the distance from one sequence to the next in memory, counted in columns.

    If its strides give no such number, this returns its width, and `cache_rows` will copy it.
    """
    sequence, _, column, feature = cache.stride()
    has_pitch = feature == 1 and column and sequence % column == 0 and sequence // column >= cache.shape[2]
    return sequence // column if has_pitch else cache.shape[2]


def cache_rows(cache: Tensor, sequence_pitch: int) -> Tensor:
    """Views a [sequences, heads, columns, size] cache as [tokens, heads, size].

    Token (sequence, column) is row `sequence * sequence_pitch + column`. The view's tokens overlap its heads in
    memory, so only the rows that a key index names mean anything.
    """
    sequences, heads, columns, size = cache.shape
    if cache.stride(3) != 1 or (sequences > 1 and cache.stride(0) != sequence_pitch * cache.stride(2)):
        # The cache doesn't have the strides that it was traced with, so it is copied after all.
        strides = sequence_pitch * heads * size, size, heads * size, 1
        cache = cache.new_empty_strided(cache.shape, strides).copy_(cache)
    tokens = (sequences - 1) * sequence_pitch + columns
    return cache.as_strided((tokens, heads, size), (cache.stride(2), cache.stride(1), 1))


def write_slice(
    cache: Tensor, new: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """Does what `slice_scatter` does, but in place."""
    torch.ops.aten.slice.Tensor(cache, dim, start, end, step).copy_(new)
    return cache


def _places(columns: Tensor, dim: int, new: Tensor) -> Tensor:
    """Expands [sequences, new's columns] column numbers into a `scatter` index of `new`'s shape."""
    sizes = [columns.shape[0], *(size if axis == dim else 1 for axis, size in enumerate(new.shape) if axis)]
    return columns.reshape(sizes).expand_as(new)


def write_columns_in_place(cache: Tensor, dim: int, columns: Tensor, new: Tensor) -> Tensor:
    return cache.scatter_(dim, _places(columns, dim, new), new)


# This is a scatter whose index is the same for every head and feature. `columns` is [sequences, new's columns].
write_columns = define_composite(
    "write_columns(Tensor cache, int dim, Tensor columns, Tensor new) -> Tensor",
    lambda cache, dim, columns, new: cache.scatter(dim, _places(columns, dim, new), new),
)


def _bytes_spanned(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _may_overlap_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in () if tensor.is_contiguous() else sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def any_overlap(arguments: Sequence[Any], written: Sequence[int], whole_storages: bool = False) -> bool:
    """Tells whether an argument at one of the `written` positions may share memory with another, or with itself.

    With `whole_storages`, any two tensors on the same storage count as sharing.
    """
    if any(_may_overlap_itself(arguments[at]) for at in written):
        return True
    sharers = collections.defaultdict(list)
    for at, given in enumerate(arguments):
        if isinstance(given, Tensor) and given.numel():
            sharers[_compat.storage_id(given)].append(at)
    for positions in (positions for positions in sharers.values() if len(positions) > 1):
        spans = [(*((0, 1) if whole_storages else _bytes_spanned(arguments[at])), at in written) for at in positions]
        reach = written_reach = 0
        for start, end, is_written in sorted(spans):
            if start < (reach if is_written else written_reach):
                return True
            reach, written_reach = max(reach, end), max(written_reach, end * is_written)
    return False
