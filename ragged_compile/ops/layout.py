"""Describes where a tensor keeps its tokens, and gathers them into packed form."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Place(NamedTuple):
    """Where a tensor keeps its sequences or its columns: as one factor of axis `dim`.

    `inner` is the product of the factors that follow it within that axis. In a [B * S, D] tensor, the sequence has
    `Place(0, S)` and the column `Place(0, 1)`.
    """

    dim: int
    inner: Any = 1


class Layout(NamedTuple):
    """The places of a tensor's sequence and column. None means that the tensor doesn't vary along that one."""

    sequence: Place | None
    column: Place | None


Places = Sequence[tuple[int, Any] | None]  # A layout as plain tuples, which an FX graph can hold.


def layout_of(places: Places) -> Layout:
    return Layout(*(place and Place(*place) for place in places))


def factor_axes(shape: Sequence[Any], layout: Layout, sequences: Any, columns: Any) -> tuple[list[Any], list[int]]:
    """Splits the axes of `shape` until the sequence and the column each have an axis of their own.

    Returns the new shape, and the axes of whichever of the two the layout has.
    """
    factors = [(place, size) for place, size in zip(layout, (sequences, columns), strict=True) if place]
    sizes: list[Any] = []
    axes = [0] * len(factors)
    for dim, remaining in enumerate(shape):
        here = [at for at, (place, _) in enumerate(factors) if place.dim == dim]
        for at in sorted(here, key=lambda at: (factors[at][0].inner, factors[at][1]), reverse=True):
            place, size = factors[at]
            if (outer := remaining // (size * place.inner)) != 1:
                sizes.append(outer)
            axes[at] = len(sizes)
            sizes.append(size)
            remaining = place.inner
        if remaining != 1:
            sizes.append(remaining)
    return sizes, axes


def tokens_first(tensor: Tensor, layout: Layout, sequences: int, columns: int) -> Tensor:
    """Reshapes a tensor to [sequences or 1, columns or 1, *features], and drops feature axes of size 1."""
    sizes, axes = factor_axes(tensor.shape, layout, sequences, columns)
    tensor = tensor.reshape(sizes)
    if axes != list(range(len(axes))):
        tensor = tensor.movedim(axes, list(range(len(axes))))
    if layout.sequence is None:
        tensor = tensor.unsqueeze(0)
    return tensor if layout.column else tensor.unsqueeze(1)


@dataclasses.dataclass(frozen=True)
class Rows:
    """One call's row set: which tokens of a [sequences, columns] batch are packed, in order."""

    sequences: int
    columns: int
    count: int  # Rows past this count are a bucket's filler, and copy a real row.
    places: Tensor  # [tokens, 2]
    # [n, 3]: the sequence and column of each token that repeats a shared prefix, and the packed row with its values.
    repeats: Tensor | None = None
    # [sequences, columns]: each token's packed row, or -1. Only a call that is planned on the device has it.
    positions: Tensor | None = None
    is_whole: bool = False  # Every token is packed, exactly once.

    @functools.cached_property
    def sequence(self) -> Tensor:
        return self.places[:, 0]

    @functools.cached_property
    def column(self) -> Tensor:
        return self.places[:, 1]

    @functools.cached_property
    def flat(self) -> Tensor:
        """Each row's index in the flattened [sequences * columns] batch."""
        return torch.add(self.column, self.sequence, alpha=self.columns)


@functools.lru_cache(maxsize=1024)
def _sizes_by_token(shape: tuple[int, ...], places: Places, sequences: int, columns: int) -> list[int] | None:
    layout = layout_of(places)
    sizes, axes = factor_axes(shape, layout, sequences, columns)
    is_in_order = axes == list(range(len(axes))) and layout.column and (layout.sequence or sequences == 1)
    return [sequences * columns, *sizes[len(axes) :]] if is_in_order else None


def sizes_if_whole(shape: Sequence[int], rows: Rows, places: Places) -> list[int] | None:
    """Returns the packed sizes if packing is only a reshape, as it is for a single query, and otherwise None."""
    return _sizes_by_token(tuple(shape), tuple(places), rows.sequences, rows.columns) if rows.is_whole else None


def pack(padded: Tensor, rows: Rows, places: Places) -> Tensor:
    """Gathers the row set into a contiguous [tokens, *features]."""
    if sizes := sizes_if_whole(padded.shape, rows, places):
        return padded.clone(memory_format=torch.contiguous_format).view(sizes)
    layout = layout_of(places)
    source = tokens_first(padded, layout, rows.sequences, rows.columns)
    if layout.sequence is None:
        packed = source[0].index_select(0, rows.column)
    elif layout.column is None:
        packed = source[:, 0].index_select(0, rows.sequence)
    elif source.is_contiguous():
        packed = source.view(rows.sequences * rows.columns, *source.shape[2:]).index_select(0, rows.flat)
    else:
        packed = source[rows.sequence, rows.column]
    return packed.contiguous()


def places_of(rows: Rows) -> Tensor:
    return rows.places.contiguous()


def clear_rows(padded: Tensor, dropped: Tensor, places: Places) -> Tensor:
    """Returns a copy of `padded` with zeros at the tokens that the [sequences, columns] `dropped` marks."""
    padded = padded.clone()
    target = tokens_first(padded, layout_of(places), *dropped.shape)
    target.masked_fill_(dropped.view(*dropped.shape, *[1] * (target.ndim - 2)), 0)
    return padded
