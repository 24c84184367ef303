"""`ragged::plan`, `ragged::run` and their helpers, as torch.library ops. The schemas are private."""

import torch
from torch import Tensor

from ragged_compile import _ledger, kernels
from ragged_compile.kernels.plan import Plan
from ragged_compile.ops import planning, transfer

_library = torch.library.Library("ragged", "DEF")
_RUN_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor table, Tensor header, float scale, str kernel"
_library.define("plan(Tensor[] facts, int[] settings, Device device) -> (Tensor, Tensor)")
_library.define(f"run({_RUN_ARGUMENTS}) -> (Tensor, Tensor)")
_library.define(f"run_into({_RUN_ARGUMENTS}, Tensor(a!) out) -> ()")
_library.define("check_index(Tensor index, int size) -> Tensor")


def _plan(facts: list[Tensor], settings: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    causal, size, segments = settings
    table, header = planning.plan_batch(facts, bool(causal), size, segments)
    _ledger.count("plans")
    return transfer.to_device(table, device), header


def _fake_plan(facts: list[Tensor], settings: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    table = torch.empty(new_size(), dtype=torch.int32, device=device)
    return table, torch.empty(new_size(), dtype=torch.int32, device="cpu")


def _results(q: Tensor, k: Tensor, v: Tensor, *unused: object) -> tuple[Tensor, Tensor]:
    """The output [tokens, heads, size], and its log-sum-exp [tokens, heads]."""
    lse_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2]), q.new_empty(q.shape[:2], dtype=lse_dtype)


def _run(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str
) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, k, v)
    kernels.attend(kernel, q, k, v, Plan.of(table, header), scale, out, lse)
    return out, lse


def _run_into(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, header: Tensor, scale: float, kernel: str, out: Tensor
) -> None:
    kernels.attend(kernel, q, k, v, Plan.of(table, header), scale, out, None)


def _check_index(index: Tensor, size: int) -> Tensor:
    """Inductor's own check throws inside an OpenMP region, which would abort the process."""
    outside = (index < 0) | (index >= size)
    if outside.any():
        raise IndexError(f"index {int(index[outside][0])} is out of range for an embedding of {size} rows")
    return index.clone()


for _name, _real, _fake in (
    ("plan", _plan, _fake_plan),
    ("run", _run, _results),
    ("run_into", _run_into, lambda *arguments: None),
    ("check_index", _check_index, lambda index, size: index.clone()),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ragged::{_name}", _fake, lib=_library)

plan = torch.ops.ragged.plan.default
run = torch.ops.ragged.run.default
run_into = torch.ops.ragged.run_into.default
check_index = torch.ops.ragged.check_index.default
