"""What the strategies that use CUDA graphs share: capturing a stretch at one size, as steps that replay it.

Recording runs the stretch once, so it leaves real results in `values`. Replayed results lie in the shared pool
or in static buffers, and last only until the next replay of anything.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Refusal, Remark, UnavailableError, first_line
from ragged_compile.kernels.attention.dispatch import require_capturable
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.attention.static_plan import StaticPlan
from ragged_compile.kernels.cuda import Gpu, Replay
from ragged_compile.kernels.registry import agree
from ragged_compile.program import Kind, Program
from ragged_compile.runtime.cuda.buffers import Lease
from ragged_compile.runtime.cuda.stretch import Stretch, plan_slots_of, row_set_of
from ragged_compile.runtime.steps import BoundStep, run_steps

Recording = TypeVar("Recording")


@dataclasses.dataclass(frozen=True)
class Replayer:
    """The function of a step that replays one graph.

    It is called with the values that eager steps made for the graph, and then with each plan's table and header.
    """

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
    """What captures steps in order for one recording, and tracks which values already lie at fixed addresses."""

    def __init__(self, program: Program, gpu: Gpu, lease: Lease, values: list[Any], sizes: Sequence[int]) -> None:
        self._program, self._gpu, self._lease = program, gpu, lease
        self._values, self._sizes = values, sizes
        self._fixed = set(program.weights)  # These slots have the same address on every replay.

    def run_uncaptured(self, step: BoundStep) -> BoundStep:
        """Runs a step between two graphs, and returns its form for replays.

        If it is a mixer that can, it writes straight into the buffer that the next graph reads.
        """
        if not (step.run and step.run.fills_buffer):
            run_steps([step], self._values, self._sizes)
            self._give_back(step)
            return step
        (slot,) = step.outputs
        out = self._lease.take(slot, self._program.specs[slot], self._sizes[step.row_set])
        replayed = dataclasses.replace(step, function=functools.partial(step.function, out=out))
        self._finish(replayed, replayed.function(*replayed.arguments(self._values, self._sizes)))
        return replayed

    def whole(self, summary: BoundStep, steps: Sequence[BoundStep]) -> BoundStep:
        """Captures `steps` as one graph, and returns the step that replays it. `summary` gives that step's slots."""
        values = self._values
        plan_slots = plan_slots_of(self._program, steps)
        plans = [StaticPlan(values[table], values[header]) for table, header in plan_slots]
        for (table, header), plan in zip(plan_slots, plans, strict=True):
            values[table], values[header] = plan.table, plan.header
        planned = [slot for pair in plan_slots for slot in pair]
        staged = [slot for slot in summary.inputs if slot not in self._fixed and slot not in planned]
        for slot in staged:
            buffer = self._lease.take(slot, self._program.specs[slot], self._sizes[row_set_of(slot, steps)])
            values[slot] = buffer.copy_(values[slot])
        self._fixed.update(staged)

        compute = functools.partial(self._compute, summary, steps)
        settle_kernels(compute, [plan.plan for plan in plans])
        replay, results = self._gpu.capture(compute)
        running.count("captures")
        # A result is held only until its last reader is captured. Its memory then serves later layers and buckets.
        borrowed = [_compat.borrow_memory(result) for result in results]
        replayer = Replayer(replay, [values[slot] for slot in staged], plans, borrowed)
        replayer.launch()
        replayed = BoundStep(Kind.EAGER, replayer, (*staged, *planned), summary.outputs, summary.row_set, summary.frees)
        self._finish(replayed, results)
        return replayed

    def _compute(self, summary: BoundStep, steps: Sequence[BoundStep]) -> list[Tensor]:
        values = list(self._values)
        run_steps(steps, values, self._sizes)
        # A result that is a view of an input would outlive that input's buffer.
        inputs = {_compat.storage_id(self._values[slot]) for slot in summary.inputs}
        results = [values[slot] for slot in summary.outputs]
        return [result.clone() if _compat.storage_id(result) in inputs else result for result in results]

    def _finish(self, step: BoundStep, results: Sequence[Tensor]) -> None:
        step.finish(self._values, results)
        self._fixed.update(step.outputs)
        self._give_back(step)

    def _give_back(self, step: BoundStep) -> None:
        for slot in step.frees:
            self._lease.give_back(slot)


class UncapturableKernel(Remark):
    """The remark for a capture that failed because an attention's kernel can't be in a graph."""


def settle_kernels(compute: Callable[[], object], plans: Sequence[Plan]) -> None:
    """Runs a stretch once so that each attention chooses its kernel, and raises if one of those can't be captured."""
    if plans:
        compute()
    for choice in (choice for plan in plans for choice in plan.choices.values()):
        require_capturable(choice)


def checked_capture(
    kind: str,
    stretch: Stretch,
    values: Sequence[Any],
    sizes: Sequence[int],
    capture: Callable[[], tuple[Recording, Sequence[Tensor]]],
) -> Recording | Remark:
    """Captures a stretch, and returns the recording only if it agrees with plain steps that start from `values`.

    `capture` gives the recording and its results. A stretch has no side effects, so it can safely be run twice.
    """
    what, expected = f"the {kind} graph for {sizes[stretch.summary.row_set]} tokens", list(values)
    is_capturing = False
    try:
        run_steps(stretch.steps, expected, sizes)
        is_capturing = True
        recording, results = capture()
        agrees = all(map(agree, results, (expected[slot] for slot in stretch.summary.outputs)))
    except Exception as error:
        if not (is_capturing or isinstance(error, torch.OutOfMemoryError)):
            raise
        # A plan that is made on the device may suit no kernel, where the host's plan has just suited one.
        lacks_a_kernel = isinstance(error, Refusal) and error.remark.reason is Reason.NO_KERNEL
        remark = UncapturableKernel if lacks_a_kernel or isinstance(error, UnavailableError) else Remark
        return remark(Reason.NO_CUDA_GRAPH, f"{what} couldn't be captured ({first_line(error)})")
    return recording if agrees else Remark(Reason.NO_CUDA_GRAPH, f"{what} disagrees with the same steps run without it")
