"""Makes a partial tensor with no model, and measures what is kept alive."""

import gc

import torch

from ragged_compile.core.stats import Ledger
from ragged_compile.partial.granules import Geometry, Table
from ragged_compile.partial.habit import Habit, Label, Origin, PartialRun
from ragged_compile.partial.memory import Memory
from ragged_compile.partial.recipe import Recipe, RecipeResult
from ragged_compile.partial.tensor import wrap


def partial_of(true, missing, stand_in=0):
    """`missing` broadcasts to the tensor's shape."""
    draft, origin = (
        true.masked_fill(missing, stand_in),
        Origin(PartialRun(Habit(), Ledger(), warns=False), Label("output")),
    )
    value = RecipeResult(Recipe(lambda: (true,), [], ()), 0, Geometry.of(draft))
    return wrap(draft, Memory(draft, lambda: Table.of(draft, missing), value, (origin,)))


def bytes_of_tensors():
    """Of all the storages that Python can reach."""
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and _has_memory(x))
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def _has_memory(x):
    return not x.is_meta and torch._C._has_storage(x)
