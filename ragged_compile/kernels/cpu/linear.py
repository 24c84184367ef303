"""Runs an fp32 linear layer on the faster of torch's two libraries: its BLAS, which is MKL on x86, or oneDNN.

This serves the layers that our C++ kernels don't run. On AMD's processors oneDNN can be twice as fast.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.kernels.registry import Family, FunctionKernel, Kernel, agree

# A trial is cut down to these, so that timing an LM head takes no longer than timing any other layer.
_TRIAL_ROWS, _TRIAL_MULTIPLICATIONS = 1024, 1 << 30
_CHECKED_ROWS = 8  # This many are checked at each end.
_LARGEST_CLASS = 5  # It holds the calls of 512 rows and more.


class LinearCall(NamedTuple):
    """One linear layer. Each kernel returns a new contiguous tensor."""

    x: Tensor
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    with_gelu: bool

    @property
    def rows(self) -> int:
        return self.x.numel() // self.x.shape[-1]


def _in_blas(call: LinearCall) -> Tensor:
    out = F.linear(call.x, call.weight, call.bias).contiguous()
    return F.gelu(out) if call.with_gelu else out


def _in_double_precision(call: LinearCall) -> Tensor:
    out = call.x.double() @ call.weight.double().t() + (0 if call.bias is None else call.bias)
    return (F.gelu(out) if call.with_gelu else out).float().contiguous()


class _OneDnnKernel(Kernel[LinearCall]):
    """The kernel that calls oneDNN's linear, which also applies the GELU."""

    name = "onednn"

    def refusal(self, call: LinearCall) -> str | None:
        if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
            return "this torch has no oneDNN, or it is switched off"
        return None if call.weight.is_contiguous() else "it takes a contiguous weight"

    def run(self, call: LinearCall) -> Tensor:
        bias = None if call.bias is None else call.bias.contiguous()
        return _compat.onednn_linear(call.x.contiguous(), call.weight, bias, call.with_gelu)


def _configuration(call: LinearCall) -> Hashable:
    weight = call.weight
    return weight.shape, weight.is_contiguous(), call.bias is None, call.with_gelu, torch.backends.mkldnn.enabled


def _trial(call: LinearCall) -> LinearCall:
    """Returns a smaller call with random rows. On real rows that are all zero or NaN, any kernel would pass."""
    x = call.x.new_empty(min(call.rows, _TRIAL_ROWS), call.x.shape[-1]).uniform_(-1, 1, generator=torch.Generator())
    outputs = min(len(call.weight), max(256, _TRIAL_MULTIPLICATIONS // max(x.numel(), 256 * x.shape[1])))
    outputs += (len(call.weight) - outputs) % 64  # The last tile is then as uneven as the real one.
    return LinearCall(x, call.weight[:outputs], None if call.bias is None else call.bias[:outputs], call.with_gelu)


def _is_right(kernel: Kernel[LinearCall], trial: LinearCall) -> bool:
    actual, x = (torch.cat([rows[:_CHECKED_ROWS], rows[-_CHECKED_ROWS:]]) for rows in (kernel.run(trial), trial.x))
    may_round = torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
    return agree(*(y.bfloat16() if may_round else y for y in (actual, _in_double_precision(trial._replace(x=x)))))


LINEAR = Family(
    "linear",
    [FunctionKernel("blas", _in_blas), _OneDnnKernel()],
    FunctionKernel("oracle", _in_double_precision),
    device=lambda call: call.x.device,
    configuration=_configuration,
    is_right=_is_right,
    size_class=lambda call: min(call.rows.bit_length() // 2, _LARGEST_CLASS),
    trial=_trial,
)
