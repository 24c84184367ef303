"""One run of a piece, as each of its kernels is given it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ragged_compile.kernels.cpu.instructions import RowProgram

InTorch = Callable[..., Sequence[Tensor]]  # takes the row count, and the tensors


class PieceCall(NamedTuple):
    program: RowProgram
    rows: int
    tensors: Sequence[Tensor]
    packed: Tensor | None  # the weights, if they were packed ahead
    in_torch: InTorch  # the ops that the program was made from, perhaps compiled
    uncompiled: InTorch
