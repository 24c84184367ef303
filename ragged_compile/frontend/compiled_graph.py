"""One of Dynamo's graphs, with its packed variants and the ways back to running it padded."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile.core import stats
from ragged_compile.core.autocast import ambient_state, autocast_state
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import NotPackedError, Reason, Refusal, Remark, UnavailableError
from ragged_compile.core.stats import Call
from ragged_compile.frontend.stages import Stage, Stages
from ragged_compile.integrations import depyf
from ragged_compile.kernels import cuda
from ragged_compile.ops.caches import any_overlap
from ragged_compile.ops.select import Selection
from ragged_compile.passes import pipeline
from ragged_compile.passes.lower.mutation import written_inputs
from ragged_compile.passes.lower.trace import may_hold_attention
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.findings import Finding, findings_of, unrepeatable_dropout
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.pack.row_sets import RowSets
from ragged_compile.runtime.runner import Runner


@dataclasses.dataclass(frozen=True)
class Variant:
    """The graph, rewritten for one answer to whether its outputs' pad rows may be zero."""

    needs: Needs | None = None
    findings: tuple[Finding, ...] = ()
    runner: Runner | None = None  # None: nothing packs
    refusal: Remark | None = None  # why the graph as a whole runs padded
    error: Exception | None = None
    row_sets: RowSets | None = None
    parts: fx.GraphModule | None = None  # the split graph that the runner's program was made from
    caution: Remark | None = None  # told on each call, though it keeps nothing padded
    stages: tuple[Stage, ...] = ()  # kept only for `explain`

    @staticmethod
    def of(needs: Needs) -> "Variant":
        return Variant(needs, findings_of(needs), caution=unrepeatable_dropout(needs))

    @property
    def packs(self) -> int:
        return sum(finding.remark is None for finding in self.findings)


@dataclasses.dataclass(frozen=True)
class GraphRun:
    """What one call did with one graph, for `explain` and `verify`."""

    graph: "CompiledGraph"
    variant: Variant
    findings: tuple[Finding, ...]
    refusal: Remark | None
    attended: dict[str, Any]  # what each packed attention did
    selection: Selection | None  # None: it ran padded
    arguments: Sequence[Any]  # as they were before the run
    results: Sequence[Any]  # the outputs, then the inputs that were written


def _why_no_capture(analysis: Analysis) -> str | None:
    devices = {space.device for space in analysis.axes.spaces}
    if len(devices) != 1 or cuda.of(devices.pop()) is None:
        return "CUDA graphs need all tokens on one CUDA device"
    return "a call with gradients or dropout isn't captured" if analysis.learned or analysis.is_random else None


