"""Collects the instructions of one piece, and assembles them into a `RowProgram`.

Each value is a view of a buffer. The view is a meta tensor whose token axis has the size `TOKENS`, so torch works out
its strides.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.kernels.cpu import instructions
from ragged_compile.kernels.cpu.instructions import TYPES, Opcode, RowFormat, RowProgram
from ragged_compile.passes.native.fusion import fused
from ragged_compile.passes.native.steps import Address, Buffer, RowOp, encoded, needed
from ragged_compile.program import Spec

TOKENS = 1_000_003  # It stands for the token count, and is a prime that no feature size is a multiple of.
_MOST_UNROLLED = 64  # One op may be unrolled into at most this many instructions.
# These instructions work on the last axis as a whole, so it is never merged with another.
_BY_GROUP = (Opcode.SUM, Opcode.LARGEST, Opcode.SMALLEST, Opcode.NORMALIZE, Opcode.TO_WORDS)


class Unsupported(Exception):
    """Raised for an op or a layout that the C++ kernels can't run, which then stays in torch."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


class BufferView(NamedTuple):
    """One value of a piece: a buffer, and the shape and strides with which it is read."""

    buffer: Buffer
    view: Tensor
    # A cast to this dtype is still to be made. It waits, as a product can make it on the way.
    owed: torch.dtype | None = None

    @property
    def token_dim(self) -> int | None:
        return self.view.shape.index(TOKENS) if TOKENS in self.view.shape else None

    def viewed(self, view: Tensor) -> "BufferView":
        return self._replace(view=view)


def _features(sizes: Sequence[int]) -> list[int]:
    """Returns the sizes for a single token. The tokens must have an axis to themselves, if there are any."""
    require(all(size == TOKENS or size % TOKENS for size in sizes) and list(sizes).count(TOKENS) <= 1)
    return [1 if size == TOKENS else size for size in sizes]


def _by_token(sizes: Sequence[int]) -> Tensor:
    """Returns a meta tensor of these sizes, in which each token's features lie together and in order."""
    features = _features(sizes)
    strides = [math.prod(features[0 if size == TOKENS else at + 1 :]) for at, size in enumerate(sizes)]
    return torch.empty_strided(sizes, strides, device="meta")


def _rows_of(value: BufferView) -> RowFormat:
    assert value.token_dim is not None
    sizes, width = _features(value.view.shape), value.buffer.width
    strides = [width if size == 1 else stride for size, stride in zip(sizes, value.view.stride(), strict=True)]
    return RowFormat(tuple(sizes), tuple(strides), value.token_dim, value.buffer.dtype)


def _axes(views: Sequence[Tensor], keeps_last: bool) -> list[tuple[int, tuple[int, ...]]]:
    """Merges the views' feature axes into as few as cover them all, but at least two.

    Returns each axis's size, and its stride in each view. With `keeps_last`, the last axis is never merged.
    """
    axes: list[tuple[int, tuple[int, ...]]] = []
    for dim, size in enumerate(_features(views[0].shape)):
        strides, stays = tuple(view.stride(dim) for view in views), keeps_last and dim == views[0].ndim - 1
        if axes and size > 1 and not stays and axes[-1][1] == tuple(size * stride for stride in strides):
            axes[-1] = axes[-1][0] * size, strides
        elif size > 1 or stays:
            axes.append((size, strides))
    single = 1, (1,) * len(views)
    if not keeps_last and (not axes or axes[-1][1][0] != 1):  # A result must be written densely.
        axes.append(single)
    return axes if len(axes) > 1 else [single, *axes]


