"""Watches for calls that reach a compiled model's layers without going through its `forward`, as TRL's trainers do.

A direct call of the backbone is packed. A call of a single layer can't be, so it is only reported.
"""

import abc
import copy
import functools
from typing import Any, Self

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.core.stand_in import Attachment, StandIn, is_meant_plain
from ragged_compile.core.stats import Ledger
from ragged_compile.frontend.entry import Entry, compiled_stand_in
from ragged_compile.frontend.saving.store import Store
from ragged_compile.integrations import trl
from ragged_compile.integrations.callers import is_generating
from ragged_compile.integrations.targets import is_a
from ragged_compile.integrations.transformers.hooks import models_behind


class Watcher(Attachment, abc.ABC):
    """What a module calls in place of itself. Dynamo and pickles pass over the attribute that holds it."""

    _was_entered = False
    _context: object = None  # It is Dynamo's context for the compiled calls that this watcher starts itself.

    def __init__(self, module: nn.Module, model: nn.Module, store: Store, ledger: Ledger) -> None:
        self._module, self._model, self._store, self._ledger = module, model, store, ledger
        self._plain: Any = _compat.call_with_hooks(module)
        setattr(module, _compat.CALL, self)

    @_compat.passes_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _compat.call_with_hooks(self._module)(*args, **kwargs)
        call, enters = running.active_call(), self._was_entered
        if call or is_meant_plain() or compiled_stand_in(self._module):
            enters = False
            self._was_entered &= call is not None and getattr(call, "context", None) is self._context
        elif not _compat.in_backward():  # A checkpoint's recomputation must go the way that its forward went.
            enters = self._was_entered = True
        return self.enter(args, kwargs) if enters else self._plain(*args, **kwargs)

    @abc.abstractmethod
    def enter(self, args: Any, kwargs: Any) -> Any:
        """Runs a call that came from outside any compiled call."""

    def remove(self) -> None:
        if vars(self._module).get(_compat.CALL) is self:
            delattr(self._module, _compat.CALL)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(*copy.deepcopy((self._module, self._model, self._store, self._ledger), memo))


class _BackboneWatcher(Watcher):
    """Packs a direct call of the backbone, as if that were a compiled model of its own."""

    @functools.cached_property
    def _entry(self) -> Entry:
        entry = Entry(self._module, self._store, self._ledger)
        entry.library_models = models_behind(self._model)  # The whole model holds the handles of the backbone's hooks.
        return entry

    def enter(self, args: Any, kwargs: Any) -> Any:
        self._context = self._entry.context
        trl.note_backbone_call()
        return self._entry(*args, **kwargs)


class _LayerWatcher(Watcher):
    """Warns that a layer ran outside the compiled `forward`, and so padded."""

    def enter(self, args: Any, kwargs: Any) -> Any:
        if not (_compat.in_backward() or is_generating()):  # `generate` rightly calls a vision tower itself, once.
            detail = f"a {type(self._module).__name__} of a compiled model ran outside its forward, and so padded"
            line = _compat.line_outside("torch", "ragged_compile", "transformers")
            self._ledger.note(Remark(Reason.BYPASSED, detail, line))
        return self._plain(*args, **kwargs)


def _lists_of_layers(model: nn.Module) -> list[nn.ModuleList]:
    lists = [part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) and part[0] is not None]
    if is_a(model, "transformers", "PreTrainedModel"):
        return lists
    return [part for part in lists if any(isinstance(inner, nn.Linear) for inner in part[0].modules())]


def watch_layers(model: nn.Module, store: Store, ledger: Ledger) -> list[Watcher | StandIn]:
    """Watches the backbone, which is the one child that holds all the layers, and the first layer."""
    if not (stacks := _lists_of_layers(model)):
        return []
    holders = [child for child in model.children() if set(stacks) <= set(child.modules())]
    watched: list[tuple[Any, nn.Module]] = [(_BackboneWatcher, child) for child in holders[:1] if child not in stacks]
    watched.append((_LayerWatcher, max(stacks, key=len)[0]))
    added: list[Watcher | StandIn] = []
    for kind, module in watched:
        if getattr(module, _compat.CALL) is None:
            added += [kind(module, model, store, ledger), *StandIn.keep_from_replicas(module)]
    return added


def unwatch_backbone(module: nn.Module) -> None:
    """Stops the watching of a backbone that is restored by itself, and of the layers inside it."""
    if isinstance(vars(module).get(_compat.CALL), _BackboneWatcher):
        for watcher in [vars(part).get(_compat.CALL) for part in module.modules()]:
            if isinstance(watcher, Watcher):
                watcher.remove()
