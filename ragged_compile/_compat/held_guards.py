"""Runs a compiled frame again after checking only its arguments, for a caller who knows that nothing else has changed.

Most of a frame's guards are on its model. They take a millisecond or more, which is much of a decode step.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from ragged_compile._compat.features import QUICK_GUARDS
from ragged_compile._compat.frames import call_as_compiled, has_graph_break

with QUICK_GUARDS.needs():
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list


class HeldFrame:
    """The code that Dynamo compiled for one kind of call of a method, with the guards on that call's arguments."""

    def __init__(self, method: Any, context: Any) -> None:
        """`method` is what Dynamo was given, and `context` is the use of `torch.compile` that compiled it."""
        self._method, self._context = method, context
        self._signature = inspect.signature(method.__func__, follow_wrapped=False)
        self._arguments = tuple(f"L[{name!r}]" for name in list(self._signature.parameters)[1:])
        self._closure = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
        self._held: tuple[Any, Callable[..., Any]] | None = None

    def is_checked(self, source: str) -> bool:
        """Tells whether the guards on the value at one of Dynamo's sources are still checked."""
        return source == "L" or any([name in source for name in self._arguments])

    def serving(self, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """Returns a function that runs this call, or None unless Dynamo has code for all of it.

        With no code held, it checks every guard. From then on it checks only those on the arguments, while they hold.
        """
        try:
            (bound := self._signature.bind(self._method.__self__, *args, **kwargs)).apply_defaults()
            variables = {**bound.arguments, **{name: cell.cell_contents for name, cell in self._closure.items()}}
        except (TypeError, ValueError):  # The call itself will raise, if it must.
            return None
        if not (self._held and self._held[0].check(variables)):
            entries = _debug_get_cache_entry_list(self._method.__code__)
            entry = next((entry for entry in entries if entry.guard_manager.check(variables)), None)
            self._held = self._thinned(entry) if entry and not has_graph_break(entry.code) else None
        return self._held and self._held[1]

    def _thinned(self, entry: Any) -> tuple[Any, Callable[..., Any]]:
        method = self._method
        function = types.FunctionType(entry.code, method.__globals__, None, method.__defaults__, method.__closure__)
        function.__kwdefaults__ = method.__kwdefaults__
        guards = entry.guard_manager.root.clone_manager(lambda node: self.is_checked(node.get_source()))
        return guards, functools.partial(call_as_compiled, self._context, types.MethodType(function, method.__self__))
