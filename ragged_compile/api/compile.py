"""`compile`, `restore` and `stats`."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from ragged_compile import _compat
from ragged_compile.core import availability
from ragged_compile.core.options import Options, parse_options
from ragged_compile.core.stand_in import StandIn
from ragged_compile.core.stats import PROCESS, Ledger, Stats
from ragged_compile.frontend import backend
from ragged_compile.frontend.entry import (
    CompiledForward,
    compiled_forward,
    compiled_stand_in,
    decorate,
    decorated_state,
    uncompiled,
)
from ragged_compile.frontend.saving.store import Store
from ragged_compile.frontend.side_doors import close_door, forward_behind_doors, open_doors
from ragged_compile.integrations.accelerate import load_weights_in_graph
from ragged_compile.integrations.libraries import calls_the_backbone_itself, candidates_in, targets_of
from ragged_compile.integrations.transformers import add_overrides
from ragged_compile.integrations.transformers_encoder import pack_encoder_in_generate
from ragged_compile.kernels.attention.dispatch import KERNEL_NAMES

Model = TypeVar("Model", bound=Callable[..., Any])


def _compile(model: Any, options: Options) -> Any:
    model = _compat.original_module(model)
    targets = targets_of(model)
    if not targets:
        require_function(model, "compile")
        return decorate(uncompiled(model), options)
    _remove_compiled_forwards(model)
    store, ledger = Store(options), Ledger(PROCESS)
    for target in targets:
        forward = CompiledForward(target, target.forward, store, ledger)
        if not calls_the_backbone_itself(target):
            StandIn.install(target, "forward", forward)
        integrate(forward)
    return model


def integrate(forward: CompiledForward) -> None:
    """Replaces the other methods that a library's model needs replaced."""
    module = forward.module
    compiled = functools.partial(CompiledForward, store=forward.entry.store, ledger=forward.entry.ledger)
    forward.overrides = add_overrides(module) + pack_encoder_in_generate(module, compiled)
    forward.overrides += load_weights_in_graph(module)
    open_doors(forward)


def require_function(model: Any, verb: str) -> None:
    if inspect.isclass(model) or not callable(model):
        what = f"the class {model.__name__}" if inspect.isclass(model) else f"a {type(model).__name__}"
        held = [name for name, part in getattr(model, "__dict__", {}).items() if isinstance(part, nn.Module)]
        advice = f"; pass the module that it holds, .{held[0]}" if held else ""
        advice = "; load the model first, and pass that" if isinstance(model, str | os.PathLike) else advice
        raise TypeError(
            f"{verb} takes an nn.Module instance, a transformers pipeline, a forward method or a function, "
            f"not {what}{advice}"
        )


def _stand_ins(model: Any) -> dict[nn.Module, StandIn]:
    """A library's model may have changed since it was compiled, so its targets aren't worked out again."""
    return {module: found for module in candidates_in(model) if (found := compiled_stand_in(module))}


def _covered_forwards(model: Any) -> list[CompiledForward]:
    return list(filter(None, map(forward_behind_doors, candidates_in(model))))


def _remove_compiled_forwards(model: Any) -> None:
    for module, stand_in in _stand_ins(model).items():
        if (forward := compiled_forward(stand_in)) and stand_in.module is module:  # not a shallow copy's
            for override in (*forward.overrides, *forward.side_doors):
                override.remove()
        stand_in.remove(module)
    for forward in _covered_forwards(model):
        forward.is_removed = True
        for override in (*forward.overrides, *forward.side_doors):
            override.remove()


@overload
def compile(model: Model, /, **options: Any) -> Model: ...
@overload
def compile(**options: Any) -> Callable[[Model], Model]: ...
def compile(model: Any = None, /, **options: Any) -> Any:
    """Makes a model run on packed tokens. It is called as before, and compiles on its first call.

    A module or a pipeline is changed in place and returned. On a function or a `forward` method this is a decorator,
    bare or with options. The options are `pad_rows`, `compiler`, `kernel`, `cudagraphs`, `token_buckets`,
    `max_segments`, `freeze`, `strict`, `check` and `background`; `mode` is accepted as in `torch.compile`.
    """
    availability.require(_compat.features.CORE)
    mode = options.pop("mode", None)
    parsed = parse_options(options, mode, KERNEL_NAMES)
    return functools.partial(_compile, options=parsed) if model is None else _compile(model, parsed)


def restore(model: Model) -> Model:
    """Undoes `compile`, and returns the model or the original function. Anything else is returned as it is."""
    _remove_compiled_forwards(model)
    if isinstance(model, nn.Module):
        close_door(model)
        if state := decorated_state(model.forward):
            state.restored.add(model)
    elif state := decorated_state(model):
        state.enabled = False
        return uncompiled(model)  # type: ignore[return-value]
    return model


def _function_of(model: Any) -> Any:
    own = model.forward if isinstance(model, nn.Module) else model
    return next(iter(_stand_ins(model).values()), None) or next(iter(_covered_forwards(model)), own)


def store_of(model: Any) -> Store | None:
    """None unless `compile` has been applied to it."""
    function = _function_of(model)
    holder = compiled_forward(function) or decorated_state(function)
    return holder.entry.store if holder else None


def options_of(model: Any) -> Options:
    """The options that `model` was compiled with, or the defaults."""
    if store := store_of(model):
        return store.options
    return parse_options(*_compat.backend_settings(_compat.compile_context(model), backend.ragged), KERNEL_NAMES)


def stats(model: Any = None) -> Stats:
    """What a compiled model's calls have done so far. With no argument: the whole process."""
    if model is None:
        return PROCESS.snapshot()
    function = _function_of(model)
    if forward := compiled_forward(function):
        return forward.entry.ledger.snapshot()
    if state := decorated_state(function):
        return state.ledger_for(getattr(function, "__self__", None)).snapshot()
    if (context := _compat.compile_context(model)) is not None:
        return backend.ledger_of(context).snapshot()
    raise ValueError(f"this {type(model).__name__} isn't compiled; pass it to ragged_compile.compile first")
