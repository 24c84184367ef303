"""Registers the attention kernels, forward and backward, and runs a call on the chosen one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.core.remarks import UnavailableError
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention import oracle
from ragged_compile.kernels.attention.base import AttentionKernel
from ragged_compile.kernels.attention.call import AttentionCall, Gradients, empty_lse
from ragged_compile.kernels.attention.cpp import CppKernel
from ragged_compile.kernels.attention.edge_probe import probing_the_edges
from ragged_compile.kernels.attention.family import attention_family
from ragged_compile.kernels.attention.flashinfer_prefill import FlashInferKernel
from ragged_compile.kernels.attention.memory_efficient import MemoryEfficientKernel
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.attention.sdpa import TorchKernel
from ragged_compile.kernels.attention.triton.launch import TritonKernel
from ragged_compile.kernels.attention.varlen_flash import VarlenFlashKernel
from ragged_compile.kernels.registry import Choice, Family, Kernel, agree
from ragged_compile.kernels.triton_support import triton_refusal

TORCH = TorchKernel()
KERNELS: dict[str, AttentionKernel] = {
    kernel.name: kernel
    for kernel in (
        FlashInferKernel("flashinfer-fa3", "fa3"),
        VarlenFlashKernel(),
        FlashInferKernel("flashinfer", "fa2"),
        TritonKernel(),
        MemoryEfficientKernel(),
        CppKernel(),
        TORCH,
    )
}
KERNEL_NAMES = tuple(reversed(KERNELS))


class _Oracle(AttentionKernel):
    """Attention by its definition, as a kernel."""

    name, capturable = "oracle", False

    def run(self, call: AttentionCall) -> None:
        oracle.attend(call)


class _BackwardCall(NamedTuple):
    """One backward of attention. Its fields `d_out` and `delta` become `out` and `delta` of `Gradients`."""

    forward: AttentionCall  # It holds its results.
    d_out: Tensor
    delta: Tensor


class _BackwardOf(Kernel[_BackwardCall]):
    """An attention kernel's backward, as a kernel of its own that the registry can check and time."""

    def __init__(self, kernel: AttentionKernel) -> None:
        self._kernel, self.name = kernel, kernel.name

    def refusal(self, call: _BackwardCall) -> str | None:
        return self._kernel.refusal(call.forward)

    def reluctance(self, call: _BackwardCall) -> str | None:
        return self._kernel.reluctance(call.forward)

    def run(self, call: _BackwardCall) -> Gradients:
        (q, k, v, plan, config, *_), bias = call.forward, call.forward.bias
        keys = plan.k_offsets[-1] if plan.indexed else k.shape[0]
        zeros = (x.new_zeros(rows, *x.shape[1:]) for x, rows in ((q, len(q)), (k, keys), (v, keys)))
        d_bias = call.delta.new_zeros(bias.values.shape) if bias and config.trains_bias else None
        gradients = Gradients(call.d_out, call.delta, *zeros, d_bias)  # type: ignore[call-arg]
        if plan.segments and plan.k_offsets[-1]:
            self._kernel.backward(call.forward, gradients)
        return gradients


def _has_right_gradients(kernel: Kernel[_BackwardCall], trial: _BackwardCall) -> bool:
    def agrees(call: _BackwardCall) -> bool:
        sides = (each.run(call)[2:] for each in (kernel, BACKWARD.oracle))
        # With one key a query, q and k have no gradient but rounding, so all are judged at the largest's scale.
        return agree(*(torch.cat([x.flatten() for x in side if x is not None]).to(call.d_out.dtype) for side in sides))

    TORCH.run(probe := probing_the_edges(trial.forward))
    delta = (trial.d_out.to(trial.delta.dtype) * probe.out).sum(2)
    return agrees(_BackwardCall(probe, trial.d_out, delta)) and agrees(trial)


FORWARD = attention_family("attention", list(KERNELS.values()), _Oracle())
BACKWARD: Family[_BackwardCall] = Family(
    "attention's backward",
    [_BackwardOf(kernel) for kernel in KERNELS.values() if kernel is not TORCH],
    _BackwardOf(TORCH),  # The torch kernel's backward is the oracle's own, a block at a time.
    device=lambda call: FORWARD.device(call.forward),
    configuration=lambda call: FORWARD.configuration(call.forward),
    is_right=_has_right_gradients,
    size_class=lambda call: FORWARD.size_class(call.forward),
)


