"""The scores by distance of Transformer-XL and Conformer. A row is as wide as the batch, so they stay padded."""

import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.define import define_composite


def multiply_rows(queries: Tensor, table: Tensor, places: Tensor) -> Tensor:
    """[sequences, heads, columns, size] @ [..., size, distances] at the [n, 2] `places`, and zeros elsewhere."""
    row, column = places.unbind(1)
    scores = queries[row, :, column].transpose(0, 1) @ (table[0] if table.ndim == 4 else table)
    result = scores.new_zeros(*queries.shape[:3], table.shape[-1])
    result[row, :, column] = scores.transpose(0, 1)
    return result


def _skew(x: Tensor, offset: int, width: int, reach: int, overruns: bool) -> Tensor:
    rows, pitch = x.shape[-2], x.shape[-1] - 1
    flat = F.pad(x.flatten(-2), (0, offset)) if overruns else x.flatten(-2)
    return flat.narrow(-1, offset, rows * pitch).reshape(*x.shape[:-1], pitch).narrow(-1, 0, width)


# result[..., i, j] = x[..., i, offset + j - i]. If `reach` is 2, that may run on into the next row.
skew = define_composite("skew(Tensor x, SymInt offset, SymInt width, int reach, bool overruns) -> Tensor", _skew)
