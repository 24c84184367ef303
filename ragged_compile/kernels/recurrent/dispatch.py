"""Registers the kernels of the gated delta rule, with their oracle."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ragged_compile.kernels.recurrent import delta_rule
from ragged_compile.kernels.recurrent.delta_rule import DeltaCall, Inputs
from ragged_compile.kernels.recurrent.fla import FlaKernel
from ragged_compile.kernels.recurrent.plan import RecurrentPlan
from ragged_compile.kernels.registry import Family, FunctionKernel, Kernel, agree

_CHECKED_SEQUENCES, _CHECKED_TOKENS = 2, 72  # The oracle is slow, and this many tokens span two chunks.


def _checked_part(plan: RecurrentPlan) -> tuple[Tensor, RecurrentPlan]:
    """Returns the longest few sequences, and a plan of their first tokens, which is all that a check runs."""
    longest = plan.lengths.argsort(descending=True, stable=True)[:_CHECKED_SEQUENCES]
    return longest, RecurrentPlan(plan.starts[longest], plan.lengths[longest].clamp(max=_CHECKED_TOKENS))


def _delta_in_chunks(call: DeltaCall) -> tuple[Tensor, Tensor]:
    return delta_rule.step(*call[:3]) if call.plan is None else delta_rule.chunked(*call[:3], call.plan)


def _delta_by_token(call: DeltaCall) -> tuple[Tensor, Tensor]:
    inputs, state, normalize, plan = call
    if plan is None:
        return delta_rule.step(inputs, state, normalize)
    out, state = torch.zeros_like(inputs.v), state.to(delta_rule.state_type(inputs.v), copy=True)
    for offset in range(plan.longest):
        going = (plan.lengths > offset).nonzero()[:, 0]
        rows = plan.starts[going] + offset
        out[rows], state[going] = delta_rule.step(Inputs(*(x[rows] for x in inputs)), state[going], normalize)
    return out, state


def _delta_configuration(call: DeltaCall) -> Hashable:
    operands = tuple((x.shape[1:], x.dtype) for x in call.inputs[:3])
    return operands, call.state.device, call.normalize, call.plan is None


def _is_right_delta(kernel: Kernel[DeltaCall], trial: DeltaCall) -> bool:
    if trial.plan is not None:
        sequences, plan = _checked_part(trial.plan)
        trial = trial._replace(state=trial.state[sequences], plan=plan)
    pairs = zip(kernel.run(trial), _delta_by_token(trial), strict=True)
    return all(agree(*(x.to(trial.inputs.v.dtype) for x in pair)) for pair in pairs)


DELTA = Family(
    "the gated delta rule",
    [FlaKernel(), FunctionKernel("torch", _delta_in_chunks)],
    FunctionKernel("oracle", _delta_by_token),
    device=lambda call: call.state.device,
    configuration=_delta_configuration,
    is_right=_is_right_delta,
    size_class=lambda call: len(call.inputs.v).bit_length() // 3,
)


def delta(inputs: Inputs, state: Tensor, normalize: bool, plan: RecurrentPlan | None = None) -> tuple[Tensor, Tensor]:
    """Runs the gated delta rule, and returns its output and final states. With no plan, each sequence has one token."""
    call = DeltaCall(inputs, state, normalize, plan)
    with torch.autocast(state.device.type, enabled=False):
        return DELTA.run(call) if plan is None or plan.longest else DELTA.oracle.run(call)
