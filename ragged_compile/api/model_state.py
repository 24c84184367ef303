"""Undoes what made-up calls do to a model, such as a change to a batch norm's statistics in training mode."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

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


@contextlib.contextmanager
def keeping_state(model: Any) -> Iterator[None]:
    """Restores a model's buffers and attributes when the block ends. A flag may tell of a buffer, so both go back."""
    roots = targets_of(_compat.original_module(model)) or models_of(uncompiled(model))
    modules = [module for root in roots for module in root.modules()]
    tables = [(table, dict(table)) for x in modules for table in (vars(x), _compat.table_of(x, of_parameters=False))]
    buffers = (x for root in roots for x in root.buffers() if type(x) is Tensor and x.layout == torch.strided)
    kept = [(x, x.clone()) for x in buffers if not x.is_meta]
    try:
        yield
    finally:
        for table, attributes in tables:
            _restore(table, attributes)
        for buffer, old in kept:
            if buffer.shape == old.shape and not torch.equal(buffer, old):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(old)