def suits_full_graphs(name: str, device: torch.device) -> bool:
    """Tells whether full CUDA graphs stay the default when the `kernel` option has this value."""
    return name in ("triton", "flashinfer") or (name == "auto" and not triton_refusal(device))


def require_capturable(choice: Choice) -> None:
    if not choice.kernel.capturable:
        raise UnavailableError(f"the {choice.kernel.name} kernel can't be captured; kernel='triton' can")


def _check_capture(choice: Choice | None, plan: Plan) -> None:
    if not plan.static:
        raise UnavailableError("attention can be captured only with bounds: give max_tokens and max_segments")
    if choice is None:
        raise UnavailableError("run attention once before capturing it, so that its kernel is set up and checked")
    require_capturable(choice)


def _unchecked(family: Family[Any], call: Any, name: str) -> Choice:
    """Picks the first willing kernel, for a layout that has no work on which to check or time one."""
    willing, passed_over = family.candidates(call, name)
    return Choice(willing[0] if willing and name != family.oracle.name else family.oracle, passed_over)


def attend(name: str, call: AttentionCall) -> None:
    """Runs attention into `call.out` and `call.lse`. `name` is the `kernel` option."""
    if torch.is_autocast_enabled(call.config.device.type):  # Kernels must compute in the operands' own type.
        with torch.autocast(call.config.device.type, enabled=False):
            return attend(name, call)
    plan, device = call.plan, cuda.of(call.config.device)
    capturing = device is not None and device.is_capturing()
    plan.check_rows(call.q.shape[0], call.k.shape[0], capturing)
    if call.sinks is not None and call.lse is None:
        call = call._replace(lse=empty_lse(call.q))
    choice = plan.choices.get((name, call.config))
    if capturing:
        _check_capture(choice, plan)
    if not call.q.shape[0] or not (plan.k_offsets[-1] or plan.static):
        TORCH.run(call)
    else:
        if choice is None:
            choice = FORWARD.choose(call, name) if plan.segments else _unchecked(FORWARD, call, name)
        plan.choices[name, call.config], _ = FORWARD.run_from(choice, call, name)
    if call.sinks is not None and call.lse is not None:  # A sink takes a share of the weight, but adds no value.
        call.out.mul_((call.lse - call.sinks).sigmoid()[..., None])
        call.lse.copy_(torch.logaddexp(call.lse, call.sinks))


def attend_backward(name: str, call: AttentionCall, d_out: Tensor, d_lse: Tensor | None) -> list[Tensor | None]:
    """Returns the gradients of q, k, v, the sinks and the bias. `call` must hold the forward's results."""
    assert call.lse is not None
    d_out = d_out.contiguous()
    delta = (d_out.to(call.lse.dtype) * call.out).sum(2)
    if d_lse is not None:  # The flash kernel works out its own delta, which would lack this term.
        delta, name = delta - d_lse, TORCH.name

    backward, key = _BackwardCall(call, d_out, delta), (name, call.config, "backward")
    with torch.autocast(call.config.device.type, enabled=False):
        if key not in call.plan.derived:
            has_work = call.plan.segments and call.plan.k_offsets[-1]
            choice = BACKWARD.choose(backward, name) if has_work else _unchecked(BACKWARD, backward, name)
            call.plan.derived[key] = choice
        call.plan.derived[key], (_, _, d_q, d_k, d_v, d_bias) = BACKWARD.run_from(
            call.plan.derived[key], backward, name
        )
    if (index := call.plan.key_index) is not None:
        d_k, d_v = (x.new_zeros(x.shape).index_add_(0, index, d) for x, d in ((call.k, d_k), (call.v, d_v)))
    d_sinks = None
    if call.sinks is not None:
        real = slice(call.plan.q_offsets[-1])
        d_sinks = -((call.sinks - call.lse[real]).exp() * delta[real]).sum(0).to(call.sinks.dtype)
    return [d_q, d_k, d_v, d_sinks, d_bias.to(call.bias.values.dtype) if call.bias and d_bias is not None else None]
