"""The linear kernels that come with torch: its BLAS, which is MKL on x86, and oneDNN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.kernels.linear.call import LinearCall
from ragged_compile.kernels.registry import Kernel


class BlasKernel(Kernel[LinearCall]):
    name = "blas"

    def run(self, call: LinearCall) -> Tensor:
        out = F.linear(call.x, call.weight, call.bias).contiguous()
        return F.gelu(out) if call.with_gelu else out


class OneDnnKernel(Kernel[LinearCall]):
    name = "onednn"

    def refusal(self, call: LinearCall) -> str | None:
        if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
            return "this torch has no oneDNN, or it is switched off"
        return None if call.weight.is_contiguous() else "it takes a contiguous weight"

    def run(self, call: LinearCall) -> Tensor:
        bias = None if call.bias is None else call.bias.contiguous()
        return _compat.onednn_linear(call.x.contiguous(), call.weight, bias, call.with_gelu)
