"""Undoes what a trial call or a made-up call does to a model, such as a change to a batch norm's statistics."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile.core.stand_in import Attachment, StandIn
from ragged_compile.frontend.entry import uncompiled
from ragged_compile.frontend.function_copies import models_of
from ragged_compile.integrations.libraries import targets_of


def _restore(table: dict[str, Any], old: dict[str, Any]) -> None:
    """Makes a table of attributes as it was, apart from what we ourselves have put there since."""
    ours = {name: item for name, item in table.items() if isinstance(item, StandIn | Attachment)}
    for name in table.keys() - old.keys() - ours.keys():
        del table[name]
    table.update(old | ours)


def modules_of(model: Any) -> list[nn.Module]:
    """Returns the modules that a call of this model, wrapper or function is known to run."""
    return targets_of(_compat.original_module(model)) or models_of(uncompiled(model))


@contextlib.contextmanager
def keeping_state(roots: list[nn.Module]) -> Iterator[None]:
    """Restores buffers and attributes when the block ends. A flag may tell of a buffer, so both go back."""
    modules = [module for root in roots for module in root.modules()]
    before = [(x, type(x), dict(vars(x)), dict(_compat.table_of(x, of_parameters=False))) for x in modules]
    buffers = (x for root in roots for x in root.buffers() if not nn.parameter.is_lazy(x))
    contents = [(x, x.clone()) for x in buffers if x.layout == torch.strided and not x.is_meta]
    try:
        yield
    finally:
        for module, kind, attributes, own_buffers in before:
            if type(module) is kind:  # A lazy module changes class on its first call, and keeps what that call built.
                _restore(vars(module), attributes)
                _restore(_compat.table_of(module, of_parameters=False), own_buffers)
        for buffer, old in contents:
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                if buffer.shape != old.shape:  # An observer of quantisation resizes its buffers on its first call.
                    buffer.data = old
                elif not torch.equal(buffer, old):
                    buffer.copy_(old)
