"""Ops for the relative-position scores of Transformer-XL and Conformer.

These scores stay padded, since each row of them is as wide as the batch.
"""

import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.define import define_composite


def multiply_rows(queries: Tensor, table: Tensor, places: Tensor) -> Tensor:
    """Computes `queries @ table` for the tokens at the [n, 2] `places`, and leaves zeros elsewhere.

    `queries` is [sequences, heads, columns, size], and `table` is [..., size, distances].
    """
    sequence, column = places.unbind(1)
    scores = queries[sequence, :, column].transpose(0, 1) @ (table[0] if table.ndim == 4 else table)
    result = scores.new_zeros(*queries.shape[:3], table.shape[-1])
    result[sequence, :, column] = scores.transpose(0, 1)
    return result


def _skew(x: Tensor, offset: int, width: int, reach: int, overruns: bool) -> Tensor:
    rows, pitch = x.shape[-2], x.shape[-1] - 1
    flat = F.pad(x.flatten(-2), (0, offset)) if overruns else x.flatten(-2)
    return flat.narrow(-1, offset, rows * pitch).reshape(*x.shape[:-1], pitch).narrow(-1, 0, width)


# The relative shift gives result[..., i, j] = x[..., i, offset + j - i]. If `reach` is 2, that index may run on into
# the next row.
skew = define_composite("skew(Tensor x, SymInt offset, SymInt width, int reach, bool overruns) -> Tensor", _skew)
