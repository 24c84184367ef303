"""A graph's rewrite for one `Policy`, and the record of one run of it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import fx

from ragged_compile.core.options import Options
from ragged_compile.core.random_state import RandomState
from ragged_compile.core.remarks import Reason, Refusal, Remark
from ragged_compile.frontend.stages import Stage, Stages
from ragged_compile.integrations import depyf
from ragged_compile.kernels import cuda
from ragged_compile.kernels.triton_support import triton_refusal
from ragged_compile.ops.attention import Attended
from ragged_compile.ops.experts import expert_matmul
from ragged_compile.ops.offloaded import fetch_weight
from ragged_compile.ops.select import Selection
from ragged_compile.passes import pipeline
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.needs.findings import Finding, findings_of, shared_scale
from ragged_compile.passes.needs.outputs import Policy
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.pack.row_sets import RowSets
from ragged_compile.passes.pack.work import work_per_token
from ragged_compile.runtime.runner import Outcome, Runner


@dataclasses.dataclass(frozen=True)
class Variant:
    """A graph's rewrite for one policy, or the reason why there is none."""

    needs: Needs | None = None
    findings: tuple[Finding, ...] = ()
    runner: Runner | None = None  # It is None if nothing packs.
    refusal: Remark | None = None  # It says why the graph as a whole runs padded.
    error: Exception | None = None
    row_sets: RowSets | None = None
    parts: fx.GraphModule | None = None  # This is the split graph that the runner's program was made from.
    work_per_token: Sequence[int] = ()  # It counts the multiplications for one token of each row set.
    caution: Remark | None = None  # It is reported on each call, and `strict` doesn't object to it.
    policy: Policy = Policy.EXACT
    guesses: bool = False  # It computes extra rows that a caller is only guessed to read.
    runs_to_the_end: bool = False  # A packed recurrence runs to each sequence's last column, for its final state.
    stages: tuple[Stage, ...] = ()  # They are kept only for `explain`.

    @functools.cached_property
    def remarks(self) -> list[tuple[Remark, bool]]:
        """The remarks that each call reports, and whether `strict` objects to each."""
        found = [(finding.remark, finding.wasteful) for finding in self.findings if finding.remark]
        return [*found, (self.caution, False)] if self.caution else found


@dataclasses.dataclass
class GraphRun:
    """What one call did with one graph."""

    graph: Any  # It is a `CompiledGraph`.
    variant: Variant
    refusal: Remark | None  # It says why the graph ran padded, or saved nothing.
    # These are as they were before the run. Those that the graph writes to are copies, if anything needs that.
    arguments: Sequence[Any]
    outcome: Outcome | None = None  # It is None if the graph ran padded.
    random_state: RandomState | None = None
    attended: dict[str, Attended] = dataclasses.field(default_factory=dict)  # Only a tool's run has these last two.
    results: Sequence[Any] = ()  # They are the outputs, and then the arguments that were written to.

    @property
    def selection(self) -> Selection | None:
        """The rows that ran, where the host knows them all. It always does in a tool's packed run."""
        return self.outcome.selection if self.outcome and isinstance(self.outcome.selection, Selection) else None


def _why_no_capture(analysis: Analysis) -> str | None:
    """Says why the graph can never run under CUDA graphs, or returns None if it can."""
    devices = {space.device for space in analysis.axes.spaces}
    if len(devices) != 1 or cuda.of(device := devices.pop()) is None:
        return "CUDA graphs need all tokens on one CUDA device"
    if analysis.module.graph.find_nodes(op="call_function", target=expert_matmul) and triton_refusal(device):
        return "without Triton, the experts read their row counts on the host"
    if analysis.module.graph.find_nodes(op="call_function", target=fetch_weight):
        return "offloaded weights are loaded anew in each call"
    if analysis.module.meta["eager_calls"]:
        return "sharded layers communicate in each call"
    return "a call with gradients or dropout isn't captured" if analysis.learned or analysis.is_random else None


def failed(error: Exception) -> Variant:
    """Returns the variant for a graph whose passes raised. It runs padded, and reports the cause."""
    if isinstance(error, Refusal):
        return Variant(refusal=error.remark)
    return Variant(refusal=Remark(Reason.INTERNAL_ERROR, str(error).strip()[:400]), error=error)


def _judged(analysis: Analysis, policy: Policy, ends_in_padding: bool) -> Variant:
    """Finds the rows that each node needs under a policy, and returns a variant that has no runner yet.

    For `Policy.EXACT` it first tries `Policy.QUERIES`, which computes no keys or values for the pad rows. That pays
    only in inference on a CPU, and only if all the layers then pack.
    """
    is_on_cpu = all(x.device.type == "cpu" and not cuda.of(x.device) for x in analysis.axes.spaces)
    if policy is Policy.EXACT and not analysis.learned and is_on_cpu:
        variant = _judged(analysis, Policy.QUERIES, ends_in_padding)
        if variant.needs and variant.needs.handed_out.pad_queries and not any(each.remark for each in variant.findings):
            return variant
    needs = pipeline.find_needs(analysis, policy, ends_in_padding)
    settings = {"guesses": needs.handed_out.guesses, "runs_to_the_end": bool(needs.runs_to_the_end)}
    return Variant(needs, findings_of(needs), caution=shared_scale(needs), policy=policy, **settings)  # type: ignore[arg-type]


def build(analysis: Analysis, policy: Policy, ends_in_padding: bool, options: Options, stages: Stages) -> Variant:
    """Runs the remaining passes for one policy. If one of them fails, the variant runs padded."""
    try:
        variant = _judged(analysis, policy, ends_in_padding)
        if variant.needs and any(finding.remark is None for finding in variant.findings):
            no_capture = _why_no_capture(analysis)
            row_sets = RowSets(variant.needs, specialises=bool(no_capture) or options.cudagraphs == "off")
            parts = pipeline.rewrite(row_sets, options, stages.observe)
            program, work = pipeline.emit_program(parts, row_sets, options, no_capture), work_per_token(row_sets)
            runner = Runner(program, options, depyf.dump, sum(work))
            variant = dataclasses.replace(variant, runner=runner, row_sets=row_sets, parts=parts, work_per_token=work)
        return dataclasses.replace(variant, stages=tuple(stages.kept))
    except Exception as error:
        return failed(error)
