"""`ragged::plan`, `ragged::run` and their helpers, as torch.library ops. The schemas are private."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _ledger, kernels
from ragged_compile.kernels import cpp_linear
from ragged_compile.kernels.job import Job
from ragged_compile.kernels.plan import Plan
from ragged_compile.ops import planning, transfer

_library = torch.library.Library("ragged", "DEF")
_RUN_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor table, Tensor header, float scale, str kernel"
# `bias` is [row, head, query, key], read at the tokens' places: [tokens, 2] original rows and columns.
_SCORES = (
    "float softcap=0., Tensor? sinks=None, Tensor? bias=None, Tensor? q_places=None, Tensor? k_places=None, "
    "float dropout=0., Tensor? seed=None, bool trains=False"
)
_SINKS, _BIAS, _ARGUMENTS = 8, 9, 15  # positions among `run`'s arguments, and their number


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ragged::{name}", fake, lib=_library)
    return getattr(torch.ops.ragged, name).default


def _plan(
    facts: list[Tensor], settings: list[int], device: torch.device, key_rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    causal, size, segments = settings
    table, header = planning.plan_batch(facts, bool(causal), size, segments, key_rows)
    _ledger.count("plans")
    return transfer.to_device(table, device), header


def _fake_plan(facts: list[Tensor], settings: list[int], device: torch.device, *unused: Any) -> tuple[Tensor, Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    table = torch.empty(new_size(), dtype=torch.int32, device=device)
    return table, torch.empty(new_size(), dtype=torch.int32, device="cpu")


def _results(q: Tensor, k: Tensor, v: Tensor, *unused: Any, **scores: Any) -> tuple[Tensor, Tensor]:
    """The output [tokens, heads, size], and its log-sum-exp [tokens, heads]."""
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2]), kernels.empty_lse(q)


def _run(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str, *scores: Any
) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, k, v)
    kernels.attend(kernel, Job.of(q, k, v, Plan.of(table, header), scale, out, lse, *scores))
    return out, lse


def _run_into(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str, out: Tensor,
    *scores: Any,
) -> None:  # fmt: skip
    kernels.attend(kernel, Job.of(q, k, v, Plan.of(table, header), scale, out, None, *scores))


def _run_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, to_bias: bool, *run: Any
) -> tuple[Tensor, ...]:
    q, k, v, table, header, scale, kernel, *scores = run
    job = Job.of(q, k, v, Plan.of(table, header), scale, out.contiguous(), lse.contiguous(), *scores)
    job = job._replace(config=job.config._replace(trains=True, trains_bias=to_bias))
    # A named kernel that can't train a bias still served the forward.
    found = kernels.attend_backward("auto" if to_bias and kernel == "cpp" else kernel, job, d_out, d_lse)
    return tuple(q.new_empty(0) if gradient is None else gradient for gradient in found)


def _fake_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, to_bias: bool, *run: Any
) -> tuple[Tensor, ...]:
    given = [*run, *[None] * _ARGUMENTS]
    inputs = *run[:3], given[_SINKS], given[_BIAS] if to_bias else None
    return tuple(run[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """The plan is saved with the operands, so later forwards can't change it."""
    ctx.set_materialize_grads(False)
    ctx.others = [None if isinstance(given, Tensor) else given for given in inputs]
    ctx.save_for_backward(*output, *(given if isinstance(given, Tensor) else None for given in inputs))


def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    inputs = [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)]
    wanted = [*ctx.needs_input_grad, *[False] * _ARGUMENTS]
    found = run_backward(torch.zeros_like(out) if d_out is None else d_out, d_lse, out, lse, wanted[_BIAS], *inputs)
    gradients = dict(zip((0, 1, 2, _SINKS, _BIAS), found, strict=True))
    return tuple(gradients[at] if wanted[at] else None for at in range(len(ctx.needs_input_grad)))


def no_double_backward(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(
        "a packed model has no double backward. Call ragged_compile.restore(model) before the steps that need one."
    )


def _check_index(index: Tensor, size: int, wraps: bool, ignored: int = 0) -> Tensor:
    """Inductor's own check throws inside an OpenMP region, which would abort the process."""
    if index.numel() and not (int((ends := index.aminmax())[0]) >= 0 and int(ends[1]) < size):
        outside = ((index < (-size if wraps else 0)) | (index >= size)) & (index != ignored)
        if outside.any():
            raise IndexError(f"index {int(index[outside][0])} is out of range for an axis of size {size}")
    return index.clone()


plan = define(
    "plan(Tensor[] facts, int[] settings, Device device, Tensor? key_rows=None) -> (Tensor, Tensor)", _plan, _fake_plan
)
run = define(f"run({_RUN_ARGUMENTS}, {_SCORES}) -> (Tensor, Tensor)", _run, _results)
run_into = define(f"run_into({_RUN_ARGUMENTS}, Tensor(a!) out, {_SCORES}) -> ()", _run_into, lambda *arguments: None)
run_backward = define(
    f"run_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, bool to_bias, {_RUN_ARGUMENTS}, {_SCORES})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",  # not a list, which vmap couldn't loop over
    _run_backward,
    _fake_backward,
)
check_index = define(
    "check_index(Tensor index, int size, bool wraps, int ignored=0) -> Tensor",
    _check_index,
    lambda index, *rest: index.clone(),
)
linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool with_gelu) -> Tensor",
    cpp_linear.linear_of_any,
    lambda x, weight, *rest: x.new_empty(*x.shape[:-1], weight.shape[0]),
)
packed_linear = define(
    "packed_linear(Tensor x, Tensor panels, Tensor bias, int outputs, bool with_gelu) -> Tensor",
    cpp_linear.linear,
    lambda x, panels, bias, outputs, with_gelu: x.new_empty(*x.shape[:-1], outputs),
)
torch.library.register_autograd(run, _backward, setup_context=_save_for_backward)
torch.library.register_autograd(run_backward, no_double_backward)
