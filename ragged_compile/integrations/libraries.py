"""Finds the modules that a library's `encode`, `predict` or `generate` really calls."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ragged_compile.integrations import sentence_transformers
from ragged_compile.integrations.targets import is_a

_DEEPEST = 3  # A model is looked for this many attributes deep in a wrapper.
_LONGEST = 1000  # A longer list or dict holds data, and isn't searched.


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


def _contents(item: Any, nesting: int = _DEEPEST + 1) -> list[Any]:
    """Returns the item, or all that it holds if it is a list, a tuple or a dict."""
    if not issubclass(type(item), list | tuple | dict):
        return [item]
    parts = dict.values(item) if isinstance(item, dict) else item
    return [x for part in parts for x in _contents(part, nesting - 1)] if nesting and len(parts) <= _LONGEST else []


def _may_be_a_wrapper(item: Any) -> bool:
    """Anything that can be called is taken for a function, unless it is pydantic's, as LlamaIndex's embedders are."""
    kind = type(item)
    return not issubclass(kind, types.ModuleType) and (not callable(item) or hasattr(kind, "__pydantic_private__"))


def _held_by(wrapper: Any) -> list[nn.Module]:
    """Returns the models that another library's object holds, as an embedder of LangChain's does.

    A module with no weights, such as a loss, is no model.
    """
    seen, newest = {id(wrapper): wrapper}, [wrapper]
    for _ in range(_DEEPEST):
        states = (object.__getstate__(holder) for holder in newest if _may_be_a_wrapper(holder))
        parts = {id(part): _unwrapped(part) for state in states for part in _contents(state) if id(part) not in seen}
        seen, newest = seen | parts, list(parts.values())
    models = (x for x in seen.values() if issubclass(type(x), nn.Module))
    return list(dict.fromkeys(x for x in models if next(x.parameters(), None) is not None))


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
