"""The one way into a compiled call. A module's `forward`, a decorated function and a backbone all lead here."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import threading
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile.core import availability, running
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import NotPackedError, Reason, Remark, first_line
from ragged_compile.core.stand_in import StandIn
from ragged_compile.core.stats import Ledger
from ragged_compile.frontend import held_checks
from ragged_compile.frontend.backend import Backend
from ragged_compile.frontend.calls import NO_ATTENTION, RECOMPILE_LIMIT, ModelCall
from ragged_compile.frontend.function_copies import Function, FunctionCopies, models_of
from ragged_compile.frontend.handover import name_outputs
from ragged_compile.frontend.layouts import share_memory_again, with_plain_layouts, write_back
from ragged_compile.frontend.preparation import prepare_torch, replaced_function
from ragged_compile.frontend.rare_calls import DEFERRED, RareCalls
from ragged_compile.frontend.repeats import Repeats
from ragged_compile.frontend.saving.background import Background, kind_of
from ragged_compile.frontend.saving.store import Store
from ragged_compile.integrations.callers import caller_masks_in_numpy
from ragged_compile.integrations.distributed import Distribution
from ragged_compile.integrations.quantizers import SETTLING, unsettled_layers
from ragged_compile.integrations.transformers.generate import after_generating, prepare_call
from ragged_compile.integrations.transformers.hooks import models_behind, traceable_hooks
from ragged_compile.integrations.transformers.problem_type import filled_in, unset_classifier
from ragged_compile.kernels import registry
from ragged_compile.kernels.cpu import build
from ragged_compile.partial.tensor import Partial

_REPLICAS = Remark(Reason.DATA_PARALLEL, "nn.DataParallel's replicas run uncompiled")
_AFTER_A_BREAK = Remark(Reason.NOT_SAVED, "code after a graph break can't compile in the background")
_NO_LOCK = contextlib.nullcontext()


def _why_plain(args: Any, kwargs: Any) -> Remark | None:
    """Finds a reason to keep this call from Dynamo, which would raise, give up for good, or compute wrongly."""
    if _compat.is_being_traced((*args, *kwargs.values())):
        return Remark(Reason.TRACED, "the call is being traced")
    if _compat.in_transform():
        return Remark(Reason.TRANSFORMED, "the call is inside a torch.func transform or a dispatch mode")
    if _compat.in_forward_mode():
        return Remark(Reason.GRADIENTS, "packed attention has no forward-mode derivative")
    return replaced_function()


class Entry:
    """What is called in place of `original`. It runs that under Dynamo with our backend, and records each call."""

    is_enabled = True  # After `restore`, another library's wrapper may still hold this and call it.

    def __init__(
        self,
        original: Function,
        store: Store,
        ledger: Ledger,
        observe: Callable[[ModelCall], None] | None = None,
        keeps_stages: bool = False,
    ) -> None:
        """A tool gives `observe`, which is shown each call when it has ended."""
        self._original, self.store, self.options = original, store, store.options
        self.ledger, self._observe = ledger, observe
        owner = getattr(original, "__self__", None)
        is_its_classs = inspect.ismethod(original) and original.__func__ is getattr(type(owner), "forward", None)
        self._owner = owner if is_its_classs else None
        self.context = _compat.optimizer(Backend(self.options, keeps_stages), self._on_trouble, self._on_miss)
        self._copies, self._distribution = FunctionCopies(self.context), Distribution(lambda: models_of(self.function))
        self._first_call: contextlib.AbstractContextManager[Any] = threading.RLock()
        self._why_no_graph, self._background = NO_ATTENTION, None
        self._rare_calls, self._repeats = RareCalls(), Repeats()
        self._settled: set[int] = set()
        if self.options.background and availability.is_on(_compat.features.SAVING):
            self._background = Background(store, lambda: functools.partial(_compile_alone, self.function, self.options))

    @property
    def original(self) -> Function:
        """What this stands for now. A module's class may have been swapped or patched since `compile`."""
        return self._original if self._owner is None else type(self._owner).forward.__get__(self._owner)

    @property
    def function(self) -> Function:
        """What Dynamo is given. If the original was itself compiled, this is what lies behind it."""
        return uncompiled(self.original)

    @functools.cached_property
    def library_models(self) -> list[nn.Module]:
        """The transformers models that it runs. They are found late, as a deep copy's module starts out empty."""
        return models_behind(self._original)

    def ledger_for(self, args: tuple[Any, ...]) -> Ledger | None:
        """Returns the ledger that a call counts in, or None if the call is to run uncompiled."""
        return self.ledger if self.is_enabled else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # An outer compile takes the whole model, so it is given the original.
        if torch.compiler.is_dynamo_compiling() or (ledger := self.ledger_for(args)) is None:
            return self.original(*args, **kwargs)
        with ModelCall(ledger, self.context, explaining=self._observe is not None) as call:
            if remark := _why_plain(args, kwargs):
                call.fall_back(remark, self.options.strict and not remark.reason.quiet)
                result = self.function(*args, **kwargs)
            else:
                kwargs, call.promises = prepare_call(function := self.function, self.options, call.ledger, kwargs)
                _compat.note_calling_thread()
                self._repeats.calls += 1
                args, kwargs, copies = with_plain_layouts(args, kwargs)
                call.arguments, call.may_wait = (args, kwargs), not self._background or running.is_warming_up()
                # Threads take turns at the first call, or each would compile a graph of its own.
                turn = self._first_call if call.may_wait else _NO_LOCK
                classifier = "labels" in kwargs and unset_classifier(self.library_models, function)
                settings = filled_in(classifier, kwargs["labels"]) if classifier else _NO_LOCK
                start = time.perf_counter()
                try:
                    with turn, settings, traceable_hooks(self.library_models), self._distribution.traceable():
                        compiled = self._copies.compiled(function, args)
                        result = held_checks.quicker(compiled, call)(*args, **kwargs)
                        held_checks.note_step(compiled, call)
                except Exception:
                    self._note_error(call)
                    raise
                finally:
                    write_back(copies)
                if copies:
                    share_memory_again(result, copies)
                self._first_call = _NO_LOCK if call.may_wait else self._first_call
                if call.progress or call.is_deferred or self.store.prospects.is_open:
                    self._learn_from(call, time.perf_counter() - start)
                if not call.saw_attention:
                    call.fall_back(self._why_no_graph, self.options.strict)
        if self._observe:
            self._observe(call)
        return self._handed_over(result, call) if call.has_partial_outputs else result

    def _learn_from(self, call: ModelCall, seconds: float) -> None:
        """Notes how a call has spent its time, and caches what it has compiled."""
        if call.is_deferred:
            self._rare_calls.eager_seconds += seconds
        elif not (call.explaining or running.is_warming_up()):
            self.store.prospects.note(call, seconds - (call.progress.seconds if call.progress else 0))
            after_generating(self.store.prospects.judge, call.ledger)
        if call.progress:
            self._rare_calls.has_met_random_ops |= any(graph.traits.is_random for graph in call.graphs)
            self.store.update_cache()

    def _note_error(self, call: ModelCall) -> None:
        """Forgets the compile failures that a call caused, as they came from its own bad inputs."""
        _compat.blame_the_input(self.context)
        if self._background and not call.may_wait:
            self._background.note_error(call.arguments)
        if call.remarks.get(Reason.INTERNAL_ERROR) is self._why_no_graph:
            del call.remarks[Reason.INTERNAL_ERROR]
            self._why_no_graph = NO_ATTENTION

    def _handed_over(self, result: Any, call: ModelCall) -> Any:
        """Names a result's partial tensors, and unwraps them for a caller that is trusted to mask their padding."""
        if call.has_new_labels:
            name_outputs(result)
        if caller_masks_in_numpy() and not any(_compat.hook_tables(self.library_models[:1])):
            return _compat.tree_map_only(Partial, lambda x: x.unchecked, result)
        return result

    # Dynamo calls these two.

    def _on_miss(self, miss: _compat.Miss) -> Any:
        """Finds code for a frame that has none. Only the function's own frame is ever saved or loaded."""
        call, is_own = running.active_call(), id(miss.code) in self._copies.codes
        if not is_own and miss.is_passed_over:
            return miss.compile()
        if not isinstance(call, ModelCall):
            return self._compiled(miss, None)
        adopted = self.store.adopt(miss) if is_own else None
        if self._background and not call.may_wait:
            if not adopted:
                return self._eagerly(miss, call, self._background.submit(call.arguments) if is_own else _AFTER_A_BREAK)
            self._background.note_success(call.arguments)
        if is_own and self._defers(call, has_a_graph=bool(adopted)) and not adopted:
            call.is_deferred = True
            return self._eagerly(miss, call, DEFERRED)
        if adopted:
            return adopted
        if not is_own and self._repeats.is_pointless(miss) and not call.explaining:
            return miss.pass_over()
        if why := self._repeats.why_no_more(miss, kind := kind_of(call.arguments)):
            return self._eagerly(miss, call, why)
        if is_own and (layers := unsettled_layers(self._models(call)) - self._settled):
            self._settled |= layers  # A layer that this call doesn't reach must not hold up the next.
            return self._eagerly(miss, call, SETTLING)
        call.traced.clear()
        found = self._compiled(miss, call if is_own else None)
        self._repeats.note(miss, kind, call.traced)
        return found

    def _defers(self, call: ModelCall, has_a_graph: bool) -> bool:
        wants_a_graph = has_a_graph or call.explaining or self.options.check or running.is_warming_up()
        trains = any(part.training for model in self._models(call) for part in model.modules())
        budget = 0 if wants_a_graph else self.store.longest_compile
        return self._rare_calls.defers(call.arguments, budget, trains, self.store.prospects.are_poor)

    def _models(self, call: ModelCall) -> list[nn.Module]:
        given = (x for x in (*call.arguments[0], *call.arguments[1].values()) if isinstance(x, nn.Module))
        return [*models_of(self.function), *given]

    @staticmethod
    def _eagerly(miss: _compat.Miss, call: ModelCall, why: Remark) -> Any:
        call.remark(why)
        call.saw_attention = True
        return miss.run_eagerly()

    def _compiled(self, miss: _compat.Miss, own_call: ModelCall | None) -> Any:
        """Has a frame compiled. `own_call` is given if it is the function's own frame, which may be in the cache."""
        if not own_call:
            prepare_torch()
            return miss.compile()
        if self.options.compiler != "eager" and not torch.cuda.is_available():
            build.start_in_background(needs_inductor=torch.is_grad_enabled() or self.options.compiler == "inductor")
        models = self._models(own_call)
        own_call.subject = type(models[0]).__name__ if models else getattr(self.function, "__name__", "the model")
        with running.compiling():
            return self.store.find_or_compile(miss, models, prepare_torch)

    def _on_trouble(self, error: Exception | None) -> None:
        """Records why a frame runs eagerly: Dynamo's own error, or else the recompile limit."""
        self._why_no_graph = RECOMPILE_LIMIT
        if error:
            detail = f"Dynamo failed on a frame ({first_line(error)}), so it runs eagerly"
            self._why_no_graph = Remark(Reason.INTERNAL_ERROR, detail)
        running.report(self._why_no_graph)

    # A `StandIn` calls these three when its module is copied.

    def for_twin(self, twin: nn.Module) -> "Entry":
        """Returns an entry for a shallow copy of the module."""
        return Entry(twin.forward, self.store, self.ledger)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Entry":
        return Entry(*copy.deepcopy((self.original, self.store, self.ledger), memo))

    def on_replica(self) -> None:
        """Reports that `nn.DataParallel` has made a replica, which runs uncompiled."""
        if self.options.strict:
            raise NotPackedError(str(_REPLICAS))
        with running.Call(self.ledger) as call:
            call.remark(_REPLICAS)


