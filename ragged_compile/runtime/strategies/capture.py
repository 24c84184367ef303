"""Captures a stretch of steps at one size, as steps that replay it.

Recording runs the stretch once, so it leaves real results in `values`. Replayed results lie in the shared pool
or in static buffers, and last only until the next replay of anything.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import stats
from ragged_compile.kernels.attention.static_plan import StaticPlan
from ragged_compile.kernels.cuda import Gpu, Replay
from ragged_compile.passes.split.partition import Kind
from ragged_compile.program import Program
from ragged_compile.runtime.steps import Step, run_steps
from ragged_compile.runtime.strategies.buffers import Lease


@dataclasses.dataclass(frozen=True)
class Replayer:
    """Called with the values that eager steps made for the graph, and then each plan's table and header."""

    replay: Replay
    staged: list[Tensor]
    plans: list[StaticPlan]
    results: list[Tensor]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        given = iter(inputs)
        for buffer in self.staged:
            buffer.copy_(next(given))
        for plan in self.plans:
            plan.load(next(given), next(given))
        return self.launch()

    def launch(self) -> list[Tensor]:
        for plan in self.plans:
            plan.spend()
        self.replay()
        return self.results


class Recorder:
    def __init__(self, program: Program, gpu: Gpu, lease: Lease, values: list[Any], sizes: Sequence[int]) -> None:
        self._program, self._gpu, self._lease = program, gpu, lease
        self._values, self._sizes = values, sizes
        self._fixed = set(program.weights)  # the slots whose address is the same on every replay

    def piecewise(self, steps: Sequence[Step]) -> list[Step]:
        return [self._run_into_buffer(step) if step.kind is Kind.RUN else self.whole(step, [step]) for step in steps]

    def _run_into_buffer(self, step: Step) -> Step:
        (slot,) = step.outputs
        out = self._lease.take(slot, self._program.specs[slot], self._sizes[step.row_set])
        replayed = dataclasses.replace(step, function=functools.partial(step.function, out=out))
        self._finish(replayed, replayed.compute(self._values, self._sizes))
        return replayed

    def whole(self, summary: Step, steps: Sequence[Step]) -> Step:
        """One graph for `steps`, whose inputs, outputs and freed slots `summary` gives."""
        values = self._values
        plan_slots = list(dict.fromkeys(step.inputs[3:5] for step in steps if step.kind is Kind.RUN))
        plans = [StaticPlan(values[table], values[header]) for table, header in plan_slots]
        for (table, header), plan in zip(plan_slots, plans, strict=True):
            values[table], values[header] = plan.table, plan.header
        planned = [slot for pair in plan_slots for slot in pair]
        staged = [slot for slot in summary.inputs if slot not in self._fixed and slot not in planned]
        for slot in staged:
            buffer = self._lease.take(slot, self._program.specs[slot], self._sizes[summary.row_set])
            values[slot] = buffer.copy_(values[slot])
        self._fixed.update(staged)

        compute = functools.partial(self._compute, summary, steps)
        if plans:
            compute()  # settles each attention's kernel
            for choice in (choice for plan in plans for choice in plan.plan.choices.values()):
                choice.require_capturable()
        replay, results = self._gpu.capture(compute)
        stats.count("captures")
        # Held only until its last reader is captured, a result's memory then serves later layers and buckets.
        borrowed = [_compat.borrow_memory(result) for result in results]
        replayer = Replayer(replay, [values[slot] for slot in staged], plans, borrowed)
        replayer.launch()
        replayed = Step(Kind.EAGER, replayer, (*staged, *planned), summary.outputs, summary.row_set, summary.frees)
        self._finish(replayed, results)
        return replayed

    def _compute(self, summary: Step, steps: Sequence[Step]) -> list[Tensor]:
        values = list(self._values)
        run_steps(steps, values, self._sizes)
        # A result that is a view of an input would outlive that input's buffer.
        inputs = {_compat.storage_id(self._values[slot]) for slot in summary.inputs}
        results = [values[slot] for slot in summary.outputs]
        return [result.clone() if _compat.storage_id(result) in inputs else result for result in results]

    def _finish(self, step: Step, results: Sequence[Tensor]) -> None:
        step.finish(self._values, results)
        self._fixed.update(step.outputs)
        for slot in step.frees:
            self._lease.give_back(slot)
