"""Finds the modules that a library's `encode`, `predict` or `generate` really calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ragged_compile.integrations import sentence_transformers
from ragged_compile.integrations.targets import is_a


def _unwrapped(model: Any) -> Any:
    """A pipeline only holds its model, and a PEFT model's `generate` passes its own `forward` by."""
    if is_a(model, "transformers", "Pipeline"):
        if not isinstance(model.model, nn.Module):
            raise TypeError(f"this pipeline runs a {type(model.model).__name__}; load it with a PyTorch model")
        return _unwrapped(model.model)
    if is_a(model, "peft", "PeftModel"):
        return _unwrapped(model.get_base_model())
    if is_a(model, "peft", "PeftMixedModel", "BaseTuner"):
        return _unwrapped(model.model if is_a(model, "peft", "BaseTuner") else model.base_model)
    return model


def targets_of(model: Any) -> list[nn.Module]:
    """The modules whose `forward` gets compiled. Empty for a function, and for an object that we don't know."""
    model = _unwrapped(model)
    if not isinstance(model, nn.Module):
        return []
    return (
        list(map(_unwrapped, sentence_transformers.targets(model)))
        if sentence_transformers.is_model(model)
        else [model]
    )


def candidates_in(model: Any) -> list[nn.Module]:
    """Every module that is, or once was, a target."""
    inner = _unwrapped(model)
    if not isinstance(inner, nn.Module):
        return []
    return list(inner.modules()) if sentence_transformers.is_model(inner) else [inner]


def usual_call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """What people call with these arguments: `encode` or `predict` for texts, else the model itself."""
    given = args[0] if args else kwargs.get("input")
    if sentence_transformers.is_model(model) and not isinstance(given, Mapping | Tensor):
        method = model.predict if hasattr(model, "predict") else model.encode
        return functools.partial(method, show_progress_bar=False)
    return model


def calls_the_backbone_itself(module: nn.Module) -> bool:
    """TRL's `forward` then gives every row to a custom backward, so only the backbone alone can pack."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")
