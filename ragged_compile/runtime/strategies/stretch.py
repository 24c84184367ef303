"""A stretch is a run of pieces and attentions over one row set, with no eager step between.

It is the unit of dispatch: full, else piecewise, else no graph. Stretches are captured apart, so two towers
need the sum of their buckets rather than the product.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from ragged_compile.core import stats
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.kernels.attention import oracle
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.cuda import Gpu
from ragged_compile.passes.split.partition import Kind
from ragged_compile.program import Program
from ragged_compile.runtime.steps import Step, run_steps, summary_of
from ragged_compile.runtime.strategies.buffers import Buffers
from ragged_compile.runtime.strategies.capture import Recorder, Replayer

_WEIGHT_SETS = 32  # models of one class may share a graph, and each needs its own captures


@dataclasses.dataclass(frozen=True)
class Recording:
    steps: list[Step]
    graphs: int


class Stretch:
    def __init__(self, program: Program, steps: list[Step], gpu: Gpu, read_after_next: set[int]) -> None:
        """`read_after_next` holds the slots that are still read once another stretch has replayed."""
        self._program, self._steps, self._gpu = program, steps, gpu
        self.row_set = steps[0].row_set
        self._summary = summary_of(steps)
        inputs, outputs = self._summary.inputs, self._summary.outputs
        self._escaping = [slot for slot in outputs if slot in read_after_next]
        self._weights = [slot for slot in inputs if slot in program.weights]
        runs = [step for step in steps if step.kind is Kind.RUN]
        self._plan_slots = list(dict.fromkeys(step.inputs[3:5] for step in runs))
        self._self_contained = bool(runs) and all(
            len(step.inputs) == 5 and set(step.inputs[:3]).isdisjoint(inputs) for step in runs
        )
        self._buffers = Buffers()
        self._recordings: collections.OrderedDict[Any, dict[Any, Recording | Remark]] = collections.OrderedDict()
        self._warmed = False

    def run_plainly(self, values: list[Any], sizes: Sequence[int]) -> None:
        run_steps(self._steps, values, sizes)

    def run(self, values: list[Any], sizes: Sequence[int], full: bool) -> None:
        recording = next(self._usable(values, sizes, full), None)
        if recording is None:
            return self.run_plainly(values, sizes)
        run_steps(recording.steps, values, sizes)
        stats.count("replays", recording.graphs)
        for slot in self._escaping:
            values[slot] = values[slot].clone()

    def warm_up(self, values: list[Any], sizes: Sequence[int], full: bool) -> None:
        """Captures every mode that a batch of this size may need."""
        self._warmed = False
        list(self._usable(values, sizes, full))
        self._warmed = True
        self.run_plainly(values, sizes)

    def _usable(self, values: list[Any], sizes: Sequence[int], full: bool) -> Iterator[Recording]:
        """The graphs that can serve this call, best first, each captured when it is first asked for."""
        recordings, size = self._recordings_for(values), sizes[self.row_set]
        if recordings is None:
            return
        frozen = self._frozen_by_full_graph(values) if full else None
        if self._warmed and (size, frozen) not in recordings and (size, None) in recordings:
            frozen = None  # a pattern that warm-up didn't meet is served piecewise, not captured under traffic
        for key in dict.fromkeys([(size, frozen), (size, None)]):
            if key not in recordings:
                recordings[key] = self._record(values, sizes, full=key[1] is not None)
            if isinstance(recording := recordings[key], Remark):
                stats.report(recording)
            else:
                yield recording

    def _recordings_for(self, values: list[Any]) -> dict[Any, Recording | Remark] | None:
        """A graph holds its weights' addresses, so weights that move leave their graphs behind."""
        addresses = tuple([values[slot].data_ptr() for slot in self._weights])
        if addresses in self._recordings:
            self._recordings.move_to_end(addresses)
            return self._recordings[addresses]
        self._recordings[addresses] = {}
        if len(self._recordings) <= _WEIGHT_SETS:
            return self._recordings[addresses]
        self._recordings.popitem(last=False)
        stats.report(Remark(Reason.NO_CUDA_GRAPH, "the weights keep moving, so capture waits until they stay put"))
        return None

    def _frozen_by_full_graph(self, values: list[Any]) -> Any:
        """What one full graph can't vary; None if there can be none. A key index has no fixed length."""
        plans = [Plan.of(values[table], values[header]) for table, header in self._plan_slots]
        if not self._self_contained or any(plan.indexed for plan in plans):
            return None
        return tuple(plan.pattern for plan in plans)

    def _record(self, values: list[Any], sizes: Sequence[int], full: bool) -> Recording | Remark:
        """The stretch has no effects, so it can run once plainly, and again as it is captured."""
        expected, actual = list(values), list(values)
        self.run_plainly(expected, sizes)
        what = f"the {'full' if full else 'piecewise'} graph for {sizes[self.row_set]} tokens"
        recorder = Recorder(self._program, self._gpu, self._buffers.lease(), actual, sizes)
        try:
            steps = [recorder.whole(self._summary, self._steps)] if full else recorder.piecewise(self._steps)
        except Exception as error:
            return Remark(Reason.NO_CUDA_GRAPH, f"{what} couldn't be captured ({type(error).__name__}: {error})")
        if not all(oracle.agree(actual[slot], expected[slot]) for slot in self._summary.outputs):
            return Remark(Reason.NO_CUDA_GRAPH, f"{what} disagrees with the same steps run without it")
        return Recording(steps, sum(isinstance(step.function, Replayer) for step in steps))
