"""`ragged::plan`, `ragged::run` and their helpers, as torch.library ops. The schemas are private."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import _ledger, kernels
from ragged_compile.kernels.job import Job
from ragged_compile.kernels.plan import Plan
from ragged_compile.ops import planning, transfer

_library = torch.library.Library("ragged", "DEF")
_RUN_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor table, Tensor header, float scale, str kernel"
_library.define("plan(Tensor[] facts, int[] settings, Device device) -> (Tensor, Tensor)")
# `bias` is [row, head, query, key], read at the tokens' places: [tokens, 2] original rows and columns.
_SCORES = "*, float softcap=0., Tensor? sinks=None, Tensor? bias=None, Tensor? q_places=None, Tensor? k_places=None"
_library.define(f"run({_RUN_ARGUMENTS}, {_SCORES}) -> (Tensor, Tensor)")
_library.define(f"run_into({_RUN_ARGUMENTS}, Tensor(a!) out, {_SCORES}) -> ()")
_library.define("expert_matmul(Tensor rows, Tensor weights, Tensor experts) -> Tensor")
_library.define("check_index(Tensor index, int size, bool wraps) -> Tensor")


def _plan(facts: list[Tensor], settings: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    causal, size, segments = settings
    table, header = planning.plan_batch(facts, bool(causal), size, segments)
    _ledger.count("plans")
    return transfer.to_device(table, device), header


def _fake_plan(facts: list[Tensor], settings: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    table = torch.empty(new_size(), dtype=torch.int32, device=device)
    return table, torch.empty(new_size(), dtype=torch.int32, device="cpu")


def _results(q: Tensor, k: Tensor, v: Tensor, *unused: Any, **scores: Any) -> tuple[Tensor, Tensor]:
    """The output [tokens, heads, size], and its log-sum-exp [tokens, heads]."""
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2]), kernels.empty_lse(q)


def _run(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str, **scores: Any
) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, k, v)
    kernels.attend(kernel, Job.of(q, k, v, Plan.of(table, header), scale, out, lse, **scores))
    return out, lse


def _run_into(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str, out: Tensor,
    **scores: Any,
) -> None:  # fmt: skip
    kernels.attend(kernel, Job.of(q, k, v, Plan.of(table, header), scale, out, None, **scores))


def _expert_matmul(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Row i times `weights[experts[i]]`; zeros where that is past the last expert."""
    ordered, order = experts.sort()
    ends = torch.searchsorted(ordered, torch.arange(1, len(weights) + 1, device=experts.device), out_int32=True)
    rows = rows.index_select(0, order)
    if rows.is_cuda and rows.dtype == torch.bfloat16 and len(rows):
        products = F.grouped_mm(rows, weights, offs=ends).masked_fill_((ordered >= len(weights))[:, None], 0)
    else:
        products = rows.new_zeros(len(rows), weights.shape[2])
        for weight, (start, end) in zip(weights, itertools.pairwise([0, *ends.tolist()]), strict=True):
            if start < end:
                torch.mm(rows[start:end], weight, out=products[start:end])
    return torch.empty_like(products).index_copy_(0, order, products)


def _check_index(index: Tensor, size: int, wraps: bool) -> Tensor:
    """Inductor's own check throws inside an OpenMP region, which would abort the process."""
    outside = (index < (-size if wraps else 0)) | (index >= size)
    if outside.any():
        raise IndexError(f"index {int(index[outside][0])} is out of range for an axis of size {size}")
    return index.clone()


_IMPLEMENTATIONS: list[tuple[str, Callable[..., Any], Callable[..., Any]]] = [
    ("plan", _plan, _fake_plan),
    ("run", _run, _results),
    ("run_into", _run_into, lambda *arguments, **scores: None),
    ("expert_matmul", _expert_matmul, lambda rows, weights, experts: rows.new_empty(rows.shape[0], weights.shape[2])),
    ("check_index", _check_index, lambda index, size, wraps: index.clone()),
]
for _name, _real, _fake in _IMPLEMENTATIONS:
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ragged::{_name}", _fake, lib=_library)

plan = torch.ops.ragged.plan.default
run = torch.ops.ragged.run.default
run_into = torch.ops.ragged.run_into.default
expert_matmul = torch.ops.ragged.expert_matmul.default
check_index = torch.ops.ragged.check_index.default
