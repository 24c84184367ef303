"""One run of a piece, as each of its kernels is given it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ragged_compile.kernels.cpu.instructions import RowProgram

InTorch = Callable[..., Sequence[Tensor]]  # It takes the row count, and then the tensors.


class PieceCall(NamedTuple):
    """A piece with the tensors of one run, both as a program for the C++ kernels and as torch ops."""

    program: RowProgram
    rows: int
    tensors: Sequence[Tensor]
    packed: Tensor | None  # It holds the weights, if they were packed ahead.
    in_torch: InTorch  # It runs the ops that the program was made from, perhaps compiled.
    uncompiled: InTorch
