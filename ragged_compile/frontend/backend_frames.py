"""Gives the frames of `torch.compile(backend="ragged")` the cache and the line of progress that `compile` has."""

import inspect
from typing import Any

from torch import nn

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.options import parse_options
from ragged_compile.core.progress import Progress
from ragged_compile.frontend import calls
from ragged_compile.frontend.function_copies import models_of
from ragged_compile.frontend.saving.store import Store
from ragged_compile.integrations.quantizers import notice_quantizers
from ragged_compile.kernels.attention.dispatch import KERNEL_NAMES


def _store_for(context: Any) -> Store | None:
    """Returns the store of one use of `torch.compile`, or None if it can have none."""
    if context is None or getattr(context, "fullgraph", False):  # Dynamo counts the frames that it traces for that.
        return None
    if context not in calls.STORES:
        try:
            calls.STORES[context] = Store(parse_options(*_compat.backend_settings(context), KERNEL_NAMES))
        except (TypeError, ValueError):  # The backend will say what is wrong with the options.
            return None
    return calls.STORES[context]


def on_miss(miss: _compat.Miss, context: Any) -> Any:
    """Finds code for a frame that Dynamo was about to trace for our backend."""
    if miss.is_passed_over:
        return miss.compile()
    if miss.code.co_name == "__torch_function__":  # Compiled as a frame of its own, it would call itself without end.
        return miss.pass_over()
    notice_quantizers()
    is_an_entrys = isinstance(call := running.active_call(), calls.ModelCall) and call.context is context
    if is_an_entrys or not (store := _store_for(context)) or store.options.background:
        with running.compiling():
            return miss.compile()
    callees = [value for value in miss.values if isinstance(value, nn.Module) or inspect.isroutine(value)]
    modules = list(dict.fromkeys(module for value in callees for module in models_of(value)))
    # The graph's first run goes on compiling, so it takes over this line and ends it.
    store.progress = store.progress or Progress(type(modules[0]).__name__ if modules else miss.code.co_name)
    with store.progress.compiling():
        return store.adopt(miss) or store.find_or_compile(miss, modules, lambda: None)
