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

TYPES = (torch.float32, torch.bfloat16, torch.int8)  # `Type` in elements.h
CONSTANTS, ROW_MEMORY, BLOCK_MEMORY, TENSORS = range(4)  # `Home` in pieces.cpp
LINE = 64  # bytes


class Opcode(enum.IntEnum):
    """As in instructions.h."""

    PRODUCT = 0
    TO_WORDS = enum.auto()  # a product's rows, in the form that the processor multiplies
    COPY = enum.auto()  # between any types and strides; all others take and give fp32
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    MULTIPLY_ADD = enum.auto()
    CLAMP = enum.auto()
    RESCALE = enum.auto()  # a * b * c + d, where b is one number
    QUANTIZE = enum.auto()  # the words of clamp(round(a * b), c, d), where all but a are numbers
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
    home: int = -1
    type: int = 0
    offset: int = 0
    row_stride: int = 0
    group_stride: int = 0
    step: int = 0


class Instruction(NamedTuple):
    op: Opcode
    groups: int
    width: int
    precision: int
    operands: tuple[Operand, ...]  # the result's, then up to four


def encoded(
    instructions: Sequence[Instruction], constants: Iterable[float], tensors: int, row_bytes: int, block_stride: int
) -> bytes:
    """`Piece` in pieces.cpp."""
    words = [len(instructions), tensors, row_bytes, block_stride]
    for *head, operands in instructions:
        words += [*head, *(field for operand in (*operands, *[Operand()] * 3)[:5] for field in operand)]
    numbers = torch.tensor(list(constants), dtype=torch.float32, device="cpu").tolist()  # which overflows to infinity
    return struct.pack(f"{len(words)}q{len(numbers)}f", *words, *numbers)


class RowFormat(NamedTuple):
    """A tensor in which each token's elements lie together."""

    sizes: tuple[int, ...]  # with 1 for the tokens
    strides: tuple[int, ...]
    token_dim: int
    dtype: torch.dtype

    @property
    def width(self) -> int:
        return self.strides[self.token_dim]

    def dense(self, tensor: Tensor, rows: int) -> Tensor:
        """For its address alone: the elements of `tensor`, a token at a time."""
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
    """Its tensors are its inputs, and then its outputs."""

    code: bytes
    inputs: int
    rows: tuple[tuple[int, RowFormat], ...]  # the inputs that hold tokens, by position; their features are in order
    loose: tuple[int, ...]  # the other inputs that must be made contiguous
    weights: tuple[int, ...]  # the inputs that products take as weights
    outputs: tuple[RowFormat, ...]
    multiplications: int  # for each row
    rounds: bool  # to bf16 or to integers, somewhere

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.code).hexdigest()
