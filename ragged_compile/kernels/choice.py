"""Picks the kernel for a call, and checks each configuration against the oracle the first time it runs."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _ledger
from ragged_compile._remarks import Reason, Remark, UnavailableError
from ragged_compile.kernels import oracle
from ragged_compile.kernels.base import Kernel
from ragged_compile.kernels.plan import Config, Plan
from ragged_compile.kernels.torch_ops import TorchKernel
from ragged_compile.kernels.triton_launch import TritonKernel

SIMPLEST = TorchKernel()
KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in (TritonKernel(), SIMPLEST)}  # fastest first
_CHECKED_QUERIES = 64

_failures: dict[Any, Remark | None] = {}  # by configuration; None once it has passed


@dataclasses.dataclass(frozen=True)
class Choice:
    kernel: Kernel
    passed_over: dict[str, str]

    def __str__(self) -> str:
        others = "; ".join(f"not {name}: {why}" for name, why in self.passed_over.items())
        return self.kernel.name + (f" ({others})" if others else "")


def _configuration(kernel: Kernel, config: Config, plan: Plan) -> Any:
    return kernel.name, config, plan.pattern, plan.indexed


def choose(name: str, config: Config, plan: Plan) -> Choice:
    if name != "auto" and (why := KERNELS[name].refusal(config, plan)):
        raise UnavailableError(
            f"kernel={name!r} can't serve this call: {why}. kernel='auto' picks one that can."
        )
    passed_over = {}
    for kernel in sorted(KERNELS.values(), key=lambda kernel: kernel.name != name):
        why = (
            kernel.refusal(config, plan) or (kernel.name != name and kernel.reluctance(config, plan)) or None
        )
        if not why and (failure := _failures.get(_configuration(kernel, config, plan))):
            _ledger.report(failure)
            why = failure.detail
        if not why:
            return Choice(kernel, passed_over)
        passed_over[kernel.name] = why
    raise UnavailableError(
        "no kernel can serve this call: " + "; ".join(f"{n}: {why}" for n, why in passed_over.items())
    )


def tolerance(dtype: torch.dtype) -> float:
    """Relative to the largest value. Wide enough for TF32 and rounding, narrow enough for any real fault."""
    return 5e-2 if dtype.itemsize < 4 else 5e-3


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Compares where `expected` is finite."""
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    finite = expected.isfinite()
    error = torch.where(finite, actual.float() - expected.float(), 0).abs()
    return not error.numel() or bool(
        error.max() <= tolerance(actual.dtype) * expected.where(finite, 0).abs().max()
    )


def _matches_oracle(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, out: Tensor) -> bool:
    """Samples both ends of the first, the longest and the last segment."""
    k, v = plan.visible_rows(k), plan.visible_rows(v)
    longest = max(plan.segments, key=lambda segment: segment.q_end - segment.q_start)
    for whole in {plan.segments[0], longest, plan.segments[-1]}:
        for start in {whole.q_start, max(whole.q_start, whole.q_end - _CHECKED_QUERIES)}:
            part = whole._replace(q_start=start, q_end=min(whole.q_end, start + _CHECKED_QUERIES))
            if not agree(
                out[part.q_start : part.q_end], oracle.attend_segment(q, k, v, plan, scale, part)[0]
            ):
                return False
    return True


def _first_run(kernel: Kernel, arguments: tuple[Any, ...]) -> str | None:
    """Runs a kernel that isn't trusted yet, and says what went wrong."""
    q, k, v, plan, config, out, _ = arguments
    try:
        kernel.run(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"the {kernel.name} kernel failed ({type(error).__name__}: {error})"
    return (
        None
        if _matches_oracle(q, k, v, plan, config.scale, out)
        else f"the {kernel.name} kernel disagrees with SDPA"
    )


def attend(
    name: str, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    if q.shape[0] != plan.size:
        raise ValueError(f"the plan is for {plan.size} queries, but q has {q.shape[0]}")
    if not plan.size:
        return
    config = Config.of(q, k, v, scale)
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    arguments = q, k, v, plan, config, out, lse
    if (kernel := plan.cache.get((name, config))) is not None:
        return kernel.run(*arguments)
    while True:
        kernel = choose(name, config, plan).kernel
        key = _configuration(kernel, config, plan)
        if kernel is SIMPLEST or key in _failures or not plan.segments:
            kernel.run(*arguments)
            break
        fault = _first_run(kernel, arguments)
        _failures[key] = Remark(Reason.KERNEL_FAILED, fault) if fault else None
        if not fault:
            break
    plan.cache[name, config] = kernel
