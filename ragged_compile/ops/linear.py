"""`ragged::linear` and `ragged::packed_linear`: a CPU's linear layer, with its bias and GELU."""

from ragged_compile.kernels.linear import cpp
from ragged_compile.ops.define import define

linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool with_gelu) -> Tensor",
    cpp.linear_of_any,
    lambda x, weight, *rest: x.new_empty(*x.shape[:-1], weight.shape[0]),
)
packed_linear = define(
    "packed_linear(Tensor x, Tensor panels, Tensor bias, int outputs, bool with_gelu) -> Tensor",
    cpp.linear,
    lambda x, panels, bias, outputs, with_gelu: x.new_empty(*x.shape[:-1], outputs),
)
