"""Picks the kernel for a call, and checks each configuration against the oracle the first time it runs."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _ledger
from ragged_compile._remarks import Reason, Remark, UnavailableError
from ragged_compile.kernels import gpu, oracle
from ragged_compile.kernels.base import Kernel
from ragged_compile.kernels.flashinfer_prefill import FlashInferKernel
from ragged_compile.kernels.plan import Config, Plan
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


def _fault_of_first_run(kernel: Kernel, named: bool, arguments: tuple[Any, ...]) -> str | None:
    q, k, v, plan, config, out, _ = arguments
    try:
        kernel.run(*arguments)
    except (torch.OutOfMemoryError, UnavailableError):
        raise
    except Exception as error:
        fault = f"the {kernel.name} kernel failed ({type(error).__name__}: {error})"
        if named:
            raise UnavailableError(f"{fault}. kernel='auto' picks one that works.") from error
        return fault
    return (
        None if oracle.spot_check(q, k, v, plan, config.scale, out) else f"the {kernel.name} kernel disagrees with SDPA"
    )


def _require_capturable(choice: Choice | None, plan: Plan) -> None:
    if not plan.static:
        raise UnavailableError("attention can be captured only with bounds: give max_tokens and max_segments")
    if choice is None:
        raise UnavailableError("run attention once before capturing it, so that its kernel is set up and checked")
    choice.require_capturable()


def attend(
    name: str, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    config, device = Config.of(q, k, v, scale), gpu.of(q.device)
    capturing = device is not None and device.is_capturing()
    plan.check_rows(q.shape[0], k.shape[0], capturing)
    if not q.shape[0]:
        return
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    arguments = q, k, v, plan, config, out, lse
    choice = plan.choices.get((name, config))
    if capturing:
        _require_capturable(choice, plan)
    elif not plan.k_offsets[-1] and not plan.static:
        return SIMPLEST.run(*arguments)
    while choice is None:
        candidate = choose(name, config, plan)
        key = _configuration(candidate.kernel, config, plan)
        if candidate.kernel is SIMPLEST or key in _verdicts or not plan.segments:
            choice = candidate
        else:
            fault = _fault_of_first_run(candidate.kernel, candidate.kernel.name == name, arguments)
            _verdicts[key] = Remark(Reason.KERNEL_FAILED, fault) if fault else None
    plan.choices[name, config] = choice
    choice.kernel.run(*arguments)
