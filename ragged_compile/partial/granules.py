"""Tables with one entry for each run of elements in a tensor's memory, such as one flag for each token.

A run is called a *granule*. Since a table follows the memory and not the axes, every view of the tensor can find its
own entries by its strides, and no view op needs a rule.

    hidden [B, S, D]:  granule D, table [B * S]   ->   hidden.transpose(1, 2) sees the table as [B, 1, S]
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    """Where a view lies in its memory."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(view: Tensor) -> "Geometry":
        return Geometry(tuple(view.shape), view.stride(), int(view.storage_offset()))

    def on(self, flat: Tensor) -> Tensor:
        """Returns the view with this geometry of a vector that stands for the whole memory."""
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)


def is_dense(tensor: Tensor) -> bool:
    """Tells whether a tensor holds each element of its memory exactly once."""
    repeats = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.untyped_storage().nbytes() == tensor.nbytes and not (repeats or tensor.storage_offset())


def whole_memory(tensor: Tensor) -> Tensor:
    """Returns a vector over all of the tensor's memory. Autograd doesn't notice a write to it."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


class Table(NamedTuple):
    """One entry for each run of `granule` elements in a tensor's memory."""

    granule: int
    entries: Tensor  # A vector, on the host.

    @staticmethod
    def of(dense: Tensor, entries: Tensor) -> "Table":
        """Makes the table of `entries`, which broadcasts to the shape of `dense`, with the longest granule possible."""
        entries, granule = entries[(None,) * (dense.ndim - entries.ndim)], 1
        for dim in sorted(range(dense.ndim), key=dense.stride):
            if entries.shape[dim] != 1:
                break
            granule *= dense.shape[dim]
        table = Table(granule, torch.empty(dense.numel() // granule, dtype=entries.dtype, device="cpu"))
        table.seen_by(dense).copy_(entries)
        return table

    def _strided(self, view: Tensor) -> Tensor | None:
        """Returns the view's entries, or None if one of its axes crosses granules without stepping by whole ones."""
        (first, reach), sizes, strides = divmod(int(view.storage_offset()), self.granule), [], []
        for size, stride in zip(view.shape, view.stride(), strict=True):
            steps_by_granules = stride and stride % self.granule == 0
            sizes.append(size if steps_by_granules else min(size, 1))
            strides.append(stride // self.granule)
            reach += 0 if steps_by_granules else max(size - 1, 0) * stride
        return self.entries.as_strided(sizes, strides, first) if reach < self.granule else None

    def fitting(self, view: Tensor) -> "Table":
        """Returns this table, or one with an entry for each element if the view doesn't line up with the granules."""
        return self if self._strided(view) is not None else Table(1, self.entries.repeat_interleave(self.granule))

    def seen_by(self, view: Tensor) -> Tensor:
        """Returns the view's entries, with size 1 in each axis that stays within a granule."""
        seen = self._strided(view)
        return self.fitting(view).seen_by(view) if seen is None else seen
