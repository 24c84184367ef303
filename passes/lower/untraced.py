"""Handles the functions that Dynamo leaves whole in a graph, such as a user's under `allow_in_graph`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import fx

from ragged_compile import _compat

OP_HOMES = "torch", "_operator", "math", "builtins"  # These modules' functions are a graph's ordinary ops.
_STATELESS_HOMES = *OP_HOMES, "einops", "einx", "transformers", "torchao", "ragged_compile"


def _is_from_a_library(item: Any) -> bool:
    return (callable(item) or inspect.ismodule(item)) and _compat.is_from(item, *_STATELESS_HOMES)


def may_read_unguarded_state(target: Any) -> bool:
    """Tells whether this is a user's function that Dynamo didn't look into, and that reads more than its arguments.

    Lowering would freeze what it reads, and no guard would notice a change.
    """
    if _is_from_a_library(target):
        return False
    if not inspect.isfunction(target) or any(map(inspect.iscode, target.__code__.co_consts)):
        return True
    outside, defaults = inspect.getclosurevars(target), inspect.signature(target, follow_wrapped=False).parameters
    held = [x.default for x in defaults.values() if not isinstance(x.default, int | float | str | None | type)]
    return not all(map(_is_from_a_library, [*held, *outside.globals.values(), *outside.nonlocals.values()]))


def _under_a_name_of_its_own(function: Callable[..., Any]) -> Callable[..., Any]:
    def untraced(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    untraced.__wrapped__ = function  # type: ignore[attr-defined]
    return untraced


def call_wrappers_themselves(module: fx.GraphModule) -> None:
    """Renames each wrapper that has taken the name of one of torch's functions, as `functools.wraps` makes it do.

    A graph's code calls torch's functions by their names, so it would skip the wrapper.
    """
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in part.graph.nodes:
            claims_torch = inspect.isfunction(node.target) and str(node.target.__module__).startswith("torch")
            if claims_torch and not _compat.is_from(node.target, *_STATELESS_HOMES):
                node.target = _under_a_name_of_its_own(node.target)
                part.recompile()
