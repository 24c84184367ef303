"""A piece as the C++ kernels read it: instructions that each row goes through. It suits any processor."""

import dataclasses
import enum
import functools
import hashlib
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TYPES = (torch.float32, torch.bfloat16, torch.int8)  # This is `Type` in elements.h.
CONSTANTS, ROW_MEMORY, BLOCK_MEMORY, TENSORS = range(4)  # This is `Home` in pieces.cpp.
LINE = 64  # A cache line has this many bytes.


class Opcode(enum.IntEnum):
    """What an instruction does with its operands a, b, c and d. The order must match `Op` in instructions.h."""

    PRODUCT = 0
    TO_WORDS = enum.auto()  # It puts a product's rows in the form that the processor multiplies.
    COPY = enum.auto()  # It converts between any types and strides. The arithmetic ops take and give fp32.
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    MULTIPLY_ADD = enum.auto()
    CLAMP = enum.auto()
    RESCALE = enum.auto()  # It gives a * b * c + d, where b is one number.
    QUANTIZE = enum.auto()  # It gives the words of clamp(round(a * b), c, d), where all but a are single numbers.
    ABSOLUTE = enum.auto()
    SQUARE_ROOT = enum.auto()
    ROUND = enum.auto()
    TANH = enum.auto()
    SIGMOID = enum.auto()
    ERF = enum.auto()
    GELU = enum.auto()
    SUM = enum.auto()
    LARGEST = enum.auto()
    SMALLEST = enum.auto()
    NORMALIZE = enum.auto()


class Operand(NamedTuple):
    """Where an operand lies, as `Operand` in instructions.h describes it. The default means that there is none."""

    home: int = -1
    type: int = 0
    offset: int = 0
    row_stride: int = 0
    group_stride: int = 0
    step: int = 0


class Instruction(NamedTuple):
    """One op over `groups` groups of `width` elements in each row, as in instructions.h."""

    op: Opcode
    groups: int
    width: int
    precision: int
    operands: tuple[Operand, ...]  # The result comes first, and then up to four inputs.


def encoded(
    instructions: Sequence[Instruction], constants: Iterable[float], tensors: int, row_bytes: int, block_stride: int
) -> bytes:
    """Packs instructions and their constants into the bytes that pieces.cpp reads as a `Piece`."""
    words = [len(instructions), tensors, row_bytes, block_stride]
    for *head, operands in instructions:
        words += [*head, *(field for operand in (*operands, *[Operand()] * 3)[:5] for field in operand)]
    # Through torch, a constant that is too large for fp32 becomes infinity, where `struct` might raise.
    numbers = torch.tensor(list(constants), dtype=torch.float32, device="cpu").tolist()
    return struct.pack(f"{len(words)}q{len(numbers)}f", *words, *numbers)


class RowFormat(NamedTuple):
    """The shape and strides of a tensor in which each token's elements lie together."""

    sizes: tuple[int, ...]  # The token axis has size 1 here.
    strides: tuple[int, ...]
    token_dim: int
    dtype: torch.dtype

    @property
    def width(self) -> int:
        """The number of elements that each token has."""
        return self.strides[self.token_dim]

    def dense(self, tensor: Tensor, rows: int) -> Tensor:
        """Returns the elements of `tensor` contiguously, a token at a time. Only the result's address is of use."""
        is_in_order = not self.token_dim or math.prod(self.sizes[: self.token_dim]) == 1
        tensor = (tensor if is_in_order else tensor.movedim(self.token_dim, 0)).contiguous()
        assert tensor.numel() == rows * self.width and tensor.dtype == self.dtype and tensor.is_cpu
        return tensor

    def empty(self, rows: int) -> Tensor:
        sizes = list(self.sizes)
        sizes[self.token_dim] = rows
        return torch.empty_strided(sizes, self.strides, dtype=self.dtype, device="cpu")


@dataclasses.dataclass(frozen=True)
class RowProgram:
    """A piece as encoded instructions. The tensors that they address are its inputs, and then its outputs."""

    code: bytes
    inputs: int
    rows: tuple[tuple[int, RowFormat], ...]  # The inputs at these positions hold tokens, with their features in order.
    loose: tuple[int, ...]  # These other inputs must be made contiguous.
    weights: tuple[int, ...]  # Products take these inputs as weights.
    outputs: tuple[RowFormat, ...]
    multiplications: int  # Each row takes this many.
    rounds: bool  # Some instruction rounds to bf16 or to integers.

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.code).hexdigest()
