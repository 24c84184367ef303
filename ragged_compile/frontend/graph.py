"""One of Dynamo's graphs, which chooses on each call between a packed variant and the padded original."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.autocast import autocast_state
from ragged_compile.core.options import Options
from ragged_compile.core.random_state import RandomState
from ragged_compile.core.remarks import LateReadError, Reason, Refusal, Remark, UnavailableError
from ragged_compile.frontend.accounting import account_for
from ragged_compile.frontend.calls import ModelCall, call_behind
from ragged_compile.frontend.checking.check import Check
from ragged_compile.frontend.handover import Handover
from ragged_compile.frontend.stages import Stages
from ragged_compile.frontend.traits import Traits
from ragged_compile.frontend.variant import GraphRun, Variant, build, failed
from ragged_compile.integrations.transformers.models import passes_result_through
from ragged_compile.ops.attention import ATTENDED
from ragged_compile.ops.caches import any_overlap
from ragged_compile.ops.decode.rooms import ACCEPTED, StepOffer
from ragged_compile.ops.select import Selection
from ragged_compile.partial.arguments import Arguments
from ragged_compile.partial.probe import can_hand_out_partials
from ragged_compile.partial.tensor import make_plain
from ragged_compile.partial.weights import before_changing
from ragged_compile.passes import pipeline
from ragged_compile.passes.lower.checkpoints import use_eager_checkpoints
from ragged_compile.passes.lower.dropout import use_positional_dropout
from ragged_compile.passes.lower.trace import may_hold_attention
from ragged_compile.passes.lower.untraced import call_wrappers_themselves
from ragged_compile.passes.needs.analysis import Analysis, Surroundings
from ragged_compile.passes.needs.outputs import Policy
from ragged_compile.runtime.runner import Runner

_CAPTURED = Remark(Reason.CAPTURED, "the call is inside a CUDA graph capture, which would freeze this batch's layout")
_ONE_COLUMN = Remark(Reason.ONE_COLUMN, "there is one query in a sequence, over a cache that lacks its padding")
ALL_ROWS_NEEDED = Remark(Reason.ALL_ROWS_NEEDED, "every row of an output is needed")


class _WrongGuess(Exception):
    """The extra rows that `Policy.AUTO` computes, in case the caller reads them, have kept this call from packing."""


class CompiledGraph:
    """A traced graph and its analysis. Each packed variant is built when a call first needs it."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], options: Options, explained: bool, around: Surroundings
    ) -> None:
        self.padded, self._options, self._stages = module, options, Stages(keep=explained)
        self.graph_break = around.graph_break
        self._checks_left, self._policy = options.check, Policy(options.pad_rows)
        self._variants: dict[tuple[Policy, bool], Variant] = {}
        self._padded_for_good: Variant | None = Variant()
        self._has_run_packed = False
        self.analysis: Analysis | None = None
        is_worth_analysing = may_hold_attention(module)
        use_positional_dropout(module)
        use_eager_checkpoints(module)
        call_wrappers_themselves(module)
        if is_worth_analysing:  # In a model with graph breaks, most graphs hold no attention.
            try:
                with _compat.compiling(), _compat.outside_checkpoints():
                    self.analysis = pipeline.analyse(module, inputs, around, self._stages.observe)
                self._padded_for_good = None
            except Exception as error:
                self._padded_for_good = failed(error)
        self.traits = Traits.of(self.analysis, around) if self.analysis else Traits.of_unlowered(module.graph, around)

    @functools.cached_property
    def _handover(self) -> Handover:
        return Handover(self.padded, self.traits)

    # These methods choose a variant.

    def _variant(self, policy: Policy, ends_in_padding: bool = False) -> Variant:
        """Returns the variant for a policy, and builds it on first use."""
        if self._padded_for_good:
            return self._padded_for_good
        # A decode step drops only the sequences that the caller's offer calls finished, so one variant serves these
        # policies.
        if self.traits.is_step and policy is not Policy.ZERO:
            policy = Policy.AUTO
        if (key := (policy, ends_in_padding)) not in self._variants:
            with _compat.compiling(), running.compiling():
                if key not in self._variants:
                    self._variants[key] = self._build(*key)
        return self._variants[key]

    def _build(self, policy: Policy, ends_in_padding: bool) -> Variant:
        assert self.analysis
        return build(self.analysis, policy, ends_in_padding, self._options, self._stages.fork())

    @property
    def variant_count(self) -> int:
        return len(self._variants)

    @property
    def has_given_up(self) -> bool:
        """Whether it runs padded because of what a call found, which needn't hold in another process."""
        return bool(self.analysis and self._padded_for_good)

    def likely_variants(self) -> Mapping[Any, Variant]:
        """Returns the variants that have run, and builds those that another batch from the same caller may need."""
        if self._padded_for_good:
            return {None: self._padded_for_good}
        with torch.set_grad_enabled(self.traits.trains):
            if any([variant.guesses for variant in self._variants.values()]):
                self._variant(Policy.BARE)
            for (policy, _), variant in list(self._variants.items()):
                if variant.runs_to_the_end:
                    self._variant(policy, ends_in_padding=True)
        return dict(self._variants)

    def _fitted(self, policy: Policy, arguments: Sequence[Any]) -> Variant:
        """Returns the policy's variant that suits this batch.

        A recurrence that hands out its final state must run through any trailing padding, which the other layers
        needn't do. So a batch that ends in padding has a variant of its own.
        """
        variant = self._variant(policy)
        if variant.runs_to_the_end and (selection := _selection_of(variant, arguments)):  # noqa: SIM102
            if not all(mask.keys[:, -1].all() for mask in selection.masks):
                return self._variant(policy, ends_in_padding=True)
        return variant

    def _policy_for(self, call: ModelCall, is_last: bool) -> Policy:
        if not self._policy.is_partial:
            return self._policy
        if not can_hand_out_partials():
            return Policy.EXACT
        return Policy.MASKED if call.promises.masks_its_caches and is_last and self.traits.written else self._policy

    def _accepted_offer(self, call: ModelCall, is_last: bool) -> StepOffer | None:
        """Returns the caller's offer if this graph may take it. The offer speaks only of a call's last graph."""
        step = call.promises.step
        if not (step and self.traits.has_mixers) or call.explaining or self._checks_left > 0:
            return None
        if is_last and self.traits.is_step:
            return step
        if step.live is not None and not step.live.all():
            why = "attention doesn't take its keys straight from a cache" if is_last else "the graph breaks"
            call.remark(Remark(Reason.FINISHED_KEPT, f"finished sequences are still computed, as {why}"))
        return None

    def _expects_a_read(self, variant: Variant) -> bool:
        """Tells whether the caller is likely to read the rows that this variant leaves out.

        Inside a checkpoint the answer is always no, since the recomputation must go the way that the forward went.
        """
        omits = variant.runner and variant.runner.program.selector.boundary.omitted
        return bool(omits) and not _compat.has_saved_tensor_hooks() and self._handover.habit.expects_a_read()

    # These methods run the graph.

    def run(self, *given: Any) -> Sequence[Any]:
        """Runs the graph on one call's arguments. Dynamo's bytecode calls this."""
        traits, caller = self.traits, _compat.find_caller(passes_result_through)
        is_last = self.graph_break is None and caller.reader is None
        with (
            call_behind(caller, is_last, self._options.strict) as call,
            running.setting(ACCEPTED, self._accepted_offer(call, is_last)),
        ):
            call.graphs.append(self)
            call.may_start_again = not traits.communicates
            call.counts["linear_work"] += traits.work(given)
            for at in traits.plain_inputs:
                make_plain(given[at])
            if traits.written:
                before_changing([given[at] for at in traits.written], "before a later call wrote to what it rests on")
            arguments, policy = Arguments(given, traits.partial_inputs), self._policy_for(call, is_last)
            variant = self._fitted(policy, arguments.drafts)
            try:
                run = self._run_whole if self._expects_a_read(variant) else self._run_variant
                results = run(variant, arguments, call)
            except _WrongGuess:
                self._policy = Policy.BARE
                results = self._run_variant(self._fitted(Policy.BARE, arguments.drafts), arguments, call)
            for at in traits.plain_outputs if policy.is_partial else range(len(results) if arguments.partial else 0):
                make_plain(results[at])
            return results

    def _run_whole(self, packed: Variant, arguments: Arguments, call: ModelCall) -> Sequence[Any]:
        """Computes every row, for a caller that reads the padding. The outputs are watched, in case it stops."""
        arguments.finish()
        if selection := _selection_of(packed, arguments.drafts):
            arguments.read([*selection.selector.boundary.needed_whole, *arguments.lacking(selection)])
        else:
            arguments.read(arguments.partial)
        whole = Arguments(arguments.drafts, ())
        results = self._run_variant(self._fitted(Policy.EXACT, whole.drafts), whole, call)
        return self._handover.watched(results, selection, arguments, call) if selection else results

    def _run_variant(self, variant: Variant, arguments: Arguments, call: ModelCall) -> Sequence[Any]:
        """Runs the variant packed if it can, and else the padded graph, op by op on the arguments as they came."""
        call.saw_attention |= bool(variant.findings or variant.refusal)
        for remark, is_wasteful in variant.remarks:
            call.fall_back(remark, is_wasteful and self._options.strict)
        runner, refusal = _runner_for(variant, arguments)
        run, error = GraphRun(self, variant, refusal, arguments.given), variant.error
        if self.traits.written and (call.explaining or (runner and runner.program.selector.boundary.omitted)):
            run.arguments = [x.clone() if at in self.traits.written else x for at, x in enumerate(arguments.given)]
        if runner:
            check = self._check_for(arguments)
            run.random_state = RandomState(arguments.drafts) if self.traits.is_random else None
            try:
                admit = self._admission(runner, variant, arguments)
                with self._modes_of_the_trace(run, call):
                    if running.is_warming_up() and runner.graphs:
                        runner.graphs.warm_up(arguments.drafts, self.traits.most_tokens)
                    run_packed = runner.call_in_detail if check or call.explaining else runner
                    run.outcome = run_packed(arguments.drafts, admit)
            except Exception as failure:
                if run.random_state:  # The padded run must draw the numbers that this one has already drawn.
                    run.random_state.restore()
                run.refusal, error = self._refusal_for(failure, variant, arguments)
            if check and run.outcome:
                self._apply_check(check, run)
        if run.outcome:
            self._has_run_packed = True
            results = self._handover.partial(run, account_for(run, call), arguments, call)
        else:
            results = self._run_padded(run, arguments, call, error)
        if call.explaining:
            drafts, partial = arguments.drafts, arguments.partial
            run.arguments = [drafts[at] if at in partial else x for at, x in enumerate(run.arguments)]
            written = (arguments.given[at] for at in self.traits.written)
            run.results = [*(run.outcome.outputs if run.outcome else results), *written]
            call.runs.append(run)
        return results

    def _run_padded(self, run: GraphRun, arguments: Arguments, call: ModelCall, error: Exception | None) -> Any:
        """Runs Dynamo's own graph, and reports why."""
        # If bad inputs made a packed run fail, the padded graph raises the error that eager would. So it goes first.
        results = self.padded(*arguments.given) if error and run.variant.runner else None
        if run.refusal:
            call.fall_back(run.refusal, self._options.strict and not run.refusal.reason.quiet, error)
        return self.padded(*arguments.given) if results is None else results

    def _admission(self, runner: Runner, variant: Variant, arguments: Arguments) -> Callable[[Selection], None] | None:
        """Refuses a call that can't run packed. For partial arguments, it returns the check that needs the rows."""
        if _compat.in_forward_mode():
            raise Refusal(Reason.GRADIENTS, "packed attention has no forward-mode derivative")
        written = self.traits.written
        if written and any_overlap(arguments.drafts, written, whole_storages=self.traits.trains):
            raise Refusal(Reason.UNSUPPORTED_GRAPH, "an input that is written to shares memory with another")
        if not arguments.partial:
            return None
        arguments.read(runner.program.selector.boundary.needed_whole)
        return functools.partial(_admit, variant, arguments)

    def _modes_of_the_trace(self, run: GraphRun, call: ModelCall) -> contextlib.ExitStack:
        """Enters the modes that a program needs. Its casts are explicit, so it runs with autocast off."""
        modes = contextlib.ExitStack()
        if torch.is_grad_enabled() != self.traits.trains:
            modes.enter_context(torch.set_grad_enabled(self.traits.trains))
        if self.traits.under_autocast:
            modes.enter_context(autocast_state({}))
        if call.explaining:
            modes.enter_context(running.setting(ATTENDED, run.attended))
        return modes

    def _apply_check(self, check: Check, run: GraphRun) -> None:
        """Compares a packed run with the padded graph. If they differ, the graph runs padded from this call on."""
        self._checks_left -= 1
        if mismatch := check.mismatch(run, self._options.kernel):
            self._padded_for_good, run.refusal, run.outcome = Variant(refusal=mismatch), mismatch, None
            check.undo_packed_run()

    def _check_for(self, arguments: Arguments) -> Check | None:
        """Returns a `Check` if the option `check` covers this call.

        A graph that talks to other ranks can't run twice.
        """
        if self._checks_left <= 0 or self.traits.communicates:
            return None
        with running.unrecorded():
            arguments.finish()
        return Check(self.padded, arguments.drafts, self.traits.written)

    def _refusal_for(
        self, failure: Exception, variant: Variant, arguments: Arguments
    ) -> tuple[Remark, Exception | None]:
        """Returns why the call runs padded after this failure, and the failure itself if it was an unexpected error.

        It raises if the call must not start again padded.
        """
        if isinstance(failure, UnavailableError | LateReadError | _WrongGuess | Warning | _compat.StopRecomputation):
            raise failure
        if not isinstance(failure, Refusal):
            if self.traits.communicates:
                raise failure
            detail = f"the packed graph failed ({type(failure).__name__}: {failure})"
            return Remark(Reason.INTERNAL_ERROR, detail), failure
        if self.traits.communicates and _selection_of(variant, arguments.drafts):
            raise RuntimeError(f"a sharded call can't start again padded: {failure}") from failure
        if failure.remark.reason is Reason.NO_KERNEL and not self._has_run_packed:  # Later calls needn't try.
            self._padded_for_good = Variant(refusal=failure.remark)
        if failure.remark.reason in (Reason.HIDDEN_ROW, Reason.LARGE_SCORES) and variant.guesses:
            raise _WrongGuess from failure
        return ALL_ROWS_NEEDED if variant.policy is Policy.QUERIES else failure.remark, None


def _runner_for(variant: Variant, arguments: Arguments) -> tuple[Runner | None, Remark | None]:
    """Returns the variant's runner if it may serve this call, or else the reason for running padded."""
    if (runner := variant.runner) and any([gpu.is_capturing() for gpu in runner.gpus]):
        return None, _CAPTURED
    if runner and arguments.partial and runner.program.selector.decodes:
        return None, _ONE_COLUMN
    return runner, variant.refusal


def _admit(variant: Variant, arguments: Arguments, selection: Selection) -> None:
    """Finishes the arguments that lack a row which the call needs."""
    if (lacking := arguments.lacking(selection)) and variant.guesses:
        raise _WrongGuess
    arguments.read(lacking)


def _selection_of(variant: Variant, arguments: Sequence[Any]) -> Selection | None:
    """Finds the rows that the variant would run, and leaves the random state as it was.

    Returns None if the variant has no runner or its selection fails. The run itself will then report why.
    """
    with contextlib.suppress(Exception), torch.no_grad(), autocast_state({}), RandomState(arguments):
        return variant.runner.bound.select(arguments)[1] if variant.runner else None
    return None
