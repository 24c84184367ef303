"""Finds the modules that a library's `encode`, `predict` or `generate` really calls."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ragged_compile.integrations import sentence_transformers
from ragged_compile.integrations.targets import is_a

_DEEPEST = 3  # A model is looked for this many attributes deep in a wrapper.


def _unwrapped(model: Any) -> Any:
    """Returns the model inside any pipeline or PEFT wrapper.

    A pipeline only holds its model, and a PEFT model's `generate` bypasses the wrapper's own `forward`.
    """
    if is_a(model, "transformers", "Pipeline"):
        if not isinstance(model.model, nn.Module):
            raise TypeError(f"this pipeline runs a {type(model.model).__name__}; load it with a PyTorch model")
        return _unwrapped(model.model)
    if is_a(model, "peft", "PeftModel"):
        return _unwrapped(model.get_base_model())
    if is_a(model, "peft", "PeftMixedModel", "BaseTuner"):
        return _unwrapped(model.model if is_a(model, "peft", "BaseTuner") else model.base_model)
    return model


def _held_by(wrapper: Any, depth: int = _DEEPEST) -> list[nn.Module]:
    """Returns the models that another library's object holds, as an embedder of LangChain's does.

    Anything that can be called is taken for a function instead, unless it is one of pydantic's, as LlamaIndex's are.
    """
    private = getattr(wrapper, "__pydantic_private__", None) or {}
    if not depth or inspect.ismodule(wrapper) or (callable(wrapper) and not private):
        return []
    parts = [*getattr(wrapper, "__dict__", {}).values(), *private.values()]
    models = [model for part in parts if isinstance(model := _unwrapped(part), nn.Module)]
    return list(dict.fromkeys(models or [model for part in parts for model in _held_by(part, depth - 1)]))


def targets_of(model: Any) -> list[nn.Module]:
    """Returns the modules whose `forward` gets compiled. A function has none."""
    model = _unwrapped(model)
    if not isinstance(model, nn.Module):
        return list(dict.fromkeys(target for held in _held_by(model) for target in targets_of(held)))
    if sentence_transformers.is_model(model):
        return list(map(_unwrapped, sentence_transformers.targets(model)))
    return [model]


def candidates_in(model: Any) -> list[nn.Module]:
    """Returns every module of `model` that is a target, or that may have been one when it was compiled."""
    inner = _unwrapped(model)
    if not isinstance(inner, nn.Module):
        return [candidate for held in _held_by(inner) for candidate in candidates_in(held)]
    return list(inner.modules()) if sentence_transformers.is_model(inner) else [inner]


def usual_call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns what a user would call with these arguments: `encode` or `predict` for texts, or else the model."""
    given = args[0] if args else kwargs.get("input")
    if sentence_transformers.is_model(model) and not isinstance(given, Mapping | Tensor):
        method = model.predict if hasattr(model, "predict") else model.encode
        return functools.partial(method, show_progress_bar=False)
    return model


def calls_the_backbone_itself(module: nn.Module) -> bool:
    """Returns whether TRL has replaced the module's `forward` with one that calls the backbone directly.

    That `forward` gives every row to a custom backward, so the backbone can pack only if it is compiled alone.
    """
    function = getattr(vars(module).get("forward"), "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")
