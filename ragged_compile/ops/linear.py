"""`ragged::linear` and `ragged::packed_linear`: a CPU's linear layer, with its bias and GELU."""

import torch
from torch import Tensor

from ragged_compile.kernels.linear import cpp
from ragged_compile.kernels.linear.call import LinearCall
from ragged_compile.kernels.linear.dispatch import LINEAR, PACKED_LINEAR
from ragged_compile.ops.define import define


def joined_weights(weights: list[Tensor], transposed: bool) -> Tensor:
    return cpp.pack_weight(torch.cat([weight.t() if transposed else weight for weight in weights]))


def joined_biases(biases: list[Tensor | None], sizes: list[int], like: Tensor) -> Tensor:
    parts = [like.new_zeros(size) if bias is None else bias for bias, size in zip(biases, sizes, strict=True)]
    return cpp.pack_bias(torch.cat(parts))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, with_gelu: bool) -> Tensor:
    return LINEAR.run(LinearCall(x, weight, bias, len(weight), with_gelu))


def _packed_linear(x: Tensor, panels: Tensor, bias: Tensor, outputs: int, with_gelu: bool) -> Tensor:
    return PACKED_LINEAR.run(LinearCall(x, panels, bias, outputs, with_gelu))


linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool with_gelu) -> Tensor",
    _linear,
    lambda x, weight, *rest: x.new_empty(*x.shape[:-1], weight.shape[0]),
)
packed_linear = define(
    "packed_linear(Tensor x, Tensor panels, Tensor bias, int outputs, bool with_gelu) -> Tensor",
    _packed_linear,
    lambda x, panels, bias, outputs, with_gelu: x.new_empty(*x.shape[:-1], outputs),
)
