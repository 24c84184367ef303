"""Runs a user's call once for `explain` or `verify`, with a substitute for each `forward` that `compile` takes."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ragged_compile import _compat
from ragged_compile.api.compile import options_of, require_function, stats
from ragged_compile.api.model_state import keeping_state
from ragged_compile.core.stand_in import StandIn, meant_plain
from ragged_compile.frontend.entry import compiled_stand_in, uncompiled
from ragged_compile.integrations.libraries import targets_of, usual_call
from ragged_compile.integrations.transformers.models import add_overrides

# Takes an uncompiled `forward`, and returns what to call in its place.
Substitute = Callable[[Callable[..., Any]], Callable[..., Any]]
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def _substituted(module: nn.Module, make: Substitute) -> Iterator[None]:
    """Sends this thread's calls of `module.forward` to a substitute, whether the module is compiled or not."""
    with contextlib.ExitStack() as stack:
        stand_in = compiled_stand_in(module)
        if stand_in and _compat.compile_context(module.forward) is None:
            forward = uncompiled(stand_in)
        else:
            forward, stand_in = uncompiled(module.forward), StandIn.install(module, "forward", module.forward)
            for added in (stand_in, *add_overrides(module)):
                stack.callback(added.remove)
        with stand_in.substituted(make(forward)):
            yield


def _as_overridden(method: Any) -> Callable[..., Any]:
    """Returns the stand-in that we have laid over this bound method, or the method itself if there is none."""
    stand_in = StandIn.find(method.__self__, method.__name__) if isinstance(method.__self__, nn.Module) else None
    return stand_in if stand_in and stand_in.original == method else method


class Subject:
    """What `explain` or `verify` was given: a model, a pipeline, a function, or a method such as `generate`."""

    def __init__(self, model: Any, verb: str) -> None:
        # This is a method that we have overridden, such as a compiled model's `generate`.
        if isinstance(model, StandIn) and inspect.ismethod(model.replacement):
            model = model.original
        is_method = inspect.ismethod(model) and model.__name__ != "forward" and targets_of(model.__self__)
        is_method = is_method and uncompiled(model) == model  # A decorated method is itself what is compiled.
        owner = model.__self__ if is_method else model
        self.options, self.finished = options_of(owner), list[str]()
        with contextlib.suppress(ValueError):  # `stats` raises if the model isn't compiled, which is allowed.
            self.finished = list(stats(owner).finished)
        self._owner, self._method = _compat.original_module(owner), model if is_method else None
        self._targets = targets_of(self._owner)
        if not self._targets:
            require_function(model, verb)
        holder = model.module if isinstance(model, StandIn) else getattr(model, "__self__", None)
        self.modules = self._targets or ([holder] if isinstance(holder, nn.Module) else [])
        self.name = getattr(model, "__qualname__", None) or type(self._owner).__name__

    def call(self, make: Substitute, args: Any, kwargs: Any) -> None:
        """Calls the subject with `make(forward)` in place of each `forward`, and then restores the modules' state."""
        with _one_at_a_time, keeping_state(self.modules), meant_plain():
            if not (self._targets and self._reaches_a_forward(make, args, kwargs)):
                make(uncompiled(self._method or self._owner))(*args, **kwargs)

    def _reaches_a_forward(self, make: Substitute, args: Any, kwargs: Any) -> bool:
        """Makes the call with each target's `forward` substituted, and returns whether that was enough.

        It isn't for a method that never calls `forward`. The caller then traces that method itself.
        """
        reached = []

        def make_watched(forward: Callable[..., Any]) -> Callable[..., Any]:
            substitute = make(forward)

            def watched(*args: Any, **kwargs: Any) -> Any:
                reached.append(forward)
                return substitute(*args, **kwargs)

            return watched

        with contextlib.ExitStack() as stack:
            for target in self._targets:
                stack.enter_context(_substituted(target, make_watched))
            function = _as_overridden(self._method) if self._method else usual_call(self._owner, args, kwargs)
            # A module's own call may be under `Module.compile`, which would trace the substitute.
            _compat.before_module_compile(function)(*args, **kwargs)
        return bool(reached) or self._method is None
