"""Ops for Gated DeltaNet and the causal convolution before it, each in a padded form and a ragged one.

A padded op computes just what the model's own loop does, in a form that a graph can hold. The passes turn it into the
ragged plan and run ops where those give the same result.
"""

from typing import Any

import torch
from torch import Tensor

from ragged_compile.core import running
from ragged_compile.kernels.recurrent import dispatch
from ragged_compile.kernels.recurrent.causal_conv import ragged as ragged_convolution
from ragged_compile.kernels.recurrent.delta_rule import Inputs, state_type
from ragged_compile.kernels.recurrent.plan import RecurrentPlan
from ragged_compile.ops.define import define


def _plan_recurrence(tokens: Tensor, positions: Tensor) -> Tensor:
    """Returns each sequence's first packed row and its length, as [2, sequences].

    `tokens` is [sequences, columns] and marks one unbroken run in each sequence. `positions` gives their packed rows.
    """
    running.count("plans")
    starts = positions.gather(1, tokens.to(torch.uint8).argmax(1, keepdim=True))[:, 0]
    return torch.stack([starts.clamp(min=0), tokens.sum(1)])


def _run_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, silu: bool, plan: Tensor
) -> Tensor:
    return ragged_convolution(x, weight, bias, history, silu, RecurrentPlan.of(plan))


def _causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, silu: bool) -> Tensor:
    sequences, channels, columns = x.shape
    plan = RecurrentPlan.whole(sequences, columns)
    packed = ragged_convolution(x.mT.reshape(-1, channels), weight, bias, history, silu, plan)
    return packed.view(sequences, columns, channels).mT


def _fake_causal_conv(x: Tensor, *unused: Any) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[2], x.shape[1]).mT


def _zero_state(sequences: Any, k: Tensor, v: Tensor) -> Tensor:
    return v.new_zeros(sequences, v.shape[-2], k.shape[-1], v.shape[-1], dtype=state_type(v))


def _run_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, normalize: bool, plan: Tensor
) -> tuple[Tensor, Tensor]:
    state = _zero_state(plan.shape[1], k, v) if state is None else state
    out, state = dispatch.delta(Inputs(q, k, v, g, beta), state, normalize, RecurrentPlan.of(plan))
    return out, state.contiguous()


def _gated_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, normalize: bool
) -> tuple[Tensor, Tensor]:
    (sequences, columns), inputs = v.shape[:2], Inputs(*(x.flatten(0, 1) for x in (q, k, v, g, beta)))
    state = _zero_state(sequences, k, v) if state is None else state
    if columns == 1:
        out, state = dispatch.delta(inputs, state, normalize)
    else:
        out, state = dispatch.delta(inputs, state, normalize, RecurrentPlan.whole(sequences, columns))
    return out.contiguous().view(v.shape), state.contiguous()


_CONV = "Tensor x, Tensor weight, Tensor? bias, Tensor? history, bool silu"
_DELTA = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state, bool normalize"

# In the padded ops, `x` is [sequences, channels, columns], and the delta rule's inputs are [sequences, columns, heads,
# ...].
causal_conv = define(f"causal_conv({_CONV}) -> Tensor", _causal_conv, _fake_causal_conv)
gated_delta = define(
    f"gated_delta({_DELTA}) -> (Tensor, Tensor)",
    _gated_delta,
    lambda q, k, v, *rest: (v.new_empty(v.shape), _zero_state(v.shape[0], k, v)),
)
plan_recurrence = define(
    "plan_recurrence(Tensor tokens, Tensor positions) -> Tensor",
    _plan_recurrence,
    lambda tokens, positions: positions.new_empty(2, tokens.shape[0]),
)
run_conv = define(f"run_conv({_CONV}, Tensor plan) -> Tensor", _run_conv, lambda x, *rest: x.new_empty(x.shape))
run_delta = define(
    f"run_delta({_DELTA}, Tensor plan) -> (Tensor, Tensor)",
    _run_delta,
    lambda q, k, v, *rest: (v.new_empty(v.shape), _zero_state(rest[-1].shape[1], k, v)),
)
