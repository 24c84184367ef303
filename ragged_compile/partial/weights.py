"""Protects unfinished outputs when the weights that their recipes borrow are about to change."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ragged_compile import _compat
from ragged_compile.partial.finish import finish_unread
from ragged_compile.partial.memory import Memory, unfinished
from ragged_compile.partial.recipe import Recipe, in_running_order


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {_compat.storage_id(x) for x in tensors if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided}


def _resting_on(test: Callable[[Recipe], bool]) -> list[Memory]:
    """Finds the unfinished memories whose recipe, or an ancestor of that, passes the test."""
    memories = {memory: memory.value.recipe for memory in unfinished() if memory.value}
    found: set[Recipe] = set()
    for recipe in in_running_order(memories.values()):
        if test(recipe) or not found.isdisjoint(recipe.parents):
            found.add(recipe)
    return [memory for memory, recipe in memories.items() if recipe in found]


def before_changing(tensors: Iterable[Tensor], why: str) -> None:
    """Finishes every output whose recipe borrows one of these tensors."""
    if unfinished():
        storages = _storages(tensors)
        if memories := _resting_on(lambda recipe: recipe.borrows(storages)):
            finish_unread(memories, why)


class _Steps:
    """The count of the optimiser steps that have ended."""

    ended = 0  # Only ends are counted, since one optimiser's step may call another's, and that is still the same step.

    @staticmethod
    def count(*unused: Any) -> None:
        _Steps.ended += 1


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Gives unfinished outputs one shared copy of the old weights, since an output is often read just after its step.

    An output that is still alive at the next step is finished, so that there is never more than one such copy.
    """
    if not unfinished():
        return
    storages = _storages(x for group in optimizer.param_groups for x in group["params"] if x.requires_grad)
    step = _Steps.ended

    def has_outlived_a_step(recipe: Recipe) -> bool:
        return any(at < step and key in storages for key, at in recipe.kept_storages.items())

    if old := _resting_on(has_outlived_a_step):
        finish_unread(old, "before the second optimiser step that it outlived")
    copies: dict[int, torch.UntypedStorage] = {}

    def copy_storage(weight: Tensor) -> torch.UntypedStorage:
        if (key := _compat.storage_id(weight)) not in copies:
            copies[key] = weight.untyped_storage().clone()
        return copies[key]

    # If the copy doesn't fit, the step goes on, and only a later read of those outputs raises.
    with contextlib.suppress(torch.OutOfMemoryError), _compat.ordinary_dispatch(), torch.no_grad():
        for recipe in in_running_order(memory.value.recipe for memory in unfinished() if memory.value):
            if recipe.borrows(storages):
                recipe.keep(storages, step, copy_storage)


def _state_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


@torch.compiler.disable
def _before_converting(module: nn.Module, fn: Callable[[Tensor], Tensor], *unused: Any, **settings: Any) -> None:
    """Finishes the outputs that borrow a module's weights, if `fn` would really move them.

    Libraries often call `.to()` with the device that a model is already on, so a sample tensor is converted first.
    """
    kinds = {(x.dtype, x.device) for x in _state_of(module)} if unfinished() else ()
    for dtype, device in kinds:
        address = (sample := torch.zeros(1, dtype=dtype, device=device)).data_ptr()
        if fn(sample) is not sample or sample.data_ptr() != address:
            return before_changing(_state_of(module), "before its weights were moved")


@torch.compiler.disable
def _before_loading(module: nn.Module, *unused: Any, **settings: Any) -> None:
    before_changing(_state_of(module) if unfinished() else (), "before load_state_dict")


@functools.cache
def watch_weights() -> None:
    """Hooks into optimiser steps, `load_state_dict` and conversions such as `.to()`, once for the process."""
    _compat.patches.CONVERTING.install(_compat.patches.preceded_by(_before_converting))
    _compat.patches.LOADING.install(_compat.patches.preceded_by(_before_loading))
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_Steps.count))
