"""Calls the C++ kernels that run a piece, and packs frozen weights for them."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile.kernels.cpu import build
from ragged_compile.kernels.cpu.call import PieceCall
from ragged_compile.kernels.cpu.instructions import RowProgram
from ragged_compile.kernels.registry import Kernel

_SCHEDULE = struct.Struct("P2q")  # This is `Schedule` in pieces.cpp.
_LEAST_ROWS_OF_A_THREAD = 18
_MOST_PACKED_IN_A_CALL = 1 << 24  # It counts elements of the weights.


@functools.cache
def functions() -> Any:
    """Returns the C++ library, with the signatures of its functions for pieces declared."""
    library: Any = build.library()
    address, number = ctypes.c_void_p, ctypes.c_int64
    for name, takes, gives in (
        ("workspace_bytes", [address, number, number], number),
        ("bytes_to_pack", [address, number], number),
        ("pack_weights", [address, address, number, number, address], None),
        ("run_piece", [address, address, number, number, address], None),
        ("run_stages", [address, number, address, number, number, address], None),
    ):
        getattr(library, name).argtypes, getattr(library, name).restype = takes, gives
    return library


def address_of(data: bytes) -> int:
    """Returns the address of the bytes, which is valid only while `data` lives."""
    return ctypes.cast(data, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def table_of(tensors: Sequence[Tensor]) -> bytes:
    """Returns the tensors' addresses as a C array."""
    return array("Q", map(Tensor.data_ptr, tensors)).tobytes()


def new_memory(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _laid_out(program: RowProgram, rows: int, given: Sequence[Tensor]) -> list[Tensor]:
    """Returns the inputs in the memory layout that the instructions assume, and copies those that lack it."""
    tensors = list(given)
    for at in program.loose:
        tensors[at] = tensors[at].contiguous()
    for at, form in program.rows:
        tensors[at] = form.dense(tensors[at], rows)
    return tensors


def _fits_bf16(weight: Tensor) -> bool:
    """Tells whether an fp32 weight loses nothing by dropping its low 16 bits. The first row usually settles that."""
    parts = (weight[:1], weight) if weight.dtype == torch.float32 else ()
    return bool(parts) and not any((part.view(torch.int32) & 0xFFFF).any() for part in parts)


def pack_weights(program: RowProgram, weights: Sequence[Tensor]) -> Tensor | None:
    """Packs the weights that `program.weights` lists into panels. Returns None if they are better read as they are."""
    is_halved = all(map(_fits_bf16, weights))
    if not (size := functions().bytes_to_pack(program.code, is_halved)):
        return None
    schedule, threads = _SCHEDULE.pack(address_of(program.code), True, False), torch.get_num_threads()
    packed, memory = new_memory(size), new_memory(functions().workspace_bytes(schedule, 0, threads))
    given = {at: x.contiguous() if at in program.loose else x for at, x in zip(program.weights, weights, strict=True)}
    table = table_of([given.get(at, packed) for at in range(program.inputs + len(program.outputs) + 1)])
    functions().pack_weights(schedule, table, is_halved, threads, memory.data_ptr())
    return packed


class ByOutputsKernel(Kernel[PieceCall]):
    """The kernel whose threads share out each product's outputs, and wait for each other after it."""

    name, by_rows = "cpp-outputs", False

    def refusal(self, call: PieceCall) -> str | None:
        return build.refusal()

    def schedule(self, call: PieceCall) -> bytes:
        return _SCHEDULE.pack(address_of(call.program.code), call.packed is not None, self.by_rows)

    def run(self, call: PieceCall) -> list[Tensor]:
        program, rows, schedule, threads = call.program, call.rows, self.schedule(call), torch.get_num_threads()
        outputs = [form.empty(rows) for form in program.outputs]
        tensors = [*_laid_out(program, rows, call.tensors), *outputs, *([] if call.packed is None else [call.packed])]
        memory = new_memory(functions().workspace_bytes(schedule, rows, threads))
        functions().run_piece(schedule, table_of(tensors), rows, threads, memory.data_ptr())
        return outputs


class ByRowsKernel(ByOutputsKernel):
    """The kernel in which each thread takes a block of rows through the whole piece, so that it stays in cache."""

    name, by_rows = "cpp-rows", True

    def reluctance(self, call: PieceCall) -> str | None:
        if call.packed is None and call.program.multiplications > _MOST_PACKED_IN_A_CALL:
            return "the weights are too large to pack all at once"
        return "there are too few rows" if call.rows < _LEAST_ROWS_OF_A_THREAD * torch.get_num_threads() else None
