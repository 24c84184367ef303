"""What `ragged_compile.compile` puts in place of a function or a module's `forward`."""

import copy
import functools
import inspect
import operator
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile.core import stats
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark, first_line
from ragged_compile.core.stand_in import Override
from ragged_compile.core.stats import Call, Ledger
from ragged_compile.frontend import backend
from ragged_compile.integrations.targets import PadRowTest, Target
from ragged_compile.integrations.transformers_hooks import models_behind, traceable_hooks
from ragged_compile.kernels.cpp import build


def _private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo caches, and counts recompiles, per code object. With its own, a model can't use up another's."""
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


class Entry:
    """Runs `original` under Dynamo with our backend, and keeps the books of each call."""

    def __init__(
        self, original: Callable[..., Any], options: Options, reads_pad_rows: PadRowTest | None = None,
        explained: bool = False,
    ) -> None:  # fmt: skip
        self.original, self.options, self.reads_pad_rows = original, options, reads_pad_rows
        self.ledger = Ledger(stats.PROCESS)
        self._why_no_graph = backend.NO_ATTENTION
        self._compiled = _compat.optimize(
            _private_copy(original), backend.Backend(options, explained), self._on_trouble
        )
        self.context = _compat.compile_context(self._compiled)
        self._first_call: threading.RLock | None = threading.RLock()

    @functools.cached_property
    def _library_models(self) -> list[nn.Module]:
        return models_behind(self.original)  # not at once: a deep copy's module isn't filled in yet

    def _on_trouble(self, error: Exception | None) -> None:
        self._why_no_graph = backend.RECOMPILE_LIMIT
        if error:
            detail = f"Dynamo failed on a frame ({first_line(error)}), so it runs eagerly"
            self._why_no_graph = Remark(Reason.INTERNAL_ERROR, detail)
        stats.report(self._why_no_graph)

    def run(self, call: Call, args: Any, kwargs: Any) -> Any:
        call.pad_rows_read = self.reads_pad_rows is not None and self.reads_pad_rows(args, kwargs)
        _compat.note_calling_thread()
        with call, traceable_hooks(self._library_models):
            if lock := self._first_call:  # or each waiting thread would compile a graph of its own
                with lock:
                    if self.options.compiler != "eager" and not torch.cuda.is_available():
                        build.start_in_background()
                    result = self._compiled(*args, **kwargs)
                self._first_call = None
            else:
                result = self._compiled(*args, **kwargs)
            backend.note_missing_attention(call, self.options, self._why_no_graph)
            return result


class CompiledForward:
    """Stands in a module's `__dict__`, over the class's `forward`."""

    def __init__(self, target: Target, original: Callable[..., Any], shadowed: bool, options: Options) -> None:
        functools.update_wrapper(self, original, updated=())
        self.target, self.overrides = target, list[Override]()
        self.original = original
        self.shadowed = shadowed  # `original` was itself set on the instance
        self.entry = Entry(uncompiled(original), options, target.reads_pad_rows)
        # Another library's wrapper may hold this object, so `restore` and the tools can't just replace it.
        self.enabled = True
        self.stand_ins: dict[int, Callable[..., Any]] = {}  # by thread

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self.enabled:  # an outer compile takes the whole model
            return self.original(*args, **kwargs)
        if stand_in := self.stand_ins.get(threading.get_ident()):
            return stand_in(*args, **kwargs)
        return self.entry.run(Call(self.entry.ledger, self.entry.context), args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledForward":
        target, original, overrides = copy.deepcopy((self.target, self.original, self.overrides), memo)
        clone = CompiledForward(target, original, self.shadowed, self.entry.options)
        clone.overrides, clone.enabled = overrides, self.enabled
        clone.entry.ledger = memo.setdefault(id(self.entry.ledger), clone.entry.ledger)  # one model's parts share it
        return clone

    def __reduce__(self) -> Any:
        """A pickle holds the plain model, so that it loads where this package is absent."""
        return operator.getitem, ((self.original,), 0)


def compiled_forward_of(module: nn.Module) -> CompiledForward | None:
    """It may lie under wrappers, such as accelerate's for mixed precision."""
    forward: Any = vars(module).get("forward")
    found = inspect.unwrap(forward, stop=lambda inner: isinstance(inner, CompiledForward))
    return found if isinstance(found, CompiledForward) and found.enabled else None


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
    if isinstance(function, CompiledForward):
        return function.entry.original
    if state := decorated_state(function):
        original = state.entry.original
        return types.MethodType(original, function.__self__) if inspect.ismethod(function) else original
    inner = _compat.before_torch_compile(function)
    return uncompiled(inner) if isinstance(inner, CompiledForward) else inner
