"""What `ragged_compile.compile` puts in place of a function or a module's `forward`."""

import copy
import dataclasses
import functools
import inspect
import itertools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile.core import availability, running, stats
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import NotPackedError, Reason, Remark, first_line
from ragged_compile.core.running import Call
from ragged_compile.core.stand_in import StandIn
from ragged_compile.core.stats import Ledger
from ragged_compile.frontend import backend
from ragged_compile.frontend.handover import name_outputs
from ragged_compile.frontend.hook_sets import HookSets, models_of
from ragged_compile.frontend.layouts import with_plain_layouts, write_back
from ragged_compile.frontend.preparation import prepare_torch
from ragged_compile.frontend.replaced_functions import replaced_function
from ragged_compile.frontend.saving.background import Background
from ragged_compile.frontend.saving.store import Store
from ragged_compile.integrations.callers import caller_masks_in_numpy
from ragged_compile.integrations.distributed import Distribution
from ragged_compile.integrations.transformers_generate import prepare_call
from ragged_compile.integrations.transformers_hooks import models_behind, traceable_hooks
from ragged_compile.kernels import registry
from ragged_compile.kernels.cpp import build
from ragged_compile.partial.tensor import Partial

_REPLICAS = Remark(Reason.DATA_PARALLEL, "nn.DataParallel's replicas run uncompiled")
_AFTER_A_BREAK = Remark(Reason.NOT_SAVED, "code after a graph break can't compile in the background")
_epochs = itertools.count(1)


