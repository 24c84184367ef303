"""Gives Dynamo its own copies of a model's function: one for each definition, and each set of modules with hooks.

Dynamo keeps its graphs, and counts its recompiles, with a function's code object. So with a copy, one model can't use
up another's recompile limit. And Dynamo's guards cover only the code up to a graph break. Without a copy for each set
of hooks, the graphs that a hook broke would still match after its removal, and every later call would run padded.
"""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ragged_compile import _compat

_MOST_COPIES = 16

Function = Callable[..., Any]


def models_of(function: Any) -> list[nn.Module]:
    """Finds the modules that a method is bound to, or that a function closes over or names."""
    function = inspect.unwrap(function) if inspect.isfunction(function) else function
    held = [
        function,
        getattr(function, "__self__", None),
        *(function.args if isinstance(function, functools.partial) else ()),
    ]
    if inspect.isfunction(function):
        held += [function.__globals__.get(name) for name in function.__code__.co_names]
        with contextlib.suppress(ValueError):  # A cell may still be empty.
            held += [cell.cell_contents for cell in function.__closure__ or ()]
    return [item for item in held if isinstance(item, nn.Module)]


def _private_copy(function: Function) -> Function:
    """Returns a function that does the same, but has a code object of its own."""
    if inspect.isroutine(function) and hasattr(function, "__code__") and _compat.is_skipped(function.__code__):
        function = _compat.tail_call(function)  # Dynamo would otherwise wrap it in a frame that all models share.
    if inspect.ismethod(function) and inspect.isfunction(function.__func__):
        return types.MethodType(_private_copy(function.__func__), function.__self__)
    if not inspect.isfunction(function):
        function = _compat.tail_call(function)
    code, names = function.__code__.replace(), function.__globals__
    clone = types.FunctionType(code, names, function.__name__, function.__defaults__, function.__closure__)
    clone.__kwdefaults__ = function.__kwdefaults__
    # Dynamo's own tables would keep the code, and so its graphs, for the life of the process.
    weakref.finalize(clone, _compat.forget_graphs_of, code).atexit = False
    return clone


def _definition(method: Any) -> tuple[Any, ...]:
    """Returns all that a copy is made from, since a notebook's autoreload changes a function in place."""
    function = getattr(method, "__func__", method)
    return function, *(id(getattr(function, name, None)) for name in ("__code__", "__defaults__", "__kwdefaults__"))


class FunctionCopies:
    """The compiled copies of one function, of which the most recently used are kept."""

    def __init__(self, compile_copy: Callable[[Function], Function]) -> None:
        self._compile_copy, self._definition = compile_copy, tuple[Any, ...]()
        self.codes: set[int] = set()  # It holds the id of each copy's code.

    def _new_copy(self, function: Function, hooked: tuple[tuple[int, int], ...]) -> Function:
        copy = _private_copy(function)
        self.codes.add(id(copy.__code__))
        return self._compile_copy(copy)

    def compiled(self, function: Function, args: tuple[Any, ...]) -> Function:
        """Returns the compiled copy that suits the function and the hooks as they are now."""
        if (definition := _definition(function)) != self._definition:
            self._scan: tuple[Any, list[tuple[int, dict[int, Any]]]] = None, []
            self._copy_for = functools.lru_cache(_MOST_COPIES)(functools.partial(self._new_copy, function))
            self._definition = definition
        owners = [item for item in args[:1] if isinstance(item, nn.Module)]
        stamp, tables = self._scan
        if stamp != (now := (RemovableHandle.next_id, *map(id, owners))):  # No hook is added without a new handle.
            modules = (part for model in (*models_of(function), *owners) for part in model.modules())
            tables = [(at, table) for at, table in enumerate(_compat.hook_tables(modules)) if table]
            self._scan = now, tables
        return self._copy_for(tuple([(at, len(table)) for at, table in tables if table]))
