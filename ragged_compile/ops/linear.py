"""`ragged::linear`: a linear layer on the CPU, with its bias and GELU, run by the fastest of torch's libraries."""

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
