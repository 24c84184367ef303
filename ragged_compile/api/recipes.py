"""Describes a warm-up call as JSON, so that a saved program that has gone stale can be compiled again.

Such a recipe keeps shapes and settings, but none of the user's texts or token ids.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ragged_compile.frontend.saving.modes import Modes

# Strings are kept only under these keywords. Any other string may be a user's text.
_SETTINGS = "generate", "task", "prompt_name", "output_value", "precision"


def _described(item: Any, is_setting: bool = False) -> Any:
    """Describes an argument as JSON, and raises `TypeError` if it can't.

    A tensor becomes its shape, dtype, device and a fill of 0 or 1. A text becomes its number of words.
    """
    if isinstance(item, Tensor):
        fill = int(bool(item.numel() and item.any())) if not item.is_floating_point() else 0
        return {
            "tensor": list(item.shape),
            "dtype": str(item.dtype).removeprefix("torch."),
            "device": str(item.device),
            "fill": fill,
        }
    if isinstance(item, Mapping):
        return {"dict": {str(key): _described(value, is_setting or key in _SETTINGS) for key, value in item.items()}}
    if isinstance(item, list | tuple):
        return {"list" if isinstance(item, list) else "tuple": [_described(value, is_setting) for value in item]}
    if isinstance(item, str) and not is_setting:
        return {"words": len(item.split())}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise TypeError(type(item).__name__)


def _made(item: Any) -> Any:
    """Makes a dummy argument from its description."""
    match item:
        case {"tensor": sizes, "dtype": dtype, "device": device, "fill": fill}:
            return torch.full(sizes, fill, dtype=getattr(torch, dtype), device=device)
        case {"dict": parts}:
            return {name: _made(part) for name, part in parts.items()}
        case {"list": parts} | {"tuple": parts}:
            return (list if "list" in item else tuple)(map(_made, parts))
        case {"words": count}:
            return " ".join(["a"] * count)
    return item


def recipe_of(args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Returns the recipe of a call under the current modes, or None if JSON can't describe an argument."""
    try:
        return {"args": _described(tuple(args)), "kwargs": _described(kwargs), "modes": Modes.now()._asdict()}
    except TypeError:
        return None


def call_of(recipe: Mapping[str, Any]) -> tuple[Modes, Any, Any]:
    """Returns the modes, the dummy arguments and the dummy keywords with which to repeat a recipe's call."""
    modes = Modes(*(recipe["modes"][name] for name in Modes._fields))
    with modes.entered():
        return modes, _made(recipe["args"]), _made(recipe["kwargs"])
