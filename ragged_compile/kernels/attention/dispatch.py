"""Picks the kernel for a call, and checks each configuration against the oracle the first time it runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragged_compile.core import stats
from ragged_compile.core.remarks import Reason, Remark, UnavailableError
from ragged_compile.kernels import cuda
from ragged_compile.kernels.attention import oracle
from ragged_compile.kernels.attention.base import Kernel
from ragged_compile.kernels.attention.call import Config, Gradients, Job, empty_lse
from ragged_compile.kernels.attention.cpp import CppKernel
from ragged_compile.kernels.attention.flashinfer_prefill import FlashInferKernel
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.attention.sdpa import TorchKernel
from ragged_compile.kernels.attention.triton_launch import TritonKernel
from ragged_compile.kernels.attention.varlen_flash import VarlenFlashKernel

SIMPLEST = TorchKernel()
_PREFERRED_FIRST = (
    FlashInferKernel("flashinfer-fa3", "fa3"),
    VarlenFlashKernel(),
    FlashInferKernel("flashinfer", "fa2"),
    TritonKernel(),
    CppKernel(),
    SIMPLEST,
)
KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in _PREFERRED_FIRST}

_verdicts: dict[Any, Remark | None] = {}  # by configuration: its fault, or None if it passed


@dataclasses.dataclass(frozen=True)
class Choice:
    kernel: Kernel
    passed_over: dict[str, str]

    def require_capturable(self) -> None:
        if not self.kernel.capturable:
            raise UnavailableError(f"the {self.kernel.name} kernel can't be captured; kernel='triton' can")


def _configuration(kernel: Kernel, config: Config, plan: Plan, backward: bool) -> Any:
    return kernel.name, config, plan.pattern, plan.indexed, plan.static, backward


def choose(name: str, config: Config, plan: Plan, backward: bool = False) -> Choice:
    if name != "auto" and (why := KERNELS[name].refusal(config, plan)):
        raise UnavailableError(f"kernel={name!r} can't serve this call: {why}. kernel='auto' picks one that can.")
    passed_over: dict[str, str] = {}
    for kernel in sorted(_PREFERRED_FIRST, key=lambda kernel: kernel.name != name):
        why = kernel.refusal(config, plan) or (None if kernel.name == name else kernel.reluctance(config, plan))
        if not why and (fault := _verdicts.get(_configuration(kernel, config, plan, backward))):
            stats.report(fault)
            why = fault.detail
        if not why:
            return Choice(kernel, passed_over)
        passed_over[kernel.name] = why
    raise AssertionError("the torch kernel serves every call")


def _fault_of_first_run(kernel: Kernel, named: bool, is_right: Callable[[Kernel], bool]) -> str | None:
    try:
        return None if is_right(kernel) else f"the {kernel.name} kernel disagrees with the oracle"
    except (torch.OutOfMemoryError, UnavailableError):
        raise
    except Exception as error:
        fault = f"the {kernel.name} kernel failed ({type(error).__name__}: {error})"
        if named:
            raise UnavailableError(f"{fault}. kernel='auto' picks one that works.") from error
        return fault


def _require_capturable(choice: Choice | None, plan: Plan) -> None:
    if not plan.static:
        raise UnavailableError("attention can be captured only with bounds: give max_tokens and max_segments")
    if choice is None:
        raise UnavailableError("run attention once before capturing it, so that its kernel is set up and checked")
    choice.require_capturable()


def _settle(name: str, job: Job, is_right: Callable[[Kernel], bool], backward: bool = False) -> Choice:
    """Steps down until a kernel is trusted."""
    while True:
        choice = choose(name, job.config, job.plan, backward)
        key = _configuration(choice.kernel, job.config, job.plan, backward)
        if choice.kernel is SIMPLEST or key in _verdicts or not job.plan.segments:
            return choice
        fault = _fault_of_first_run(choice.kernel, choice.kernel.name == name, is_right)
        _verdicts[key] = Remark(Reason.KERNEL_FAILED, fault) if fault else None


def _runs_right(job: Job, kernel: Kernel) -> bool:
    kernel.run(job)
    return oracle.spot_check(job)


def attend(name: str, job: Job) -> None:
    if torch.is_autocast_enabled(job.config.device.type):  # the operands' type is the type to compute in
        with torch.autocast(job.config.device.type, enabled=False):
            return attend(name, job)
    plan, device = job.plan, cuda.of(job.config.device)
    capturing = device is not None and device.is_capturing()
    plan.check_rows(job.q.shape[0], job.k.shape[0], capturing)
    if job.sinks is not None and job.lse is None:
        job = job._replace(lse=empty_lse(job.q))
    choice = plan.choices.get((name, job.config))
    if capturing:
        _require_capturable(choice, plan)
    if not job.q.shape[0] or not (plan.k_offsets[-1] or plan.static):
        SIMPLEST.run(job)
    else:
        choice = plan.choices[name, job.config] = choice or _settle(name, job, functools.partial(_runs_right, job))
        choice.kernel.run(job)
    if job.sinks is not None and job.lse is not None:  # a sink takes its share of the weight, and adds no value
        job.out.mul_((job.lse - job.sinks).sigmoid()[..., None])
        job.lse.copy_(torch.logaddexp(job.lse, job.sinks))


def _gradients_by(kernel: Kernel, job: Job, d_out: Tensor, delta: Tensor) -> Gradients:
    keys = job.plan.k_offsets[-1] if job.plan.indexed else job.k.shape[0]
    zeros = (x.new_zeros(rows, *x.shape[1:]) for x, rows in ((job.q, len(job.q)), (job.k, keys), (job.v, keys)))
    d_bias = delta.new_zeros(job.bias.values.shape) if job.bias and job.config.trains_bias else None
    gradients = Gradients(d_out, delta, *zeros, d_bias)  # type: ignore[call-arg]
    if job.plan.segments and job.plan.k_offsets[-1]:
        kernel.backward(job, gradients)
    return gradients


def attend_backward(name: str, job: Job, d_out: Tensor, d_lse: Tensor | None) -> list[Tensor | None]:
    """The gradients of q, k, v, the sinks and the bias. `job` holds the forward's results."""
    assert job.lse is not None
    d_out = d_out.contiguous()
    delta = (d_out.to(job.lse.dtype) * job.out).sum(2)
    if d_lse is not None:  # the flash kernel works out a delta of its own, without this
        delta, name = delta - d_lse, SIMPLEST.name

    def is_right(kernel: Kernel) -> bool:
        actual, expected = (_gradients_by(each, job, d_out, delta)[2:] for each in (kernel, SIMPLEST))
        # With one key a query, q and k have no gradient but rounding, so all are judged at the largest's scale.
        return oracle.agree(
            *(torch.cat([x.flatten() for x in side if x is not None]).to(d_out.dtype) for side in (actual, expected))
        )

    with torch.autocast(job.config.device.type, enabled=False):
        key = name, job.config, "backward"
        if key not in job.plan.derived:
            job.plan.derived[key] = _settle(name, job, is_right, backward=True)
        _, _, d_q, d_k, d_v, d_bias = _gradients_by(job.plan.derived[key].kernel, job, d_out, delta)
    if (index := job.plan.key_index) is not None:
        d_k, d_v = (x.new_zeros(x.shape).index_add_(0, index, d) for x, d in ((job.k, d_k), (job.v, d_v)))
    d_sinks = None
    if job.sinks is not None:
        real = slice(job.plan.q_offsets[-1])
        d_sinks = -((job.sinks - job.lse[real]).exp() * delta[real]).sum(0).to(job.sinks.dtype)
    return [d_q, d_k, d_v, d_sinks, d_bias.to(job.bias.values.dtype) if job.bias and d_bias is not None else None]
