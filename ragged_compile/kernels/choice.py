"""Picks the kernel for a call, and checks each configuration against the oracle the first time it runs."""

import dataclasses
from typing import Any

import torch

from ragged_compile import _ledger
from ragged_compile._remarks import Reason, Remark, UnavailableError
from ragged_compile.kernels import gpu, oracle
from ragged_compile.kernels.base import Kernel
from ragged_compile.kernels.flashinfer_prefill import FlashInferKernel
from ragged_compile.kernels.job import Config, Job, empty_lse
from ragged_compile.kernels.plan import Plan
from ragged_compile.kernels.torch_ops import TorchKernel
from ragged_compile.kernels.triton_launch import TritonKernel
from ragged_compile.kernels.varlen_flash import VarlenFlashKernel

SIMPLEST = TorchKernel()
_PREFERRED_FIRST = (
    FlashInferKernel("flashinfer-fa3", "fa3"),
    VarlenFlashKernel(),
    FlashInferKernel("flashinfer", "fa2"),
    TritonKernel(),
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


def _configuration(kernel: Kernel, config: Config, plan: Plan) -> Any:
    return kernel.name, config, plan.pattern, plan.indexed, plan.static


def choose(name: str, config: Config, plan: Plan) -> Choice:
    if name != "auto" and (why := KERNELS[name].refusal(config, plan)):
        raise UnavailableError(f"kernel={name!r} can't serve this call: {why}. kernel='auto' picks one that can.")
    passed_over: dict[str, str] = {}
    for kernel in sorted(_PREFERRED_FIRST, key=lambda kernel: kernel.name != name):
        why = kernel.refusal(config, plan) or (None if kernel.name == name else kernel.reluctance(config, plan))
        if not why and (fault := _verdicts.get(_configuration(kernel, config, plan))):
            _ledger.report(fault)
            why = fault.detail
        if not why:
            return Choice(kernel, passed_over)
        passed_over[kernel.name] = why
    raise AssertionError("the torch kernel serves every call")


def _fault_of_first_run(kernel: Kernel, named: bool, job: Job) -> str | None:
    try:
        kernel.run(job)
    except (torch.OutOfMemoryError, UnavailableError):
        raise
    except Exception as error:
        fault = f"the {kernel.name} kernel failed ({type(error).__name__}: {error})"
        if named:
            raise UnavailableError(f"{fault}. kernel='auto' picks one that works.") from error
        return fault
    return None if oracle.spot_check(job) else f"the {kernel.name} kernel disagrees with the oracle"


def _require_capturable(choice: Choice | None, plan: Plan) -> None:
    if not plan.static:
        raise UnavailableError("attention can be captured only with bounds: give max_tokens and max_segments")
    if choice is None:
        raise UnavailableError("run attention once before capturing it, so that its kernel is set up and checked")
    choice.require_capturable()


def _settle(name: str, job: Job) -> Choice:
    """Steps down until a kernel is trusted."""
    while True:
        choice = choose(name, job.config, job.plan)
        key = _configuration(choice.kernel, job.config, job.plan)
        if choice.kernel is SIMPLEST or key in _verdicts or not job.plan.segments:
            return choice
        fault = _fault_of_first_run(choice.kernel, choice.kernel.name == name, job)
        _verdicts[key] = Remark(Reason.KERNEL_FAILED, fault) if fault else None


def attend(name: str, job: Job) -> None:
    if torch.is_autocast_enabled(job.config.device.type):  # the operands' type is the type to compute in
        with torch.autocast(job.config.device.type, enabled=False):
            return attend(name, job)
    plan, device = job.plan, gpu.of(job.config.device)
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
        choice = plan.choices[name, job.config] = choice or _settle(name, job)
        choice.kernel.run(job)
    if job.sinks is not None and job.lse is not None:  # a sink takes its share of the weight, and adds no value
        job.out.mul_((job.lse - job.sinks).sigmoid()[..., None])
        job.lse.copy_(torch.logaddexp(job.lse, job.sinks))
