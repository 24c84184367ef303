"""Methods that stand in a compiled model's modules, and in no other model's."""

import copy
import operator
import types
from collections.abc import Callable
from typing import Any

from torch import nn


class Override:
    """Kept in a module's `__dict__`, over a method of its class. A pickle holds the plain method."""

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.module, self.name, self.function = module, name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        return Override(copy.deepcopy(self.module, memo), self.name, self.function)

    def __reduce__(self) -> Any:
        return operator.getitem, ((types.MethodType(getattr(type(self.module), self.name), self.module),), 0)


def add(module: nn.Module, name: str, function: Callable[..., Any]) -> list[Override]:
    """Leaves alone a method that the user, or another library, has replaced."""
    plain, current = types.MethodType(getattr(type(module), name), module), vars(module).get(name)
    if current is not None and current != plain:  # a pickle leaves the plain one there
        return []
    setattr(module, name, Override(module, name, function))
    return [getattr(module, name)]


def remove(overrides: list[Override]) -> None:
    for override in overrides:
        if vars(override.module).get(override.name) is override:
            delattr(override.module, override.name)