def _compile_alone(function: Function, options: Options, args: Any, kwargs: Any) -> Store:
    """Compiles for one call, in a background process. Live traffic would spoil its timings, so it takes none."""
    store = Store(dataclasses.replace(options, background=False, strict=False))
    registry.FIXED_ORDER = True
    for buffer in (x for model in models_of(function) for x in model.buffers() if x.is_cpu and x.is_shared()):
        buffer.data = buffer.detach().clone()  # A write to shared memory would otherwise be made twice.
    Entry(function, store, Ledger())(*args, **kwargs)
    if store.has_dropout:
        raise _compat.Unportable("it has dropout, whose masks for one seed would change when the graph arrived")
    return store


def entry_behind(function: Any) -> Entry | None:
    """Returns the entry that a compiled `forward` or a decorated function calls."""
    if isinstance(function, StandIn):
        function = function.replacement
    function = getattr(function, "__func__", function)
    # `functools.wraps` copies attributes to another decorator's wrapper, so the mark names its own function.
    marked, entry = getattr(function, "__dict__", {}).get("_ragged", (None, None))
    return function if isinstance(function, Entry) else entry if marked is function else None


def uncompiled(function: Any) -> Function:
    """Returns what a function or a `forward` was before we, or `torch.compile`, compiled it."""
    if entry := entry_behind(function):
        return types.MethodType(entry.function, function.__self__) if inspect.ismethod(function) else entry.function
    inner = _compat.before_torch_compile(function)
    return uncompiled(inner) if isinstance(inner, StandIn) and entry_behind(inner) else inner


def compiled_stand_in(module: nn.Module) -> StandIn | None:
    """Returns the stand-in over a module's `forward`, if that leads to an entry."""
    found = StandIn.find(module, "forward")
    return found if entry_behind(found) else None
