"""`ragged::plan` and `ragged::run`: attention over packed tokens, with its backward."""

import contextvars
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason
from ragged_compile.kernels.attention import dispatch, oracle
from ragged_compile.kernels.attention.call import AttentionCall, empty_lse
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.registry import Choice
from ragged_compile.ops import attention_plan, host_transfer, large_scores
from ragged_compile.ops.define import STEP_FORMS, define, no_double_backward

_RUN_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor table, Tensor header, float scale, str kernel"
# `bias` is [sequence, head, query, key]. It is read at `q_places` and `k_places`, which are [tokens, 2] and hold each
# token's sequence and column.
_SCORES = (
    "float softcap=0., Tensor? sinks=None, Tensor? bias=None, Tensor? q_places=None, Tensor? k_places=None, "
    "float dropout=0., Tensor? seed=None, bool trains=False, float score_limit=0."
)
_SINKS, _BIAS, _ARGUMENTS = 8, 9, 16  # The positions of two of `run`'s arguments, and how many it has in all.
_LIMIT = 8  # The position of `score_limit` among the scores' settings.


def _plan(
    facts: list[Tensor], settings: list[int], device: torch.device, key_rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Builds a batch's plan, and returns its table, on the device, and its header, on the host."""
    causal, size, segments = settings
    table, header = attention_plan.plan_batch(facts, bool(causal), size, segments, key_rows)
    running.count("plans")
    return host_transfer.to_device(table, device), header


def _fake_plan(facts: list[Tensor], settings: list[int], device: torch.device, *unused: Any) -> tuple[Tensor, Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    table = torch.empty(new_size(), dtype=torch.int32, device=device)
    return table, torch.empty(new_size(), dtype=torch.int32, device="cpu")


def _results(q: Tensor, k: Tensor, v: Tensor, *unused: Any, **scores: Any) -> tuple[Tensor, Tensor]:
    """Allocates the output [tokens, heads, size] and its log-sum-exp [tokens, heads]."""
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2]), empty_lse(q)


def _attend(kernel: str, operands: Any, lse: Tensor | None, scores: Sequence[Any]) -> None:
    """Runs an attention kernel. Given a `score_limit`, it also notes whether the scores have passed that."""
    settings, limit = scores[:_LIMIT], scores[_LIMIT] if len(scores) > _LIMIT else 0
    lse = empty_lse(operands[0]) if limit and lse is None else lse
    dispatch.attend(kernel, AttentionCall.of(*operands, lse, *settings))  # type: ignore[call-arg]
    if limit and lse is not None:
        large_scores.note_scores(lse, limit)


def _run(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str, *scores: Any
) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, k, v)
    _attend(kernel, (q, k, v, Plan.of(table, header), scale, out), lse, scores)
    return out, lse


def _run_into(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str, out: Tensor,
    *scores: Any,
) -> None:  # fmt: skip
    _attend(kernel, (q, k, v, Plan.of(table, header), scale, out), None, scores)


def _run_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, to_bias: bool, *run: Any
) -> tuple[Tensor, ...]:
    """Returns the gradients of q, k, v, the sinks and the bias, with an empty tensor for each that has none."""
    q, k, v, table, header, scale, kernel, *scores = run
    out, lse = out.contiguous(), lse.contiguous()
    call = AttentionCall.of(q, k, v, Plan.of(table, header), scale, out, lse, *scores[:_LIMIT])
    call = call._replace(config=call.config._replace(trains=True, trains_bias=to_bias))
    # The C++ kernel can run the forward but can't train a bias, so another is chosen for that backward.
    found = dispatch.attend_backward("auto" if to_bias and kernel == "cpp" else kernel, call, d_out, d_lse)
    return tuple(q.new_empty(0) if gradient is None else gradient for gradient in found)