def _private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo caches, and counts recompiles, per code object. With its own, a model can't use up another's."""
    if inspect.isroutine(function) and hasattr(function, "__code__") and _compat.is_skipped(function.__code__):
        function = _compat.tail_call(function)  # or Dynamo would wrap it in a frame that all models share
    if inspect.ismethod(function) and inspect.isfunction(function.__func__):
        return types.MethodType(_private_copy(function.__func__), function.__self__)
    if not inspect.isfunction(function):
        function = _compat.tail_call(function)
    code = function.__code__.replace()
    clone = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _why_plain(args: Any, kwargs: Any) -> Remark | None:
    """Dynamo would raise on such a call, or give up on the function for good."""
    if _compat.is_being_traced((*args, *kwargs.values())):
        return Remark(Reason.TRACED, "the call is being traced")
    if _compat.in_transform():
        return Remark(Reason.TRANSFORMED, "the call is inside a torch.func transform or a dispatch mode")
    if _compat.in_forward_mode():
        return Remark(Reason.GRADIENTS, "packed attention has no forward-mode derivative")
    return None


class Entry:
    """Runs `original` under Dynamo with our backend, and keeps the books of each call."""

    def __init__(
        self, original: Callable[..., Any], options: Options, explained: bool = False, store: Store | None = None
    ) -> None:
        self.original, self.options = original, options
        self.ledger = Ledger(stats.PROCESS)
        self.store, self._own_codes = store or Store(options), set[int]()
        job = functools.partial(_compile_alone, original, options)
        in_background = options.background and availability.is_on(_compat.features.SAVING)
        self._background = Background(self.store, job) if in_background else None
        self._why_no_graph = backend.NO_ATTENTION
        self._distribution = Distribution(functools.partial(models_of, original))
        self._start_afresh(backend.Backend(options, explained))

    def _start_afresh(self, compiler: backend.Backend) -> None:
        self._backend, self.context = compiler, _compat.optimizer(compiler, self._on_trouble, self._on_miss)
        self._copies = HookSets(self.original, self._compiled_copy)
        self._assumed: _compat.Reads = {}  # Dynamo has no guard on these, though a process can change them.
        self._first_call: threading.RLock | None = threading.RLock()

    def _compile(self, compile_frame: Callable[[], Any]) -> Any:
        prepare_torch()
        with _compat.tracing_alone(), _compat.features.SAVING.optional(_compat.recording_reads) as reads:
            result = compile_frame()
        self._assumed = self._assumed | _compat.changeable(reads or {})  # type: ignore[arg-type]
        return result

    @functools.cached_property
    def library_models(self) -> list[nn.Module]:
        return models_behind(self.original)  # not at once: a deep copy's module isn't filled in yet

    def _compiled_copy(self) -> Callable[..., Any]:
        function = _private_copy(self.original)
        self._own_codes.add(id(function.__code__))
        return self.context(function)

    def _on_miss(self, miss: _compat.Miss) -> Any:
        """Only the function's own frame is ever saved or loaded. Those after a graph break are left to Dynamo."""
        call, is_own = running.active_call(), id(miss.code) in self._own_codes
        arguments = call and call.arguments
        if is_own and (adopted := self.store.adopt(miss, self._assumed)):
            if self._background and arguments:
                self._background.note_success(arguments)
            return adopted
        if call and self._background and arguments:
            if is_own:
                call.remark(self._background.submit(arguments))
            elif not _compat.is_skipped(miss.code):
                call.remark(_AFTER_A_BREAK)
            else:
                return self._compile(miss.compile)
            call.saw_attention = True
            return miss.run_eagerly()
        if not is_own:
            return self._compile(miss.compile)
        if self.options.compiler != "eager" and not torch.cuda.is_available():
            build.start_in_background()
        return self._compile(functools.partial(self.store.compile, miss))

    def _on_trouble(self, error: Exception | None) -> None:
        self._why_no_graph = backend.RECOMPILE_LIMIT
        if error:
            detail = f"Dynamo failed on a frame ({first_line(error)}), so it runs eagerly"
            self._why_no_graph = Remark(Reason.INTERNAL_ERROR, detail)
        running.report(self._why_no_graph)

    def run(self, call: Call, args: Any, kwargs: Any) -> Any:
        if remark := _why_plain(args, kwargs) or replaced_function():
            with call:
                if self.options.strict and not remark.reason.quiet:
                    raise NotPackedError(str(remark))
                call.remark(remark)
                return self.original(*args, **kwargs)
        if any([read.fact() != fact for read, fact in list(self._assumed.items())]):
            self._start_afresh(dataclasses.replace(self._backend, epoch=next(_epochs)))
            call.context = self.context
        kwargs = prepare_call(call, self.original, self.options, kwargs)
        _compat.note_calling_thread()
        args, kwargs, copies = with_plain_layouts(args, kwargs)
        call.arguments = (args, kwargs) if self._background and not running.is_warming_up() else None
        with call, traceable_hooks(self.library_models), self._distribution.traceable():
            try:
                result = self._call(args, kwargs)
            except Exception:
                if self._background and call.arguments:
                    self._background.note_error(call.arguments)
                if call.remarks.get(Reason.INTERNAL_ERROR) is self._why_no_graph:  # Dynamo failed as the model does
                    del call.remarks[Reason.INTERNAL_ERROR]
                    self._why_no_graph = backend.NO_ATTENTION
                raise
            finally:
                write_back(copies)
            backend.note_missing_attention(call, self.options, self._why_no_graph)
        return self._handed_over(result, call) if call.has_partial_outputs else result

    def _handed_over(self, result: Any, call: Call) -> Any:
        if call.has_new_labels:
            name_outputs(result)
        if caller_masks_in_numpy() and not any(_compat.hook_tables(self.library_models[:1])):
            return _compat.tree_map_only(Partial, lambda x: x.unchecked, result)
        return result

    def _call(self, args: Any, kwargs: Any) -> Any:
        if (lock := self._first_call) is None or running.is_hurried():
            return self._copies.compiled(args)(*args, **kwargs)
        with lock:  # or each waiting thread would compile a graph of its own
            result = self._copies.compiled(args)(*args, **kwargs)
        self._first_call = None
        return result


def _compile_alone(original: Callable[..., Any], options: Options, args: Any, kwargs: Any) -> Store:
    """In a process of its own, whose timings of kernels would be spoiled by the traffic."""
    entry = Entry(original, dataclasses.replace(options, background=False, strict=False))
    registry.FIXED_ORDER = True
    for buffer in (x for model in models_of(original) for x in model.buffers() if x.is_cpu and x.is_shared()):
        buffer.data = buffer.detach().clone()  # or a write to it would be made twice
    entry.run(call := Call(entry.ledger, entry.context), args, kwargs)
    if any(graph.analysis and graph.analysis.has_dropout for graph in call.graphs):
        raise _compat.Unportable("it has dropout, whose masks for one seed would change when the graph arrived")
    return entry.store


def _definition(method: Any) -> tuple[Any, ...]:
    """A notebook's autoreload changes a function in place. `Entry` runs a copy of it, which wouldn't notice."""
    function = getattr(method, "__func__", method)
    return function, *(id(getattr(function, name, None)) for name in ("__code__", "__defaults__", "__kwdefaults__"))


