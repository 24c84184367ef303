"""A piece that the C++ kernels can run, if they prove faster than its ops."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.kernels.cpu import cpp_pieces
from ragged_compile.kernels.cpu.call import InTorch, PieceCall
from ragged_compile.kernels.cpu.dispatch import PIECES
from ragged_compile.kernels.cpu.instructions import RowProgram
from ragged_compile.runtime.cpu.frozen_weights import Preparation


class NativePiece:
    """A piece that runs on the kernel that the registry chooses. It is called like the piece that it was made from."""

    def __init__(self, program: RowProgram, in_torch: InTorch, uncompiled: InTorch, is_frozen: bool) -> None:
        self.program, self._in_torch, self._uncompiled = program, in_torch, uncompiled
        pack = functools.partial(cpp_pieces.pack_weights, program)
        self.packed = Preparation(program.digest, pack) if is_frozen else None

    def call_of(self, size: int, tensors: Sequence[Tensor]) -> PieceCall:
        packed = self.packed([tensors[at] for at in self.program.weights]) if self.packed else None
        return PieceCall(self.program, size, tensors, packed, self._in_torch, self._uncompiled)

    def __call__(self, size: int, *tensors: Tensor) -> Sequence[Tensor]:
        # A dispatch mode, such as a counter of FLOPs, expects to see the ops.
        if not size or _compat.in_dispatch_mode():
            return self._uncompiled(size, *tensors)
        if not _compat.is_profiling():
            return PIECES.run(self.call_of(size, tensors))
        with torch.profiler.record_function("ragged::native_piece"):
            return PIECES.run(self.call_of(size, tensors))
