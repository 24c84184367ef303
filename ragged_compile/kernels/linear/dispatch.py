"""Registers the linear kernels, with their oracle."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels.linear import blas
from ragged_compile.kernels.linear.call import LinearCall
from ragged_compile.kernels.registry import Family, Kernel, agree

# A trial is cut down to these, so that timing an LM head takes no longer than timing any other layer.
_TRIAL_ROWS, _TRIAL_MULTIPLICATIONS = 1024, 1 << 30
_CHECKED_ROWS = 8  # at each end
_LARGEST_CLASS = 5  # 512 rows and more


class _Oracle(Kernel[LinearCall]):
    name = "oracle"

    def run(self, call: LinearCall) -> Tensor:
        out = call.x.double() @ call.weight.double().t() + (0 if call.bias is None else call.bias)
        return (F.gelu(out) if call.with_gelu else out).float().contiguous()


class _Linear(Family[LinearCall]):
    def device(self, call: LinearCall) -> torch.device:
        return call.x.device

    def configuration(self, call: LinearCall) -> Hashable:
        weight = call.weight
        return weight.shape, weight.is_contiguous(), call.bias is None, call.with_gelu, torch.backends.mkldnn.enabled

    def size_class(self, call: LinearCall) -> Hashable:
        return min(call.rows.bit_length() // 2, _LARGEST_CLASS)

    def trial(self, call: LinearCall) -> LinearCall:
        """Its rows are made up: on real ones that are all zero or NaN, any kernel would pass."""
        x = call.x.new_empty(min(call.rows, _TRIAL_ROWS), call.x.shape[-1]).uniform_(-1, 1, generator=torch.Generator())
        outputs = min(call.outputs, max(256, _TRIAL_MULTIPLICATIONS // max(x.numel(), 256 * x.shape[1])))
        outputs += (call.outputs - outputs) % 64  # so that the last tile is as ragged as the real one
        return LinearCall(
            x, call.weight[:outputs], None if call.bias is None else call.bias[:outputs], outputs, call.with_gelu
        )

    def is_right(self, kernel: Kernel[LinearCall], trial: LinearCall) -> bool:
        actual, x = (torch.cat([rows[:_CHECKED_ROWS], rows[-_CHECKED_ROWS:]]) for rows in (kernel.run(trial), trial.x))
        may_round = torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
        return agree(*(y.bfloat16() if may_round else y for y in (actual, self.oracle.run(trial._replace(x=x)))))

    def describe(self, call: LinearCall) -> str:
        return f"{call.x.shape[-1]} to {call.outputs}{' with GELU' * call.with_gelu} over {call.rows} rows"

    def run(self, call: LinearCall) -> Tensor:
        return super().run(call) if call.x.numel() else call.x.new_empty(*call.x.shape[:-1], call.outputs)


LINEAR = _Linear("linear", [blas.BlasKernel(), blas.OneDnnKernel()], _Oracle())
