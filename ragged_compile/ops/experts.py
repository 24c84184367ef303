"""`ragged::expert_matmul`: a mixture of experts' matrix product, as a per-token op."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ragged_compile.kernels.experts.dispatch import EXPERTS, ExpertCall
from ragged_compile.ops.define import define, no_double_backward


def _expert_matmul(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Multiplies row i by `weights[experts[i]]`. A row whose expert number is past the last expert gets zeros."""
    if not len(rows):
        return rows.new_empty(0, weights.shape[2])
    ordered, order = experts.sort()
    offsets = torch.searchsorted(ordered, torch.arange(len(weights) + 1, device=experts.device), out_int32=True)
    products = EXPERTS.run(ExpertCall(rows.index_select(0, order).contiguous(), weights, offsets))
    return torch.empty_like(products).index_copy_(0, order, products)


def _weights_gradient(rows: Tensor, gradient: Tensor, experts: Tensor, count: int) -> Tensor:
    ordered, order = experts.sort()
    edges = torch.searchsorted(ordered, torch.arange(count + 1, device=experts.device)).tolist()
    rows, gradient = rows.index_select(0, order), gradient.index_select(0, order)
    return torch.stack([rows[start:end].t() @ gradient[start:end] for start, end in itertools.pairwise(edges)])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weights, experts), (to_rows, to_weights, _) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        expert_matmul(gradient, weights.mT, experts) if to_rows else None,
        _expert_gradient(rows, gradient, experts, weights.shape[0]) if to_weights else None,
        None,
    )


expert_matmul = define(
    "expert_matmul(Tensor rows, Tensor weights, Tensor experts) -> Tensor",
    _expert_matmul,
    lambda rows, weights, experts: rows.new_empty(rows.shape[0], weights.shape[2]),
)
_expert_gradient = define(
    "expert_gradient(Tensor rows, Tensor gradient, Tensor experts, SymInt count) -> Tensor",
    _weights_gradient,
    lambda rows, gradient, experts, count: rows.new_empty(count, rows.shape[1], gradient.shape[1]),
)
torch.library.register_autograd(
    expert_matmul, _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
torch.library.register_autograd(_expert_gradient, no_double_backward)
