"""`compile`, which makes a model run on packed tokens; `restore`, which undoes that; and `stats`."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from ragged_compile import _compat
from ragged_compile.core import availability
from ragged_compile.core.options import Options, parse_options
from ragged_compile.core.stats import PROCESS, Ledger, Stats
from ragged_compile.frontend.calls import ledger_of
from ragged_compile.frontend.entry import uncompiled
from ragged_compile.frontend.model import CompiledModel, decorate, find, release, switch_off
from ragged_compile.frontend.saving.store import Store
from ragged_compile.frontend.watchers import unwatch_backbone
from ragged_compile.integrations.libraries import targets_of
from ragged_compile.kernels.attention.dispatch import KERNEL_NAMES

Model = TypeVar("Model", bound=Callable[..., Any])


def _compile(model: Any, options: Options) -> Any:
    model = _compat.original_module(model)
    if not (targets := targets_of(model)):
        require_function(model, "compile")
        return decorate(uncompiled(model), Store(options))
    release(model)
    store, ledger = Store(options), Ledger(PROCESS)
    for target in targets:
        CompiledModel(store, ledger).take_over(target)
    return model


def require_function(model: Any, verb: str) -> None:
    """Raises a `TypeError` with advice if `model` is a class or isn't callable. `verb` names the public function."""
    if inspect.isclass(model) or not callable(model):
        what = f"the class {model.__name__}" if inspect.isclass(model) else f"a {type(model).__name__}"
        advice = "; load the model first, and pass that" if isinstance(model, str | os.PathLike) else ""
        raise TypeError(
            f"{verb} takes an nn.Module instance, an object that holds one, a forward method or a function, "
            f"not {what}{advice}"
        )


@overload
def compile(model: Model, /, **options: Any) -> Model: ...
@overload
def compile(**options: Any) -> Callable[[Model], Model]: ...
def compile(model: Any = None, /, **options: Any) -> Any:
    """Makes a model run on packed tokens. It is called as before, and compiles on its first call.

    A module or a pipeline is changed in place and returned. On a function or a `forward` method this is a decorator,
    bare or with options. The options are `pad_rows`, `compiler`, `kernel`, `cudagraphs`, `token_buckets`,
    `max_segments`, `freeze`, `strict`, `check`, `background` and `cache`; `mode` is accepted as in `torch.compile`.
    """
    availability.require(_compat.features.CORE)
    mode = options.pop("mode", None)
    parsed = parse_options(options, mode, KERNEL_NAMES)
    return functools.partial(_compile, options=parsed) if model is None else _compile(model, parsed)


def restore(model: Model) -> Model:
    """Undoes `compile`, and returns the model or the original function. Anything else is returned as it is."""
    release(model)
    was_decorated = switch_off(model)
    if isinstance(model, nn.Module):
        unwatch_backbone(model)
        return model
    return uncompiled(model) if was_decorated else model  # type: ignore[return-value]


def options_of(model: Any) -> Options:
    """Returns the options that `model` was compiled with, or the defaults."""
    if compiled := find(model):
        return compiled.options
    return parse_options(*_compat.backend_settings(_compat.compile_context(model)), KERNEL_NAMES)


def stats(model: Any = None) -> Stats:
    """Returns what a compiled model's calls have done so far. With no argument, it covers the whole process."""
    if model is None:
        return PROCESS.snapshot()
    if compiled := find(model):
        return compiled.ledger.snapshot()
    if (context := _compat.compile_context(model)) is not None:
        return ledger_of(context).snapshot()
    raise ValueError(f"this {type(model).__name__} isn't compiled; pass it to ragged_compile.compile first")
