"""One of Dynamo's graphs, with its packed variants and the ways back to running it padded."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.autocast import ambient_state, autocast_state
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import NotPackedError, Reason, Refusal, Remark, UnavailableError
from ragged_compile.core.running import Call
from ragged_compile.frontend.checking.check import Check
from ragged_compile.frontend.positional import MasksHandedOn, any_hides_by_position, inputs_of
from ragged_compile.frontend.random_state import RandomState
from ragged_compile.frontend.stages import Stages
from ragged_compile.frontend.variant import GraphRun, Variant, build, failed
from ragged_compile.integrations.callers import caller_masks_outputs
from ragged_compile.ops.caches import any_overlap
from ragged_compile.ops.rooms import StepOffer
from ragged_compile.ops.select import Selection, Tally
from ragged_compile.passes import pipeline
from ragged_compile.passes.lower.mutation import written_inputs
from ragged_compile.passes.lower.trace import may_hold_attention
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.pack.work import PaddedWork, padded_work, unlowered_work
from ragged_compile.runtime.runner import Runner

_NOTHING_TO_SKIP = Remark(Reason.NOTHING_TO_SKIP, "every row of this batch is needed")
_TOO_SMALL = Remark(Reason.TOO_SMALL, "the batch ran at its padded size")
_CAPTURED = Remark(Reason.CAPTURED, "the call is inside a CUDA graph capture, which would freeze this batch's layout")


class Origin(NamedTuple):
    graph_break: tuple[str, str] | None  # the cause and the line of the break that ended the graph
    stored: set[int]  # the outputs that the model keeps for a later call
    must_analyse: bool  # even if it holds no attention


class Traits(NamedTuple):
    """What each run needs to know of the graph."""

    work: PaddedWork
    under_autocast: bool
    trains: bool = False
    is_random: bool = False
    communicates: bool = False  # with other ranks, so no call may run twice
    written: Sequence[int] = ()  # these number its arguments
    inputs_of_padding: Sequence[list[int]] = ()  # of each term that makes padding
    has_mixers: bool = False
    is_step: bool = False  # of decoding, with its sequences packed

    @staticmethod
    def of(analysis: Analysis) -> "Traits":
        terms = {term for mixer in analysis.each_mixer for term in mixer.padding_terms}
        numbered = written_inputs(analysis.module.graph), list(map(inputs_of, terms))
        return Traits(
            padded_work(analysis),
            bool(ambient_state()),
            bool(analysis.learned),
            analysis.is_random,
            bool(analysis.module.meta["eager_calls"]),
            *numbered,
            has_mixers=bool(analysis.mixers),
            is_step=analysis.axes.is_step,
        )


class CompiledGraph:
    _serves_a_library = False  # which may read the pad rows of another call

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], options: Options, explained: bool, origin: Origin
    ) -> None:
        self.padded, self._options, self._stages = module, options, Stages(keep=explained)
        self.graph_break = origin.graph_break
        self._checks_left = options.check
        self._variants: dict[tuple[str, bool], Variant] = {}
        self._padded_for_good: Variant | None = Variant()
        self.analysis: Analysis | None = None
        if origin.must_analyse or may_hold_attention(module):  # most of a broken model's graphs don't
            try:
                with _compat.compiling(), _compat.outside_checkpoints():
                    self.analysis = pipeline.analyse(module, inputs, origin.stored, self._stages.observe)
                self._padded_for_good = None
            except Exception as error:
                self._padded_for_good = failed(error)
        self.traits = (
            Traits.of(self.analysis) if self.analysis else Traits(unlowered_work(module.graph), bool(ambient_state()))
        )

    @functools.cached_property
    def _masks_handed_on(self) -> MasksHandedOn:
        return MasksHandedOn(self.padded)

    @functools.cached_property
    def gains_by_waiting(self) -> bool:
        """Whether more might pack if it were known which rows of the outputs the rest of the call reads."""
        variant = self._variant("zero" if self._options.pad_rows == "zero" else "exact")
        needs = variant.needs
        unpacked = (m for m in needs.analysis.each_mixer if m.output not in needs.packed) if needs else ()
        return variant.packs_less_than_zero or any(mixer.may_narrow(needs.axes) for mixer in unpacked if needs)

    def _variant(self, pad_rows: str, ends_in_padding: bool = False) -> Variant:
        if self._padded_for_good:
            return self._padded_for_good
        if pad_rows == "exact" and self.traits.is_step:  # see `_step_for`
            pad_rows = "auto"
        if (key := (pad_rows, ends_in_padding)) not in self._variants:
            with _compat.compiling():
                if key not in self._variants:
                    self._variants[key] = self._build(*key)
        return self._variants[key]

    def _build(self, pad_rows: str, ends_in_padding: bool) -> Variant:
        assert self.analysis
        return build(self.analysis, pad_rows, ends_in_padding, self._options, self._stages.fork())

    def likely_variants(self) -> Mapping[Any, Variant]:
        """Those that have run, and those that another batch from the same caller may need."""
        if self._padded_for_good:
            return {None: self._padded_for_good}
        with torch.set_grad_enabled(self.traits.trains):
            if self._serves_a_library and self._options.pad_rows == "auto":
                self._variant("auto")
                self._variant("exact")
            if any([variant.kept for variant in self._variants.values()]):
                self._variant("zero")
            for (pad_rows, _), variant in list(self._variants.items()):
                if variant.runs_to_the_end:
                    self._variant(pad_rows, ends_in_padding=True)
        return dict(self._variants)

    def _fitted(self, pad_rows: str, arguments: Sequence[Any]) -> Variant:
        """A recurrence that hands out its state runs through trailing padding, which the other layers needn't."""
        variant = self._variant(pad_rows)
        if variant.runner and variant.runs_to_the_end:
            with contextlib.suppress(Exception), autocast_state({}):  # the run itself will report it
                if not all(mask.keys[:, -1].all() for mask in variant.runner.select(arguments)[1].masks):
                    return self._variant(pad_rows, ends_in_padding=True)
        return variant

    def _variant_for(self, arguments: Sequence[Any], caller: _compat.Caller, call: Call) -> Variant:
        """Only a call's last graph knows that no code of the model's reads its outputs."""
        if self._options.pad_rows != "auto" or call.pad_rows_read:
            return self._fitted("zero" if self._options.pad_rows == "zero" else "exact", arguments)
        if (
            self.graph_break is None
            and caller.reader is None
            and not any_hides_by_position(self.traits.inputs_of_padding, arguments)
        ):
            is_masked = self._variant("auto").kept and caller_masks_outputs(call.is_known_backbone)
            return self._fitted("zero" if is_masked else "auto", arguments)
        if not (variant := self._variant("exact")).packs_less_than_zero:
            return variant
        # A nested frame's graph ends at no break of its own; the call's latest one is the likely cause.
        cause, where = call.last_break or ("a frame further out runs eagerly", caller.reader or "")
        remark = Remark(Reason.GRAPH_BREAK, f"code after a graph break ({cause}) may read pad rows", where)
        findings = tuple(f.blaming(remark) if f.all_rows_needed else f for f in variant.findings)
        return dataclasses.replace(variant, findings=findings)

    def _step_for(self, caller: _compat.Caller, call: Call) -> StepOffer | None:
        """A decode step drops rows only by the caller's word, which covers only the results of a call's last graph."""
        step, is_last = call.offered_step, self.graph_break is None and caller.reader is None
        if not self.traits.has_mixers or call.explaining or self._checks_left > 0:
            return None
        if is_last and self.traits.is_step:
            return step
        if step.live is not None and not step.live.all():
            why = "attention doesn't take its keys straight from a cache" if is_last else "the graph breaks"
            call.remark(Remark(Reason.FINISHED_KEPT, f"finished sequences are still computed, as {why}"))
        return None

    def run(self, arguments: Sequence[Any], caller: _compat.Caller, call: Call) -> Any:
        variant = self._variant_for(arguments, caller, call)
        call.graphs.append(self)
        call.step = call.offered_step and self._step_for(caller, call)
        self._serves_a_library |= call.is_known_backbone
        call.counts["linear_work"] += self.traits.work(arguments)
        call.saw_attention |= bool(variant.findings or variant.refusal)
        for remark, wasteful in variant.remarks:
            self._fall_back(call, remark, wasteful)
        runner, refusal, error, result, selection = variant.runner, variant.refusal, variant.error, None, None
        if runner and any([gpu.is_capturing() for gpu in runner.gpus]):
            runner, refusal = None, _CAPTURED
        check = (
            Check(self.padded, arguments, self.traits.written)
            if runner and self._checks_left > 0 and not self.traits.communicates
            else None
        )
        if call.explaining:
            before = [given.clone() if at in self.traits.written else given for at, given in enumerate(arguments)]
        if runner:
            random_state = RandomState(arguments) if self.traits.is_random else None
            try:
                result, selection = self._run_packed(runner, arguments, in_detail=bool(check) or call.explaining)
            except (UnavailableError, _compat.StopRecomputation):
                raise
            except Refusal as declined:
                if self.traits.communicates and not _refuses_at_once(runner, arguments):
                    raise RuntimeError(f"a sharded call can't start again padded: {declined}") from declined
                refusal = self._cause_of(declined.remark, variant, arguments)
            except Exception as failure:
                if self.traits.communicates:
                    raise
                error = failure
                refusal = Remark(Reason.INTERNAL_ERROR, f"the packed graph failed ({type(error).__name__}: {error})")
            if refusal and random_state:  # the padded graph must draw what the packed one already has
                random_state.restore()
            if error:  # if the inputs are at fault, the padded graph raises the error that the user expects
                result = self.padded(*arguments)
        if check and selection and result is not None:
            self._checks_left -= 1
            if refusal := check.mismatch(self, variant, selection, result, self._options.kernel):
                self._padded_for_good, result, selection = Variant(refusal=refusal), None, None
                check.undo_packed_run()
        if refusal:
            is_wasteful = not refusal.reason.quiet and refusal.reason is not Reason.PAD_ROWS_KEPT
            self._fall_back(call, refusal, is_wasteful, error)
        if result is None:
            result = self.padded(*arguments)
        if isinstance(selection, Tally):
            _count_lean(call, variant, selection)
        elif selection:
            refusal = self._count(call, variant, selection, arguments)
        if self.graph_break or caller.reader:
            self.note_masks(arguments, result)
        if call.explaining:
            results = [*result, *(arguments[at] for at in self.traits.written)]
            call.runs.append(GraphRun(self, variant, refusal, call.attended, selection, before, results))
            call.attended = {}
        return result

    def note_masks(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        if self._options.pad_rows == "auto":
            self._masks_handed_on.note(arguments, results)

    def _cause_of(self, refusal: Remark, variant: Variant, arguments: Sequence[Any]) -> Remark:
        """A row that sees no key, or the last one that could be skipped, may be one that only the default keeps."""
        may_be_kept = refusal.reason in (Reason.HIDDEN_ROW, Reason.NOTHING_TO_SKIP)
        if may_be_kept and variant.kept and (lenient := self._variant("zero").runner):
            with contextlib.suppress(Refusal), autocast_state({}):
                if not lenient.select(arguments)[1].skips_nothing or refusal.reason is Reason.HIDDEN_ROW:
                    return variant.kept
        return refusal

    def _count(self, call: Call, variant: Variant, selection: Selection, arguments: Sequence[Any]) -> Remark | None:
        """Returns why the run doesn't count as packed, if it saved nothing."""
        if selection.skips_nothing:
            has_padding = variant.kept and not all(mask.keys.all() for mask in selection.masks)
            remark = self._cause_of(_NOTHING_TO_SKIP, variant, arguments) if has_padding else _NOTHING_TO_SKIP
            call.remark(remark)
            return remark
        call.packed = True
        for name, count in zip(("padded_tokens", "packed_tokens"), selection.tokens, strict=True):
            call.counts[name] += count
        row_sets = zip(variant.work_per_token, selection.shapes, selection.sizes, strict=True)
        call.counts["skipped_work"] += sum([work * (rows * columns - size) for work, (rows, columns), size in row_sets])
        return None

    def _fall_back(self, call: Call, remark: Remark, wasteful: bool, error: Exception | None = None) -> None:
        if wasteful and self._options.strict:
            raise NotPackedError(str(remark)) from error
        call.remark(remark)

    def _run_packed(self, runner: Runner, arguments: Sequence[Any], in_detail: bool) -> tuple[Any, Any]:
        """With `in_detail`, the second result is a `Selection` even if the call was planned on the device."""
        if _compat.in_forward_mode():
            raise Refusal(Reason.GRADIENTS, "packed attention has no forward-mode derivative")
        if self.traits.written and any_overlap(arguments, self.traits.written, whole_storages=self.traits.trains):
            raise Refusal(Reason.UNSUPPORTED_GRAPH, "an input that is written to shares memory with another")
        is_plain = not (self.traits.under_autocast or in_detail or running.is_warming_up())
        if is_plain and torch.is_grad_enabled() == self.traits.trains:
            return runner(arguments)
        with torch.set_grad_enabled(self.traits.trains), autocast_state({}):
            if running.is_warming_up():
                runner.warm_up(arguments)
            return runner.call_in_detail(arguments) if in_detail else runner(arguments)


def _refuses_at_once(runner: Runner, arguments: Sequence[Any]) -> bool:
    try:
        runner.select(arguments)
    except Refusal:
        return True
    return False


def _count_lean(call: Call, variant: Variant, tally: Tally) -> None:
    padded = tally.rows * tally.columns
    if tally.tokens in (None, padded):
        call.remark(_NOTHING_TO_SKIP if tally.tokens else _TOO_SMALL)
        return
    call.packed = True
    call.counts["padded_tokens"] += padded
    call.counts["packed_tokens"] += tally.tokens or 0
    call.counts["skipped_work"] += variant.work_per_token[tally.space] * (padded - tally.size)
