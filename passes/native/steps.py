"""Instructions whose buffers have no address yet, and how they get one."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ragged_compile.kernels.cpu import instructions
from ragged_compile.kernels.cpu.instructions import LINE, TYPES, Instruction, Opcode, Operand
from ragged_compile.kernels.cpu.memory import lay_out


@dataclasses.dataclass(eq=False)
class Buffer:
    dtype: torch.dtype
    width: int  # for each row; 0 if all rows share it
    home: int | None = None  # None: in the workspace


class Address(NamedTuple):
    buffer: Buffer
    offset: int = 0  # these count elements
    group_stride: int = 0
    step: int = 1


class RowOp(NamedTuple):
    op: Opcode
    groups: int
    width: int
    precision: torch.dtype
    places: tuple[Address, ...]


def needed(steps: Sequence[RowOp]) -> list[RowOp]:
    kept, read = [], set[Buffer]()
    for step in reversed(steps):
        if step.places[0].buffer.home is not None or step.places[0].buffer in read:
            kept.append(step)
            read.update(place.buffer for place in step.places[1:])
    return kept[::-1]


def encoded(steps: Sequence[RowOp], constants: Sequence[float], tensors: int) -> bytes:
    """What lives only between two products needs room for one row, and the rest for a block of them."""
    uses = [[place.buffer for place in step.places if place.buffer.home is None] for step in steps]
    spans: dict[Buffer, set[int]] = {}
    products = 0
    for step, buffers in zip(steps, uses, strict=True):
        products += step.op is Opcode.PRODUCT
        for buffer in buffers:
            spans.setdefault(buffer, set()).update((products, products - (step.op is Opcode.PRODUCT)))
    # Words are followed by up to a line of zeros: see `end_words`.
    sizes = {buffer: (buffer.width * buffer.dtype.itemsize + 2 * LINE - 1) // LINE * LINE for buffer in spans}
    in_row, row_bytes = lay_out(uses, {buffer: size for buffer, size in sizes.items() if len(spans[buffer]) == 1})
    in_block, stride = lay_out(uses, {buffer: size for buffer, size in sizes.items() if buffer not in in_row})
    stride |= LINE  # an odd number of lines spreads the rows over the cache's sets

    def operand(place: Address) -> Operand:
        buffer, size = place.buffer, place.buffer.dtype.itemsize
        if buffer.home is not None:
            home, start, row_stride = buffer.home, 0, buffer.width * size
        elif buffer in in_row:
            home, start, row_stride = instructions.ROW_MEMORY, in_row[buffer], 0
        else:
            home, start, row_stride = instructions.BLOCK_MEMORY, in_block[buffer], stride
        kind, offset = TYPES.index(buffer.dtype), start + place.offset * size
        return Operand(home, kind, offset, row_stride, place.group_stride * size, place.step)

    listed = [Instruction(*step[:3], TYPES.index(step.precision), tuple(map(operand, step.places))) for step in steps]
    return instructions.encoded(listed, constants, tensors, row_bytes, stride)
