"""A traceable stand-in for the hook that transformers adds with gradient checkpointing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.integrations.targets import is_a

_KEY = -1  # Our hook's key in a module's table of hooks. No real handle has this id.

with torch.inference_mode(False):
    _LEARNED_ZERO = torch.zeros((), device="cpu", requires_grad=True)


def models_behind(forward: Any) -> list[nn.Module]:
    """Returns the transformers models inside the module that `forward` is, or is a method of."""
    owner = getattr(forward, "__self__", forward)
    modules = owner.modules() if isinstance(owner, nn.Module) else ()
    return [module for module in modules if is_a(module, "transformers", "PreTrainedModel")]


def _give_gradient(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Makes the embeddings' output require a gradient. Under Dynamo, it does so by adding a zero that requires one."""
    if not torch.compiler.is_dynamo_compiling():
        return output.requires_grad_(True)
    return output + _LEARNED_ZERO if torch.is_grad_enabled() and not output.requires_grad else output


def _is_the_librarys(hook: Any) -> bool:
    has_its_name = getattr(hook, "__name__", "") == "make_inputs_require_grads"
    return has_its_name and _compat.is_from(hook, "transformers", "peft", "trl")


@contextlib.contextmanager
def _swapped(handles: list[Any]) -> Iterator[None]:
    """Replaces the library's hook with `_give_gradient` for one call, in the tables that these handles point to.

    PEFT adds the hook again, and TRL does so on every step. All the copies become one hook under one key, or each new
    copy would cause a recompile.
    """
    tables = {id(table): table for handle in handles if (table := handle.hooks_dict_ref())}
    saved = [(table, dict(table)) for table in tables.values() if any(map(_is_the_librarys, table.values()))]
    try:
        for table, hooks in saved:
            table.clear()
            for key, hook in hooks.items():
                table.update({_KEY: _give_gradient} if _is_the_librarys(hook) else {key: hook})
        yield
    finally:
        for table, hooks in saved:
            now = {key: hook for key, hook in table.items() if key != _KEY}
            table.clear()
            table.update({key: hook for key, hook in hooks.items() if key in now or _is_the_librarys(hook)} | now)


def traceable_hooks(models: list[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Dynamo can trace the models' hooks for gradient checkpointing.

    Checkpointing adds a hook that calls `requires_grad_` on the embeddings' output, which breaks the graph when the
    embeddings are frozen.
    """
    handles = [handle for model in models for handle in vars(model).get("_require_grads_hooks", ())]
    return _swapped(handles) if handles else contextlib.nullcontext()
