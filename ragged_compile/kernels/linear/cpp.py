"""Calls the C++ linear kernels, and packs a frozen weight for them."""

import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels.cpp import build

_CALL = struct.Struct("4P5q")  # `Linear` in linear.cpp
_FEW_ROWS = range(8, 65)
_WEIGHT_SIZES = range(1 << 16, 1 << 22)  # each calling thread keeps room to pack the largest


def is_available() -> bool:
    return not isinstance(build.library(), str)


def _kernels() -> Any:
    return build.library()


def pack_weight(weight: Tensor) -> Tensor:
    """[outputs, inputs] as panels of a few outputs each, which the kernel reads straight through."""
    width = _kernels().panel_width()
    panels = F.pad(weight, (0, 0, 0, -len(weight) % width)).unflatten(0, (-1, width)).mT
    return panels.clone(memory_format=torch.contiguous_format)


def pack_bias(bias: Tensor) -> Tensor:
    return F.pad(bias, (0, -len(bias) % _kernels().panel_width())).clone()  # in new memory, which is aligned


def linear(x: Tensor, panels: Tensor, bias: Tensor, outputs: int, with_gelu: bool) -> Tensor:
    x, out = x.contiguous(), x.new_empty(*x.shape[:-1], outputs)
    assert x.dtype == torch.float32 and x.shape[-1] == panels.shape[1] and panels.is_contiguous()
    pointers = x.data_ptr(), panels.data_ptr(), bias.data_ptr(), out.data_ptr()
    _kernels().linear(
        _CALL.pack(*pointers, out.numel() // outputs, x.shape[-1], outputs, with_gelu, torch.get_num_threads())
    )
    return out


def serves_plain_weights() -> bool:
    """The gain has been measured with AVX2 alone."""
    return is_available() and _kernels().panel_width() == 16


def _kernel_for(rows: int, weight: Tensor) -> Any:
    if rows < _FEW_ROWS.start or weight.numel() < _WEIGHT_SIZES.start or not weight.is_contiguous():
        return None
    if rows in _FEW_ROWS:
        return _kernels().linear_by_rows
    return _kernels().pack_and_linear if weight.numel() in _WEIGHT_SIZES and build.is_amd() else None


def linear_of_any(x: Tensor, weight: Tensor, bias: Tensor | None, with_gelu: bool) -> Tensor:
    """BLAS takes the cases in which ours is no faster."""
    outputs, inputs = weight.shape
    rows = x.numel() // inputs
    if (kernel := _kernel_for(rows, weight)) is None:
        out = F.linear(x, weight, bias).contiguous()
        return F.gelu(out) if with_gelu else out
    x, bias, out = x.contiguous(), None if bias is None else bias.contiguous(), x.new_empty(*x.shape[:-1], outputs)
    assert x.dtype == weight.dtype == torch.float32 and x.shape[-1] == inputs
    pointers = x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
    kernel(_CALL.pack(*pointers, rows, inputs, outputs, with_gelu, torch.get_num_threads()))
    return out
