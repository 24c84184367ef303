"""Runs a user's call once, with a stand-in for each `forward` that `compile` would replace."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile._api import options_of, require_function
from ragged_compile._entry import CompiledForward, uncompiled
from ragged_compile.integrations import overrides
from ragged_compile.integrations.libraries import targets_of, usual_call
from ragged_compile.integrations.targets import PadRowTest, Target
from ragged_compile.integrations.transformers import add_overrides

StandIn = Callable[[Callable[..., Any], PadRowTest | None], Callable[..., Any]]  # made from an uncompiled forward
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def keeping_buffers(modules: list[nn.Module]) -> Iterator[None]:
    """Undoes writes to running statistics, and to caches that a model keeps as buffers."""
    saved = [(part, *named) for m in modules for part in m.modules() for named in part.named_buffers(recurse=False)]
    copies = [buffer.clone() for _, _, buffer in saved]
    try:
        yield
    finally:
        for (part, name, buffer), contents in zip(saved, copies, strict=True):
            setattr(part, name, buffer)
            if buffer.layout == torch.strided and not buffer.is_meta and not torch.equal(buffer, contents):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(contents)


@contextlib.contextmanager
def _standing_in(target: Target, make: StandIn) -> Iterator[None]:
    module, thread = target.module, threading.get_ident()
    before, own = module.forward, "forward" in vars(module)
    stand_in = make(uncompiled(before), target.reads_pad_rows)

    @functools.wraps(before, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.get_ident() == thread else before)(*args, **kwargs)

    module.forward, added = forward, add_overrides(module)
    try:
        yield
    finally:
        overrides.remove(added)
        del module.forward
        if own:
            module.forward = before


class Subject:
    """A model, a pipeline, a function, or a model's method such as `generate`."""

    def __init__(self, model: Any, verb: str) -> None:
        is_method = inspect.ismethod(model) and model.__name__ != "forward" and targets_of(model.__self__)
        is_method = is_method and uncompiled(model) == model  # a decorated method is compiled itself
        owner = model.__self__ if is_method else model
        self.options = options_of(owner)
        self._owner, self._method = _compat.original_module(owner), model if is_method else None
        self._targets = targets_of(self._owner)
        if not self._targets:
            require_function(model, verb)
        holder = model.target.module if isinstance(model, CompiledForward) else getattr(model, "__self__", None)
        self.modules = [target.module for target in self._targets] or (
            [holder] if isinstance(holder, nn.Module) else []
        )
        self.name = getattr(model, "__qualname__", None) or type(self._owner).__name__

    def call(self, make: StandIn, args: Any, kwargs: Any) -> None:
        usual = usual_call(self._owner, args)
        with _one_at_a_time, keeping_buffers(self.modules), contextlib.ExitStack() as stack:
            for target in self._targets:
                stack.enter_context(_standing_in(target, make))
            if not self._targets:
                make(uncompiled(self._owner), None)(*args, **kwargs)
            elif self._method is None and self._owner is self._targets[0].module and usual is self._owner:
                self._owner.forward(*args, **kwargs)  # `Module.compile` would trace the stand-in
            else:
                (self._method or usual)(*args, **kwargs)
