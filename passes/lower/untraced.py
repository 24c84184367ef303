"""Handles the functions that Dynamo leaves whole in a graph, such as a user's under `allow_in_graph`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from ragged_compile import _compat

OP_HOMES = "torch", "_operator", "math", "builtins"  # These modules' functions are a graph's ordinary ops.
_STATELESS_HOMES = *OP_HOMES, "einops", "einx", "transformers", "torchao", "ragged_compile"


def _is_a_librarys_code(item: Any) -> bool:
    """Tells whether an item is a library's module, class or function. An object, such as a layer, has state."""
    is_code = inspect.ismodule(item) or inspect.isclass(item) or inspect.isfunction(item) or inspect.isbuiltin(item)
    return (is_code or bool(_compat.overloads_of(item))) and _compat.is_from(item, *_STATELESS_HOMES)


def _called_by(node: fx.Node) -> list[Any]:
    """Returns the node's function, and whatever `torch.Tensor` has for the method or the operator that it names."""
    name = str(getattr(node.target, "__name__", node.target)).strip("_")
    names = [str(node.target)] if node.op == "call_method" else []
    names += [f"__{name}__", f"__r{name}__"] if _compat.is_from(node.target, "_operator") else []
    methods = [vars(Tensor)[name] for name in names if name in vars(Tensor)]
    return [node.target, *methods] if node.op == "call_function" else methods


def may_read_unguarded_state(node: fx.Node) -> bool:
    return any(map(_reads_more_than_its_arguments, _called_by(node)))


def _reads_more_than_its_arguments(target: Any) -> bool:
    """Tells whether this is a user's function that Dynamo didn't look into, and that reads more than its arguments.

    Lowering would freeze what it reads, and no guard would notice a change.
    """
    if _compat.is_from(target, *_STATELESS_HOMES) and not isinstance(getattr(target, "__self__", target), nn.Module):
        return False
    if not inspect.isfunction(target) or any(map(inspect.iscode, target.__code__.co_consts)):
        return True
    outside, defaults = inspect.getclosurevars(target), inspect.signature(target, follow_wrapped=False).parameters
    held = [x.default for x in defaults.values() if not isinstance(x.default, int | float | str | None | type)]
    return not all(map(_is_a_librarys_code, [*held, *outside.globals.values(), *outside.nonlocals.values()]))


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
