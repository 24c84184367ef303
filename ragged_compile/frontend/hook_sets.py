"""Keeps a separate compiled copy of a function for each set of modules that have hooks.

Dynamo's guards cover only the code up to a graph break. So after a hook that breaks the graph has been removed,
the broken graphs would still match, and every later call would run padded.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ragged_compile import _compat

_MOST_SETS = 16


def models_of(function: Any) -> list[nn.Module]:
    """The modules that a method is bound to, or that a function closes over or names."""
    function = inspect.unwrap(function) if inspect.isfunction(function) else function
    held = [function, getattr(function, "__self__", None), *getattr(function, "args", ())]
    if inspect.isfunction(function):
        held += [function.__globals__.get(name) for name in function.__code__.co_names]
        with contextlib.suppress(ValueError):  # a cell that is still empty
            held += [cell.cell_contents for cell in function.__closure__ or ()]
    return [item for item in held if isinstance(item, nn.Module)]


class HookSets:
    def __init__(self, function: Callable[..., Any], compile_copy: Callable[[], Callable[..., Any]]) -> None:
        self._function, self._copy_for = function, functools.lru_cache(_MOST_SETS)(lambda hooked: compile_copy())
        self._scan: tuple[Any, list[tuple[int, dict[int, Any]]]] = None, []

    def compiled(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        owners = [item for item in args[:1] if isinstance(item, nn.Module)]
        stamp, tables = self._scan
        if stamp != (now := (RemovableHandle.next_id, *map(id, owners))):  # no hook is added without a new handle
            modules = (part for model in (*models_of(self._function), *owners) for part in model.modules())
            tables = [(at, table) for at, table in enumerate(_compat.hook_tables(modules)) if table]
            self._scan = now, tables
        return self._copy_for(tuple([(at, len(table)) for at, table in tables if table]))