def _failed(error: Exception) -> Variant:
    if isinstance(error, Refusal):
        return Variant(refusal=error.remark)
    return Variant(refusal=Remark(Reason.INTERNAL_ERROR, str(error).strip()[:400]), error=error)


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options, explained: bool) -> None:
        self.padded, self._options, self._stages = module, options, Stages(keep=explained)
        self._written: list[int] = []
        self.graph_break = _compat.graph_break_of(module)
        self._under_autocast = bool(ambient_state())
        self._variants: dict[bool, Variant] = {}
        self._stopped_by_break: bool | None = None
        self._analysis: Analysis | None = None
        if not may_hold_attention(module):  # as most of a broken model's graphs don't
            self._variants = dict.fromkeys((False, True), Variant())
            return
        try:
            with _compat.compiling(), _compat.outside_checkpoints():
                self._analysis = pipeline.analyse(module, inputs, self._stages.observe)
            self._written = written_inputs(self._analysis.module.graph)
        except (Refusal, pipeline.PassError) as error:
            self._variants = dict.fromkeys((False, True), _failed(error))

    def _variant(self, zero_outputs: bool) -> Variant:
        if zero_outputs not in self._variants:
            with _compat.compiling():
                if zero_outputs not in self._variants:
                    self._variants[zero_outputs] = self._build(zero_outputs)
        return self._variants[zero_outputs]

    def _build(self, zero_outputs: bool) -> Variant:
        assert self._analysis
        try:
            needs = pipeline.find_needs(self._analysis, zero_outputs)
            variant, stages = Variant.of(needs), self._stages.fork()
            if not zero_outputs and self._options.pad_rows == "auto":
                relaxed = Variant.of(pipeline.find_needs(self._analysis, True))
                self._stopped_by_break = relaxed.packs > variant.packs
            if variant.packs:
                options, no_capture = self._options, _why_no_capture(self._analysis)
                row_sets = RowSets(needs, specialises=bool(no_capture) or options.cudagraphs == "off")
                parts = pipeline.rewrite(row_sets, options.kernel, stages.observe)
                runner = Runner(pipeline.emit_program(parts, row_sets, options, no_capture), options, depyf.dump)
                variant = dataclasses.replace(variant, runner=runner, row_sets=row_sets, parts=parts)
            return dataclasses.replace(variant, stages=tuple(stages.kept))
        except Exception as error:
            return _failed(error)

    def _break_remark(self, caller: _compat.Caller, call: Call) -> Remark:
        """A nested frame's graph ends at no break of its own; the call's latest one is the likely cause."""
        breaks = (graph.graph_break for graph in reversed(call.graphs) if graph.graph_break)
        cause, where = next(breaks, ("a frame further out runs eagerly", caller.reader or ""))
        return Remark(Reason.GRAPH_BREAK, f"code after a graph break ({cause}) may read pad rows", where)

    def run(self, arguments: Sequence[Any], caller: _compat.Caller, call: Call) -> Any:
        is_last = self.graph_break is None and caller.reader is None and not call.pad_rows_read
        pad_rows = self._options.pad_rows
        zero_outputs = pad_rows == "zero" or (pad_rows == "auto" and is_last)
        variant = self._variant(zero_outputs)
        call.graphs.append(self)
        call.saw_attention |= bool(variant.findings or variant.refusal)

        findings = variant.findings
        if not zero_outputs and self._stopped_by_break and not call.pad_rows_read:
            remark = self._break_remark(caller, call)
            findings = tuple(f.blaming(remark) if f.all_rows_needed else f for f in findings)
        for finding in findings:
            if finding.remark:
                self._fall_back(call, finding.remark, finding.wasteful)
        if variant.caution:
            call.remark(variant.caution)
        refusal, error, result = variant.refusal, variant.error, None
        if call.explaining:
            before = [given.clone() if at in self._written else given for at, given in enumerate(arguments)]
        if variant.runner:
            try:
                result = self._run_packed(variant.runner, arguments)
                call.packed = True
            except (UnavailableError, _compat.StopRecomputation):
                raise
            except Refusal as declined:
                refusal = declined.remark
            except Exception as failure:
                # If the inputs are at fault, the padded graph raises the error that the user expects.
                result, error = self.padded(*arguments), failure
                refusal = Remark(Reason.INTERNAL_ERROR, f"the packed graph failed ({type(error).__name__}: {error})")
        if refusal:
            self._fall_back(call, refusal, not refusal.reason.quiet, error)
        if result is None:
            result = self.padded(*arguments)
        if call.explaining:
            selection, results = (
                None if refusal else call.selection,
                [*result, *(arguments[at] for at in self._written)],
            )
            call.runs.append(GraphRun(self, variant, findings, refusal, call.attended, selection, before, results))
            call.attended, call.selection = {}, None
        return result

    def _fall_back(self, call: Call, remark: Remark, wasteful: bool, error: Exception | None = None) -> None:
        if wasteful and self._options.strict:
            raise NotPackedError(str(remark)) from error
        call.remark(remark)

    def _run_packed(self, runner: Runner, arguments: Sequence[Any]) -> Any:
        if _compat.in_forward_mode():
            raise Refusal(Reason.GRADIENTS, "packed attention has no forward-mode derivative")
        trains = bool(self._analysis and self._analysis.learned)
        if self._written and any_overlap(arguments, self._written, whole_storages=trains):
            raise Refusal(Reason.UNSUPPORTED_GRAPH, "an input that is written to shares memory with another")
        with torch.set_grad_enabled(trains), autocast_state({}) if self._under_autocast else contextlib.nullcontext():
            if stats.is_warming_up():
                runner.warm_up(arguments)
            return runner(arguments)
