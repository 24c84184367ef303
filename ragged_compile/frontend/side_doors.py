"""Calls that reach a compiled model's layers without going through its `forward`, as TRL's trainers do."""

import functools
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.core.stand_in import ModuleCall, StandIn, is_meant_plain
from ragged_compile.frontend.entry import CompiledForward, Entry, compiled_stand_in
from ragged_compile.integrations import trl
from ragged_compile.integrations.callers import is_generating
from ragged_compile.integrations.targets import is_a
from ragged_compile.integrations.transformers_hooks import models_behind


class _Door(ModuleCall):
    _was_entered = False
    _context: Any = None  # of its own calls

    def __init__(self, module: nn.Module, forward: CompiledForward) -> None:
        self.module, self.forward, self._plain = module, forward, _compat.call_with_hooks(module)
        setattr(module, _compat.CALL, self)

    @_compat.passes_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _compat.call_with_hooks(self.module)(*args, **kwargs)
        call, enters = running.active_call(), self._was_entered
        if call or is_meant_plain() or compiled_stand_in(self.module):
            enters = False
            self._was_entered &= call is not None and call.context is self._context
        elif not _compat.in_backward():  # a checkpoint's recomputation must go the way that its forward went
            enters = self._was_entered = True
        return self.enter(args, kwargs) if enters else self._plain(*args, **kwargs)

    def enter(self, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        if vars(self.module).get(_compat.CALL) is self:
            delattr(self.module, _compat.CALL)


class _Backbone(_Door):
    """It packs, as a compiled model of its own would."""

    @functools.cached_property
    def _entry(self) -> Entry:
        outer = self.forward.entry
        entry = Entry(self.module, outer.options, store=outer.store)
        entry.library_models = models_behind(self.forward.module)  # the whole holds the handles of its hooks
        return entry

    def enter(self, args: Any, kwargs: Any) -> Any:
        self._context = self._entry.context
        trl.note_backbone_call()
        return self._entry.run(running.Call(self.forward.entry.ledger, self._entry.context), args, kwargs)


class _Layer(_Door):
    """It can only tell."""

    def enter(self, args: Any, kwargs: Any) -> Any:
        if _compat.in_backward() or is_generating():  # which calls a vision tower itself, once
            return self._plain(*args, **kwargs)
        detail = f"a {type(self.module).__name__} of a compiled model ran outside its forward, and so padded"
        self.forward.entry.ledger.note(
            Remark(Reason.BYPASSED, detail, _compat.line_outside("torch", "ragged_compile", "transformers"))
        )
        return self._plain(*args, **kwargs)


def _stacks(model: nn.Module) -> list[nn.ModuleList]:
    """Its lists of layers."""
    lists = (part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) and part[0] is not None)
    return [
        part
        for part in lists
        if any(isinstance(inner, nn.Linear) for inner in part[0].modules())
        or is_a(model, "transformers", "PreTrainedModel")
    ]


def open_doors(forward: CompiledForward) -> None:
    """The backbone is the one child that holds all the layers."""
    model, stacks = forward.module, _stacks(forward.module)
    holders = [child for child in model.children() if stacks and set(stacks) <= set(child.modules())]
    doors: list[tuple[type[_Door], nn.Module]] = [(_Backbone, child) for child in holders[:1] if child not in stacks]
    doors += [(_Layer, max(stacks, key=len)[0])] if stacks else []
    for kind, module in doors:
        if getattr(module, _compat.CALL) is None:
            forward.side_doors.append(kind(module, forward))
            forward.overrides += StandIn.keep_from_replicas(module)


def close_door(module: nn.Module) -> None:
    if isinstance(door := vars(module).get(_compat.CALL), _Backbone):
        for each in door.forward.side_doors:
            each.remove()


def forward_behind_doors(model: nn.Module) -> CompiledForward | None:
    """It is found here when a library has put its own `forward` over ours."""
    doors = (vars(child).get(_compat.CALL) for child in model.children())
    return next((door.forward for door in doors if isinstance(door, _Door) and door.forward.module is model), None)
