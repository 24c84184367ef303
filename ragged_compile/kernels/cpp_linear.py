"""Packs a frozen weight for the C++ linear kernel, and calls that."""

import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels import cpp_build

_CALL = struct.Struct("4P5q")  # `Linear` in cpp_linear.cpp


def is_available() -> bool:
    return not isinstance(cpp_build.library(), str)


def _kernels() -> Any:
    return cpp_build.library()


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
