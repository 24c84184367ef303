"""Calls the C++ linear kernels, and packs a frozen weight for them."""

import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels.cpp import build
from ragged_compile.kernels.linear.call import LinearCall
from ragged_compile.kernels.registry import Kernel

_CALL = struct.Struct("4P5q")  # `Linear` in linear.cpp
_MOST_PACKED = 1 << 22  # elements of a weight; each calling thread keeps room to pack the largest
_MANY_ROWS = 512


def is_available() -> bool:
    return build.refusal() is None


def _kernels() -> Any:
    return build.library()


def pack_weight(weight: Tensor) -> Tensor:
    """[outputs, inputs] as panels of a few outputs each, which the kernel reads straight through."""
    width = _kernels().panel_width()
    panels = F.pad(weight, (0, 0, 0, -len(weight) % width)).unflatten(0, (-1, width)).mT
    return panels.clone(memory_format=torch.contiguous_format)


def pack_bias(bias: Tensor) -> Tensor:
    return F.pad(bias, (0, -len(bias) % _kernels().panel_width())).clone()  # in new memory, which is aligned


def unpack_weight(panels: Tensor, outputs: int) -> Tensor:
    return panels.mT.flatten(0, 1)[:outputs]


class _CppKernel(Kernel[LinearCall]):
    function: str  # in linear.cpp

    def refusal(self, call: LinearCall) -> str | None:
        return build.refusal() if call.weight.is_contiguous() else "it takes a contiguous weight"

    def run(self, call: LinearCall) -> Tensor:
        x, bias = call.x.contiguous(), None if call.bias is None else call.bias.contiguous()
        out, inputs = x.new_empty(*x.shape[:-1], call.outputs), x.shape[-1]
        assert x.dtype == call.weight.dtype == torch.float32 and inputs == call.weight.shape[1]
        pointers = x.data_ptr(), call.weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
        sizes = call.rows, inputs, call.outputs, call.with_gelu, torch.get_num_threads()
        getattr(_kernels(), self.function)(_CALL.pack(*pointers, *sizes))
        return out


class PanelKernel(_CppKernel):
    """For a weight that was packed ahead."""

    name, function = "cpp", "linear"


class PackingKernel(_CppKernel):
    """Packs the weight on every call."""

    name, function = "cpp", "pack_and_linear"

    def refusal(self, call: LinearCall) -> str | None:
        return (
            "the weight is too large to keep room for" if call.weight.numel() >= _MOST_PACKED else super().refusal(call)
        )


class FewRowsKernel(_CppKernel):
    """Reads the weight where it lies."""

    name, function = "cpp-rows", "linear_by_rows"

    def reluctance(self, call: LinearCall) -> str | None:
        return "its copy of so many rows would leave the cache" if call.rows >= _MANY_ROWS else None
