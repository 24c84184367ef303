"""Spells each ATen op in the C++ kernels' instructions.

Each spelling takes the assembler and then the op's arguments, under their ATen names. Results are computed in fp32. An
op that has no entry, or whose spelling raises `Unsupported`, stays in torch.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.kernels.cpu.instructions import Opcode
from ragged_compile.passes.native.assembler import TOKENS, Assembler, BufferView, Unsupported, require

Spelling = Callable[..., BufferView]


def _plain(op: Opcode) -> Spelling:
    """Returns the spelling of an op that is one pointwise instruction."""

    def spell(new: Assembler, *operands: Any, alpha: float = 1, rounding_mode: str | None = None) -> BufferView:
        require(alpha == 1 and rounding_mode is None and len(operands) <= 2)
        return new.apply(op, *operands)

    return spell


def _view(op: Any) -> Spelling:
    return lambda new, x, *args, **kwargs: x.viewed(op(x.view, *args, **kwargs))


def _reshape(new: Assembler, x: BufferView, sizes: Sequence[int]) -> BufferView:
    """Reshapes as a view if the strides allow it, and else copies first."""
    with contextlib.suppress(RuntimeError):
        return x.viewed(x.view.view(list(sizes)))
    x = new.copied(x)
    with contextlib.suppress(RuntimeError):
        return x.viewed(x.view.view(list(sizes)))
    raise Unsupported


def _cat(new: Assembler, parts: Sequence[BufferView], dim: int = 0) -> BufferView:
    sizes, lengths = list(parts[0].view.shape), [part.view.shape[dim] for part in parts]
    require(TOKENS not in lengths)
    sizes[dim] = sum(lengths)
    out = new.new(sizes)
    for part, view in zip(parts, out.view.split(lengths, dim), strict=True):
        new.emit(Opcode.COPY, out.viewed(view), new.floats(part) if part.owed else part)
    return out


def _power(new: Assembler, x: BufferView, exponent: Any) -> BufferView:
    require(isinstance(exponent, int | float) and exponent in (2, 3, 0.5, -0.5))
    if abs(exponent) == 0.5:
        root = new.apply(Opcode.SQUARE_ROOT, x)
        return root if exponent > 0 else new.apply(Opcode.DIVIDE, 1, root)
    square = new.apply(Opcode.MULTIPLY, x, x)
    return square if exponent == 2 else new.apply(Opcode.MULTIPLY, square, x)


def _clamp(new: Assembler, x: BufferView, min: float | None = None, max: float | None = None) -> BufferView:
    require(all(bound is None or not math.isnan(bound) for bound in (min, max)))
    return new.apply(Opcode.CLAMP, x, -math.inf if min is None else min, math.inf if max is None else max)


def _gelu(new: Assembler, x: BufferView, approximate: str = "none") -> BufferView:
    if approximate == "none":
        return new.apply(Opcode.GELU, x)
    scale = 2 * math.sqrt(2 / math.pi)  # The 2 comes from 1 + tanh(y) = 2 sigmoid(2 y).
    factor = new.apply(Opcode.ADD, new.apply(Opcode.MULTIPLY, _power(new, x, 2), 0.044715 * scale), scale)
    return new.apply(Opcode.MULTIPLY, x, new.apply(Opcode.SIGMOID, new.apply(Opcode.MULTIPLY, x, factor)))


def _flattened(new: Assembler, x: BufferView, last_dims: int) -> BufferView:
    sizes = x.view.shape
    require(0 < last_dims <= len(sizes) and TOKENS not in sizes[-last_dims:])
    return new.floats(_reshape(new, x, [*sizes[:-last_dims], math.prod(sizes[-last_dims:])]))


def _reduce(
    op: Opcode,
    new: Assembler,
    x: BufferView,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: None = None,
) -> BufferView:
    """Reduces over `dim`, which must be the last axes."""
    rank, dims = x.view.ndim, dim or ()
    require(dtype is None and rank and sorted(each % rank for each in dims) == list(range(rank - len(dims), rank)))
    # A value with no tokens is reduced again for every row, so it may be a vector, but not a matrix.
    require(x.token_dim is not None or x.view.numel() == max(x.view.shape))
    flat = _flattened(new, x, len(dims))
    leading = flat.view.shape[:-1]
    return _reshape(new, new.emit(op, new.new([*leading, 1]), flat), [*leading, *[1] * (len(dims) * keepdim)])


def _mean(new: Assembler, x: BufferView, *args: Any, **kwargs: Any) -> BufferView:
    total = _reduce(Opcode.SUM, new, x, *args, **kwargs)
    return new.apply(Opcode.DIVIDE, total, x.view.numel() // total.view.numel())


def _layer_norm(
    new: Assembler, x: BufferView, normalized_shape: Sequence[int], weight: BufferView | None = None,
    bias: BufferView | None = None, eps: float = 1e-5, cudnn_enable: bool = True,
) -> BufferView:  # fmt: skip
    flat = _flattened(new, x, len(normalized_shape))
    y = _reshape(new, new.emit(Opcode.NORMALIZE, new.new(flat.view.shape), flat, new.floats(eps)), x.view.shape)
    if weight and bias and weight.view.numel() > 1:  # That instruction never broadcasts a single number.
        return new.apply(Opcode.MULTIPLY_ADD, y, weight, bias)
    y = new.apply(Opcode.MULTIPLY, y, weight) if weight else y
    return new.apply(Opcode.ADD, y, bias) if bias else y


def _rms_norm(
    new: Assembler,
    x: BufferView,
    normalized_shape: Sequence[int],
    weight: BufferView | None = None,
    eps: float | None = None,
) -> BufferView:
    mean = _mean(new, _power(new, x, 2), range(-len(normalized_shape), 0), True)
    variance = new.apply(Opcode.ADD, mean, torch.finfo(torch.float32).eps if eps is None else eps)
    y = new.apply(Opcode.MULTIPLY, x, _power(new, variance, -0.5))
    return new.apply(Opcode.MULTIPLY, y, weight) if weight else y


def _linear(
    precision: torch.dtype, new: Assembler, x: BufferView, weight: BufferView, bias: BufferView | None = None
) -> BufferView:
    return new.product(x, weight, bias, precision)


def _matmul(
    precision: torch.dtype, new: Assembler, x: BufferView, weight: BufferView, bias: BufferView | None = None
) -> BufferView:
    require(weight.view.ndim == 2)
    return new.product(x, weight.viewed(weight.view.t()), bias, precision)


def _addmm(
    precision: torch.dtype, new: Assembler, bias: BufferView, x: BufferView, weight: BufferView, **scales: float
) -> BufferView:
    require(set(scales.values()) <= {1})
    return _matmul(precision, new, x, weight, bias)


# These take the operands' dtype as a first argument, before the assembler.
PRODUCTS: dict[Any, Spelling] = {
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
    **dict.fromkeys((aten.mm.default, aten.matmul.default, _compat.INT_MM), _matmul),
}
# These change no value, so nothing is rounded after them.
MOVES: dict[Any, Spelling] = {
    aten.reshape.default: _reshape,
    aten.cat.default: _cat,
    **{op: _view(op) for op in (aten.permute.default, aten.slice.Tensor, aten.select.int)},
    **{op: _view(op) for op in (aten.unsqueeze.default, aten.expand.default, aten.detach.default)},
}
ARITHMETIC: dict[Any, Spelling] = {
    **{
        overload: _plain(op)
        for op, overloads in {
            Opcode.ADD: (aten.add.Tensor, aten.add.Scalar),
            Opcode.SUBTRACT: (aten.sub.Tensor, aten.sub.Scalar),
            Opcode.MULTIPLY: (aten.mul.Tensor, aten.mul.Scalar),
            Opcode.DIVIDE: (aten.div.Tensor, aten.div.Scalar),
            Opcode.MAXIMUM: (aten.maximum.default,),
            Opcode.MINIMUM: (aten.minimum.default,),
            Opcode.ABSOLUTE: (aten.abs.default,),
            Opcode.SQUARE_ROOT: (aten.sqrt.default,),
            Opcode.ROUND: (aten.round.default,),
            Opcode.TANH: (aten.tanh.default,),
            Opcode.SIGMOID: (aten.sigmoid.default,),
            Opcode.ERF: (aten.erf.default,),
        }.items()
        for overload in overloads
    },
    aten.rsub.Scalar: lambda new, x, other, *rest, **named: _plain(Opcode.SUBTRACT)(new, other, x, *rest, **named),
    aten.neg.default: lambda new, x: new.apply(Opcode.MULTIPLY, x, -1),
    aten.reciprocal.default: lambda new, x: new.apply(Opcode.DIVIDE, 1, x),
    aten.pow.Tensor_Scalar: _power,
    aten.square.default: lambda new, x: _power(new, x, 2),
    aten.rsqrt.default: lambda new, x: _power(new, x, -0.5),
    aten.clamp.default: _clamp,
    aten.clamp_min.default: _clamp,
    aten.clamp_max.default: lambda new, x, max: _clamp(new, x, None, max),
    aten.relu.default: lambda new, x: _clamp(new, x, 0),
    aten.silu.default: lambda new, x: new.apply(Opcode.MULTIPLY, x, new.apply(Opcode.SIGMOID, x)),
    aten.gelu.default: _gelu,
    aten.sum.dim_IntList: functools.partial(_reduce, Opcode.SUM),
    aten.amax.default: functools.partial(_reduce, Opcode.LARGEST),
    aten.amin.default: functools.partial(_reduce, Opcode.SMALLEST),
    aten.mean.dim: _mean,
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
}
