"""A traceable stand-in for the hook that transformers adds with gradient checkpointing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile.integrations.targets import is_a

with torch.inference_mode(False):
    _LEARNED_ZERO = torch.zeros((), device="cpu", requires_grad=True)


def models_behind(forward: Any) -> list[nn.Module]:
    owner = getattr(forward, "__self__", forward)
    modules = owner.modules() if isinstance(owner, nn.Module) else ()
    return [module for module in modules if is_a(module, "transformers", "PreTrainedModel")]


def _give_gradient(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        return output.requires_grad_(True)
    return output + _LEARNED_ZERO if torch.is_grad_enabled() and not output.requires_grad else output


@contextlib.contextmanager
def _swapped(handles: list[Any]) -> Iterator[None]:
    tables = [handle.hooks_dict_ref() or {} for handle in handles]  # PEFT adds the hook again, and drops its old handle
    hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
    hooks = [entry for entry in hooks if getattr(entry[2], "__name__", "") == "make_inputs_require_grads"]
    try:
        for table, key, _ in hooks:
            table[key] = _give_gradient
        yield
    finally:
        for table, key, hook in hooks:
            table[key] = hook


def traceable_hooks(models: list[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Checkpointing hooks `requires_grad_` onto the embeddings, which breaks the graph when they are frozen."""
    handles = [handle for model in models for handle in vars(model).get("_require_grads_hooks", ())]
    return _swapped(handles) if handles else contextlib.nullcontext()
