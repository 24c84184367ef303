"""Holds instructions whose buffers have no address yet, and lays those buffers out in memory."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ragged_compile.kernels.cpu import instructions
from ragged_compile.kernels.cpu.instructions import LINE, TYPES, Instruction, Opcode, Operand
from ragged_compile.kernels.cpu.memory import lay_out


@dataclasses.dataclass(eq=False)
class Buffer:
    """The memory of one value: an input, an output, the constants, or a part of the workspace."""

    dtype: torch.dtype
    width: int  # It counts the elements for each row, and is 0 if all rows share the buffer.
    home: int | None = None  # It says which tensor holds the buffer, and is None for one in the workspace.


class Address(NamedTuple):
    """Where an instruction finds one operand. The offset and the two strides count elements."""

    buffer: Buffer
    offset: int = 0
    group_stride: int = 0
    step: int = 1


class RowOp(NamedTuple):
    """One instruction. For each row, it works on `groups` runs of `width` elements. The result's place comes first."""

    op: Opcode
    groups: int
    width: int
    precision: torch.dtype
    places: tuple[Address, ...]


def needed(steps: Sequence[RowOp]) -> list[RowOp]:
    """Returns the steps that some output depends on."""
    kept, read = [], set[Buffer]()
    for step in reversed(steps):
        if step.places[0].buffer.home is not None or step.places[0].buffer in read:
            kept.append(step)
            read.update(place.buffer for place in step.places[1:])
    return kept[::-1]


def encoded(steps: Sequence[RowOp], constants: Sequence[float], tensors: int) -> bytes:
    """Gives each workspace buffer an address, and returns the program's bytes.

    A value that lives only between two products needs room for one row. The others need room for a block of rows.
    """
    uses = [[place.buffer for place in step.places if place.buffer.home is None] for step in steps]
    spans: dict[Buffer, set[int]] = {}
    products = 0
    for step, buffers in zip(steps, uses, strict=True):
        products += step.op is Opcode.PRODUCT
        for buffer in buffers:
            spans.setdefault(buffer, set()).update((products, products - (step.op is Opcode.PRODUCT)))
    # `end_words` in products.h writes up to a cache line of zeros after a row, so each buffer has room for that.
    sizes = {buffer: (buffer.width * buffer.dtype.itemsize + 2 * LINE - 1) // LINE * LINE for buffer in spans}
    in_row, row_bytes = lay_out(uses, {buffer: size for buffer, size in sizes.items() if len(spans[buffer]) == 1})
    in_block, stride = lay_out(uses, {buffer: size for buffer, size in sizes.items() if buffer not in in_row})
    stride |= LINE  # An odd number of cache lines spreads the rows over the cache's sets.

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
