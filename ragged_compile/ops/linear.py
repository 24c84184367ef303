"""Our own linear ops. `ragged::linear` runs a CPU layer, with its bias and GELU, on torch's fastest library."""

import torch
from torch import Tensor

from ragged_compile.kernels.cpu.linear import LINEAR, LinearCall
from ragged_compile.ops.define import define


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, with_gelu: bool) -> Tensor:
    return LINEAR.run(LinearCall(x, weight, bias, with_gelu)) if x.numel() else x.new_empty(*x.shape[:-1], len(weight))


linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool with_gelu) -> Tensor",
    _linear,
    lambda x, weight, *rest: x.new_empty(*x.shape[:-1], weight.shape[0]),
)


def _linear_by_head(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies [sequences * heads, tokens, inputs] by [1, heads, outputs, inputs]."""
    if not x.is_cpu:  # There, a launch for each sequence would cost more than the passing copy that `matmul` makes.
        return (x.unflatten(0, (-1, weight.shape[1])) @ weight.mT).flatten(0, 1).contiguous()
    out, turned = x.new_empty(*x.shape[:2], weight.shape[2]), weight[0].mT.contiguous()
    for rows, results in zip(x.split(len(turned)), out.split(len(turned)), strict=True) if len(x) else ():
        torch.bmm(rows, turned, out=results)
    return out


linear_by_head = define(
    "linear_by_head(Tensor x, Tensor weight) -> Tensor",
    _linear_by_head,
    lambda x, weight: x.new_empty(*x.shape[:2], weight.shape[2]),
)