def _fake_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, to_bias: bool, *run: Any
) -> tuple[Tensor, ...]:
    given = [*run, *[None] * _ARGUMENTS]
    inputs = *run[:3], given[_SINKS], given[_BIAS] if to_bias else None
    return tuple(run[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Saves the plan together with the operands, so that later forwards can't change it."""
    ctx.set_materialize_grads(False)
    ctx.others = [None if isinstance(given, Tensor) else given for given in inputs]
    ctx.save_for_backward(*output, *(given if isinstance(given, Tensor) else None for given in inputs))


def _differentiable_backward(
    wanted: Sequence[bool], inputs: list[Any], d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Differentiates attention's plain definition under `create_graph`, since no kernel has a second derivative."""
    flags = [*wanted, *[False] * _ARGUMENTS]
    inputs = [x.view_as(x) if is_wanted else x for x, is_wanted in zip(inputs, flags, strict=False)]
    q, k, v, table, header, scale, _, *scores = inputs
    with torch.autocast(q.device.type, enabled=False):
        call = AttentionCall.of(q, k, v, Plan.of(table, header), scale, q, None, *scores[:_LIMIT])
        out, lse = oracle.attend_differentiably(call)
    if not out.requires_grad:  # No query sees a key.
        return (None,) * len(wanted)
    results, gradients = ([out], [d_out]) if d_lse is None else ([out, lse], [d_out, d_lse])
    operands = list(itertools.compress(inputs, wanted))
    found = iter(torch.autograd.grad(results, operands, gradients, create_graph=True, allow_unused=True))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    inputs = [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)]
    wanted = [*ctx.needs_input_grad, *[False] * _ARGUMENTS]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    if torch.is_grad_enabled() and not (_compat.is_fake(out) or _compat.in_transform()):
        return _differentiable_backward(ctx.needs_input_grad, inputs, d_out, d_lse)
    found = run_backward(d_out, d_lse, out, lse, wanted[_BIAS], *inputs)
    gradients = dict(zip((0, 1, 2, _SINKS, _BIAS), found, strict=True))
    return tuple(gradients[at] if wanted[at] else None for at in range(len(ctx.needs_input_grad)))


class Attended(NamedTuple):
    """The plan and the kernel that one attention layer used, which `explain` reports."""

    plan: Plan
    choice: Choice | None

    @property
    def pairs(self) -> int:
        """The number of query-key pairs that the plan covers."""
        lo, hi = self.plan.intervals
        return int((hi - lo).clamp(min=0).sum())


# While a debugging tool watches a graph, each attention is recorded here under its layer's name.
ATTENDED: contextvars.ContextVar[dict[str, Attended] | None] = contextvars.ContextVar("ragged_attended", default=None)


def _run_step(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str,
    *, layer: str, out: Tensor | None = None, **scores: Any,
) -> tuple[Tensor]:  # fmt: skip
    """Runs attention as a program's step.

    Only a backward reads the log-sum-exp, so with no gradients to compute it calls `run_into`, which returns none.
    """
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (q, k, v, *scores.values())):
        scores["trains"] = True
        out = run(q, k, v, table, header, scale, kernel, **scores)[0]
    else:
        out = q.new_empty(q.shape[0], q.shape[1], v.shape[2]) if out is None else out
        run_into(q, k, v, table, header, scale, kernel, out, **scores)
    for choice in Plan.of(table, header).choices.values() if kernel == "auto" else ():
        if choice.is_last_resort:
            tried = "; ".join(f"{name}: {choice.passed_over[name]}" for name in ("triton", "efficient"))
            running.prefer_padded(Reason.NO_KERNEL, f"no fast kernel serves this attention on {q.device} ({tried})")
    if (attended := ATTENDED.get()) is not None:
        scores.pop("score_limit", None)
        call = AttentionCall.of(q, k, v, Plan.of(table, header), scale, out, None, **scores)
        attended[layer] = Attended(call.plan, call.plan.choices.get((kernel, call.config)))
    return (out,)


plan = define(
    "plan(Tensor[] facts, int[] settings, Device device, Tensor? key_rows=None) -> (Tensor, Tensor)", _plan, _fake_plan
)
run = define(f"run({_RUN_ARGUMENTS}, {_SCORES}) -> (Tensor, Tensor)", _run, _results)
run_into = define(f"run_into({_RUN_ARGUMENTS}, Tensor(a!) out, {_SCORES}) -> ()", _run_into, lambda *arguments: None)
run_backward = define(
    f"run_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, bool to_bias, {_RUN_ARGUMENTS}, {_SCORES})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",  # It returns a tuple, since vmap can't loop over a list result.
    _run_backward,
    _fake_backward,
)
torch.library.register_autograd(run, _backward, setup_context=_save_for_backward)
torch.library.register_autograd(run_backward, no_double_backward)
STEP_FORMS[run] = _run_step
