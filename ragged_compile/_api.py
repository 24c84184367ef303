"""`compile`, `restore` and `stats`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from ragged_compile import _backend, _compat, _ledger
from ragged_compile._entry import CompiledForward, decorate, decorated_state, uncompiled
from ragged_compile._ledger import Stats
from ragged_compile._options import Options, parse_options

Model = TypeVar("Model", bound=Callable[..., Any])


def _compile(model: Any, options: Options) -> Any:
    if inspect.isclass(model) or not callable(model):
        what = f"the class {model.__name__}" if inspect.isclass(model) else f"a {type(model).__name__}"
        raise TypeError(f"compile takes an nn.Module instance, a forward method or a function, not {what}")
    if not isinstance(model, nn.Module):
        return decorate(uncompiled(model), options)
    module = _compat.original_module(model)
    _remove_compiled_forward(module)
    module.forward = CompiledForward(module, module.forward, "forward" in vars(module), options)
    return module


def _remove_compiled_forward(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, CompiledForward):
        del module.forward
        if forward.shadowed:
            module.forward = forward.original


@overload
def compile(model: Model, /, **options: Any) -> Model: ...
@overload
def compile(**options: Any) -> Callable[[Model], Model]: ...
def compile(model: Any = None, /, **options: Any) -> Any:
    """Makes a model run on packed tokens. It is called as before, and compiles on its first call.

    A module is changed in place and returned. On a function or a `forward` method this is a decorator,
    bare or with options. The options are `pad_rows`, `compiler`, `kernel`, `cudagraphs`, `token_buckets`,
    `max_segments`, `freeze` and `strict`; `mode` is accepted as in `torch.compile`.
    """
    mode = options.pop("mode", None)
    parsed = parse_options(options, mode)
    return functools.partial(_compile, options=parsed) if model is None else _compile(model, parsed)


def restore(model: Model) -> Model:
    """Undoes `compile`, and returns the module or the original function. Anything else is returned as it is."""
    if isinstance(model, nn.Module):
        _remove_compiled_forward(model)
        if state := decorated_state(model.forward):
            state.restored.add(model)
    elif state := decorated_state(model):
        state.enabled = False
        return uncompiled(model)  # type: ignore[return-value]
    return model


def options_of(model: Any) -> Options:
    """The options that `model` was compiled with, or the defaults."""
    function = model.forward if isinstance(model, nn.Module) else model
    holder = function if isinstance(function, CompiledForward) else decorated_state(function)
    if holder:
        return holder.entry.options
    return parse_options(*_compat.backend_settings(_compat.compile_context(model), _backend.ragged))


def stats(model: Any = None) -> Stats:
    """What a compiled model's calls have done so far. With no argument: the whole process."""
    if model is None:
        return _ledger.PROCESS.snapshot()
    function = model.forward if isinstance(model, nn.Module) else model
    if isinstance(function, CompiledForward):
        return function.entry.ledger.snapshot()
    if state := decorated_state(function):
        return state.ledger_for(getattr(function, "__self__", None)).snapshot()
    if (context := _compat.compile_context(model)) is not None:
        return _backend.ledger_of(context).snapshot()
    raise ValueError(f"this {type(model).__name__} isn't compiled; pass it to ragged_compile.compile first")