class CompiledForward:
    """What the `StandIn` for a compiled module's `forward` calls."""

    is_removed = False  # though another library's wrapper may still call it

    def __init__(self, module: nn.Module, original: Callable[..., Any], store: Store, ledger: Ledger) -> None:
        self.module = module
        self._compile(original, store, ledger)
        self.overrides: list[StandIn] = []  # of other methods, for an integration's sake
        self.side_doors: list[Any] = []

    def _compile(self, original: Callable[..., Any], store: Store, ledger: Ledger) -> None:
        self._original, self._entry = original, Entry(uncompiled(original), store.options, store=store)
        self._entry.ledger = ledger
        is_the_classs = inspect.ismethod(original) and original.__func__ is getattr(type(self.module), "forward", None)
        self._compiled_from = _definition(original) if is_the_classs else None

    @property
    def original(self) -> Callable[..., Any]:
        """The module's class may have been swapped or patched since."""
        return self._original if self._compiled_from is None else type(self.module).forward.__get__(self.module)

    @property
    def entry(self) -> Entry:
        if self._compiled_from is not None and _definition(original := self.original) != self._compiled_from:
            self._compile(original, self._entry.store, self._entry.ledger)
            self._compiled_from = _definition(original)
        return self._entry

    def for_twin(self, twin: nn.Module) -> "CompiledForward":
        return CompiledForward(twin, twin.forward, self.entry.store, self.entry.ledger)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed or torch.compiler.is_dynamo_compiling():  # an outer compile takes the whole model
            return self.original(*args, **kwargs)
        entry = self.entry
        return entry.run(Call(entry.ledger, entry.context), args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledForward":
        module, original, overrides = copy.deepcopy((self.module, self.original, self.overrides), memo)
        ledger = memo.setdefault(id(self.entry.ledger), Ledger(stats.PROCESS))  # one model's parts share it
        store = memo.setdefault(id(self.entry.store), Store(self.entry.options))
        store.loaded = list(self.entry.store.loaded)
        clone = CompiledForward(module, original, store, ledger)
        clone.overrides = overrides
        clone.side_doors = [type(door)(copy.deepcopy(door.module, memo), clone) for door in self.side_doors]
        return clone

    def on_replica(self) -> None:
        if self.entry.options.strict:
            raise NotPackedError(str(_REPLICAS))
        with Call(self.entry.ledger, None) as call:
            call.remark(_REPLICAS)


def compiled_forward(method: Any) -> CompiledForward | None:
    found = method.replacement if isinstance(method, StandIn) else method
    return found if isinstance(found, CompiledForward) else None


def compiled_stand_in(module: nn.Module) -> StandIn | None:
    found = StandIn.find(module, "forward")
    return found if compiled_forward(found) else None


class Decorated:
    """The state behind a decorated function. A decorated method keeps separate books for each module."""

    def __init__(self, original: Callable[..., Any], options: Options) -> None:
        self.entry = Entry(original, options)
        self.enabled = True
        self.restored: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._ledgers: weakref.WeakKeyDictionary[nn.Module, Ledger] = weakref.WeakKeyDictionary()

    def ledger_for(self, owner: Any) -> Ledger:
        if not isinstance(owner, nn.Module):
            return self.entry.ledger
        return self._ledgers.get(owner) or self._ledgers.setdefault(owner, Ledger(self.entry.ledger))


def decorate(original: Callable[..., Any], options: Options) -> Callable[..., Any]:
    state = Decorated(original, options)

    @functools.wraps(original)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        owner = args[0] if args else None
        if not state.enabled or (isinstance(owner, nn.Module) and owner in state.restored):
            return original(*args, **kwargs)
        return state.entry.run(Call(state.ledger_for(owner), state.entry.context), args, kwargs)

    compiled._ragged = weakref.ref(compiled), state  # type: ignore[attr-defined]
    return compiled


def decorated_state(function: Any) -> Decorated | None:
    """The state of a decorated function or method. Another decorator may have copied the attribute."""
    function = getattr(function, "__func__", function)
    owner, state = getattr(function, "__dict__", {}).get("_ragged", (None, None))
    return state if owner and owner() is function else None


def uncompiled(function: Any) -> Callable[..., Any]:
    """What a compiled function or `forward` was before."""
    if forward := compiled_forward(function):
        return forward.entry.original
    if state := decorated_state(function):
        original = state.entry.original
        return types.MethodType(original, function.__self__) if inspect.ismethod(function) else original
    inner = _compat.before_torch_compile(function)
    return uncompiled(inner) if compiled_forward(inner) else inner
