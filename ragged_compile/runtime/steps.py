"""A step reads and fills numbered slots. This is the plain way to run steps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile.core import stats
from ragged_compile.kernels.attention.call import Job
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.ops import attention
from ragged_compile.passes.split.partition import Kind
from ragged_compile.runtime.pieces import Piece


@dataclasses.dataclass(frozen=True)
class Attend:
    """One `ragged::run`. Only a backward reads its log-sum-exp, so otherwise it goes through `run_into`."""

    scale: float
    kernel: str
    name: str
    settings: dict[str, float]
    score_inputs: tuple[str, ...]  # the names of the tensors that follow the plan

    def __call__(self, *tensors: Tensor, out: Tensor | None = None) -> tuple[Tensor]:
        q, k, v, table, header, *rest = tensors
        scores: dict[str, Any] = dict(zip(self.score_inputs, rest, strict=True), **self.settings)
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
            scores["trains"] = True
            out = attention.run(q, k, v, table, header, self.scale, self.kernel, **scores)[0]
        else:
            out = q.new_empty(q.shape[0], q.shape[1], v.shape[2]) if out is None else out
            attention.run_into(q, k, v, table, header, self.scale, self.kernel, out, **scores)
        if (call := stats.active_call()) and call.explaining:
            job = Job.of(q, k, v, Plan.of(table, header), self.scale, out, None, **scores)
            call.attended[self.name] = job.plan, job.config
        return (out,)


@dataclasses.dataclass(eq=False)
class Step:
    kind: Kind
    function: Callable[..., Any]  # returns a tuple
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    row_set: int = 0  # of a piece, or of a run's queries
    frees: tuple[int, ...] = ()  # the slots that no later step reads
    piece: Piece | None = None
    nodes: Sequence[fx.Node] = ()  # what it computes, for reports
    checkpoint: int | None = None  # neighbours with one number are recomputed together in the backward

    def compute(self, values: list[Any], sizes: Sequence[int]) -> Sequence[Any]:
        arguments = [values[slot] for slot in self.inputs]
        if self.kind is Kind.PIECE:
            return self.function(sizes[self.row_set], *arguments)
        return self.function(*arguments)

    def finish(self, values: list[Any], results: Sequence[Any]) -> None:
        for slot, result in zip(self.outputs, results, strict=True):
            values[slot] = result
        for slot in self.frees:
            values[slot] = None


def run_steps(steps: Sequence[Step], values: list[Any], sizes: Sequence[int]) -> None:
    for step in steps:
        step.finish(values, step.compute(values, sizes))


def summary_of(steps: Sequence[Step]) -> Step:
    """The slots that a run of steps reads from outside, leaves for later, and frees."""
    made = [slot for step in steps for slot in step.outputs]
    freed = {slot for step in steps for slot in step.frees}
    inputs = tuple(dict.fromkeys(slot for step in steps for slot in step.inputs if slot not in made))
    outputs = tuple(slot for slot in made if slot not in freed)
    return Step(Kind.EAGER, tuple, inputs, outputs, steps[0].row_set, tuple(freed.intersection(inputs)))