class Assembler:
    """Builds a `RowProgram`, one instruction at a time. Any method may raise `Unsupported`."""

    def __init__(self) -> None:
        self._steps: list[RowOp] = []
        self._inputs: list[tuple[Spec, BufferView]] = []
        self._constants: list[float] = []
        self._constant_buffer = Buffer(torch.float32, 0, instructions.CONSTANTS)
        self._made: dict[Any, BufferView] = {}

    def input(self, spec: Spec) -> BufferView:
        require(spec.dtype in TYPES and spec.device.type == "cpu" and 0 not in spec.shape)
        sizes, home = spec.sizes(TOKENS), instructions.TENSORS + len(self._inputs)
        view = _by_token(sizes) if spec.stride is None else torch.empty_strided(sizes, spec.stride, device="meta")
        width = 0 if spec.token_dim is None else math.prod(spec.shape)
        self._inputs.append((spec, BufferView(Buffer(spec.dtype, width, home), view)))
        return self._inputs[-1][1]

    def new(self, sizes: Sequence[int], dtype: torch.dtype = torch.float32) -> BufferView:
        """Returns a view of a new buffer in the workspace."""
        features = _features(sizes)
        # A value with no tokens is computed again for every row, so it may be a vector, but not a matrix.
        require(TOKENS in sizes or math.prod(features) == max(features, default=1))
        return BufferView(Buffer(dtype, math.prod(features)), _by_token(sizes))

    def emit(
        self, op: Opcode, out: BufferView, *operands: BufferView, precision: torch.dtype = torch.float32
    ) -> BufferView:
        """Adds the instructions that compute `out` from the operands, which may broadcast, and returns `out`.

        An instruction covers two feature axes, so any others are unrolled.
        """
        sizes = torch.broadcast_shapes(*(value.view.shape for value in (out, *operands)))
        values = [value.viewed(value.view.expand(sizes)) for value in (out, *operands)]
        *outer, (groups, group_strides), (width, steps) = _axes([value.view for value in values], op in _BY_GROUP)
        require(math.prod(size for size, _ in outer) <= _MOST_UNROLLED)
        for index in itertools.product(*(range(size) for size, _ in outer)):
            places = []
            for at, value in enumerate(values):
                offset = sum(position * strides[at] for position, (_, strides) in zip(index, outer, strict=True))
                offset += int(value.view.storage_offset())
                places.append(Address(value.buffer, offset, group_strides[at], steps[at]))
            self._steps.append(RowOp(op, groups, width, precision, tuple(places)))
        return out

    def _once(self, op: Opcode, value: BufferView, dtype: torch.dtype, precision: torch.dtype) -> BufferView:
        """Applies `op` to the value, or returns the result of having done so before."""
        view = value.view
        key = op, value.buffer, view.shape, view.stride(), view.storage_offset(), dtype, precision
        if key not in self._made:
            self._made[key] = self.emit(op, self.new(view.shape, dtype), value, precision=precision)
        return self._made[key]

    def copied(self, value: BufferView) -> BufferView:
        """Returns the value in a new fp32 buffer, with its features in order and any owed cast made."""
        if value.owed == torch.bfloat16:
            return self._once(Opcode.COPY, value, torch.float32, value.owed)
        if value.owed not in (None, torch.float32):
            value = self._once(Opcode.COPY, value, value.owed, torch.float32)
        return self._once(Opcode.COPY, value, torch.float32, torch.float32)

    def floats(self, value: BufferView | float) -> BufferView:
        """Returns a value or a number as dense fp32, which is how every instruction but `COPY` takes its operands."""
        if not isinstance(value, BufferView):
            require(isinstance(value, int | float))
            self._constants.append(value)
            return BufferView(self._constant_buffer, torch.empty(len(self._constants), device="meta")[-1])
        innermost_first = zip(_features(value.view.shape)[::-1], value.view.stride()[::-1], strict=True)
        step = next((stride for size, stride in innermost_first if size > 1), 1)
        return value if value.buffer.dtype == torch.float32 and not value.owed and step == 1 else self.copied(value)

    def apply(self, op: Opcode, *given: BufferView | float) -> BufferView:
        """Applies a pointwise instruction, and returns its result in a new buffer."""
        operands = [self.floats(operand) for operand in given]
        return self.emit(op, self.new(torch.broadcast_shapes(*(operand.view.shape for operand in operands))), *operands)

    def rounded(self, value: BufferView) -> BufferView:
        """Rounds `value` to bf16. Nothing else may read it, as the instruction that wrote it may be changed."""
        last = self._steps[-1]
        writers = sum(step.places[0].buffer is value.buffer for step in self._steps)
        if last.op is Opcode.PRODUCT or last.places[0].buffer is not value.buffer or writers > 1:
            return self.copied(value._replace(owed=torch.bfloat16))
        self._steps[-1] = last._replace(precision=torch.bfloat16)
        return value

    def product(self, x: BufferView, weight: BufferView, bias: BufferView | None, precision: torch.dtype) -> BufferView:
        """Adds a linear layer whose product is computed in `precision`. `weight` is [outputs, inputs]."""
        require(weight.view.ndim == 2 and not weight.buffer.width and x.token_dim is not None)
        (outputs, inputs), sizes = weight.view.shape, x.view.shape
        require(sizes[-1] == inputs == math.prod(_features(sizes)))
        require(weight.owed is None or weight.owed == precision == torch.bfloat16)
        require(precision == torch.float32 or (weight.owed or weight.buffer.dtype) in (precision, torch.int8))
        if precision != torch.int8:
            x = self.floats(x)
        if precision != torch.float32:
            x = self._once(Opcode.TO_WORDS, x, torch.float32, precision)
        out = self.new([*sizes[:-1], outputs])
        places = [Address(out.buffer), Address(x.buffer, int(x.view.storage_offset()))]
        places.append(Address(weight.buffer, int(weight.view.storage_offset()), *weight.view.stride()))
        if bias and not bias.buffer.width and bias.view.shape == (outputs,) and self.floats(bias) is bias:
            places.append(Address(bias.buffer, int(bias.view.storage_offset())))
            bias = None
        self._steps.append(RowOp(Opcode.PRODUCT, outputs, inputs, precision, tuple(places)))
        return self.apply(Opcode.ADD, out, bias) if bias else out

    def _output(self, value: BufferView, dtype: torch.dtype, home: int) -> RowFormat:
        """Makes the value the program's tensor number `home`. It is copied first if its buffer can't serve."""
        require(value.token_dim is not None and dtype in TYPES)
        view, buffer = value.view, value.buffer
        is_whole = math.prod(_features(view.shape)) == buffer.width and view.permute(view.dim_order()).is_contiguous()
        if buffer.home is not None or buffer.dtype != dtype or value.owed or not is_whole:
            value = self.emit(Opcode.COPY, self.new(view.shape, dtype), self.copied(value) if value.owed else value)
        value.buffer.home = home
        return _rows_of(value)

    def finish(self, results: Sequence[tuple[BufferView, torch.dtype]]) -> RowProgram:
        """Returns the program that computes these results, each in its dtype. It must have at least one product."""
        first = instructions.TENSORS + len(self._inputs)
        outputs = tuple(self._output(*result, home) for home, result in enumerate(results, first))
        steps = fused(needed(self._steps), self._constants)
        products = [step for step in steps if step.op is Opcode.PRODUCT]
        require(products)
        return RowProgram(
            encoded(steps, self._constants, len(self._inputs) + len(outputs)),
            len(self._inputs),
            tuple((at, _rows_of(value)) for at, (_, value) in enumerate(self._inputs) if value.buffer.width),
            tuple(at for at, (spec, _) in enumerate(self._inputs) if spec.stride is None and spec.token_dim is None),
            tuple(sorted({(step.places[2].buffer.home or 0) - instructions.TENSORS for step in products})),
            outputs,
            sum(step.groups * step.width for step in products),
            any(step.precision != torch.float32 or step.op is Opcode.ROUND for step in steps),
        )
