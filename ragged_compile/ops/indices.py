"""`ragged::check_index`: raises on an index that is out of range, before a compiled piece uses it."""

from torch import Tensor

from ragged_compile.ops.define import define


def _check_index(index: Tensor, size: int, wraps: bool, ignored: int = 0) -> Tensor:
    """Returns a copy of `index`, or raises `IndexError` if an entry other than `ignored` is out of range.

    With `wraps`, negative entries count from the end.
    """
    if index.numel() and not (int((ends := index.aminmax())[0]) >= 0 and int(ends[1]) < size):
        outside = ((index < (-size if wraps else 0)) | (index >= size)) & (index != ignored)
        if outside.any():
            raise IndexError(f"index {int(index[outside][0])} is out of range for an axis of size {size}")
    return index.clone()


check_index = define(
    "check_index(Tensor index, int size, bool wraps, int ignored=0) -> Tensor",
    _check_index,
    lambda index, *rest: index.clone(),
)
