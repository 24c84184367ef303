"""Where a tensor keeps its tokens, and gathering them into packed form."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Place(NamedTuple):
    """Where one factor lies: in axis `dim`, with `inner` the product of the factors after it there."""

    dim: int
    inner: Any = 1


class Layout(NamedTuple):
    """The places of the sequence and the column. None: the tensor is the same along that factor."""

    sequence: Place | None
    column: Place | None


Places = Sequence[tuple[int, Any] | None]  # a layout as plain tuples, the form that an FX graph can hold


def layout_of(places: Places) -> Layout:
    return Layout(*(place and Place(*place) for place in places))


def factor_axes(shape: Sequence[Any], layout: Layout, rows: Any, columns: Any) -> tuple[list[Any], list[int]]:
    """Splits axes until sequence and column stand alone. Returns that shape, and the axes of those that exist."""
    factors = [(place, size) for place, size in zip(layout, (rows, columns), strict=True) if place]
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


def tokens_first(tensor: Tensor, layout: Layout, rows: int, columns: int) -> Tensor:
    """`tensor` as [sequences or 1, columns or 1, *features], without axes of size 1 among the features."""
    sizes, axes = factor_axes(tensor.shape, layout, rows, columns)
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
    count: int  # rows past this are a bucket's filler, and copy a real row
    places: Tensor  # [tokens, 2]
    # [n, 3]: a sequence and column that share a prefix, and the packed row with their values
    repeats: Tensor | None = None
    positions: Tensor | None = None  # if planned on the device: [sequences, columns], each token's packed row or -1
    is_whole: bool = False  # every token is packed, once

    @functools.cached_property
    def sequence(self) -> Tensor:
        return self.places[:, 0]

    @functools.cached_property
    def column(self) -> Tensor:
        return self.places[:, 1]

    @functools.cached_property
    def flat(self) -> Tensor:
        return torch.add(self.column, self.sequence, alpha=self.columns)


@functools.lru_cache(maxsize=1024)
def _sizes_by_token(shape: tuple[int, ...], places: Places, rows: int, columns: int) -> list[int] | None:
    layout = layout_of(places)
    sizes, axes = factor_axes(shape, layout, rows, columns)
    is_in_order = axes == list(range(len(axes))) and layout.column and (layout.sequence or rows == 1)
    return [rows * columns, *sizes[len(axes) :]] if is_in_order else None


def sizes_if_whole(shape: Sequence[int], rows: Rows, places: Places) -> list[int] | None:
    """Where packing is only a reshape, as it is for one query, the packed sizes."""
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
    """A copy of `padded` with zeros at the tokens that the [sequences, columns] `dropped` marks."""
    padded = padded.clone()
    target = tokens_first(padded, layout_of(places), *dropped.shape)
    target.masked_fill_(dropped.view(*dropped.shape, *[1] * (target.ndim - 2)), 0)
    return padded
