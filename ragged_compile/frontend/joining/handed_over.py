"""Tells the tensors that a call only hands to its caller from those that the model has also kept somewhere."""

import collections
import gc
import sys
import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

_NOT_CONTAINERS = type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType, nn.Module, str
_DEEPEST = 8


def _contents(item: Any) -> list[Any]:
    return (
        [] if isinstance(item, (*_NOT_CONTAINERS, Tensor)) else list(filter(_may_hold_tensors, gc.get_referents(item)))
    )


def _may_hold_tensors(item: Any) -> bool:
    return isinstance(item, Tensor) or (gc.is_tracked(item) and not isinstance(item, _NOT_CONTAINERS))


def _within(roots: Sequence[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for _ in range(_DEEPEST):
        roots = list({id(item): item for item in roots if id(item) not in found}.values())
        found |= {id(item): item for item in roots}
        roots = [part for item in roots for part in _contents(item)]
    return found


def only_handed_over(box: list[Any], arguments: Any, other_references: int = 0) -> set[int]:
    """The ids of the tensors that nothing refers to but the result, which `box` holds, and the call's `arguments`.

    Eager code stores a tensor where no graph shows it, so this counts references. The caller of this holds the result
    `other_references` more times.
    """
    box.append([])  # nothing else refers to this, so its count is that of our own references
    given = _within([arguments])
    own = {key: item for key, item in given.items() if not isinstance(item, Tensor)}  # the caller's containers
    found = _within(box) | given
    del given
    inward = collections.Counter(id(part) for item in (box, *found.values()) for part in _contents(item))
    inward[id(box[0])] += other_references
    outward = {key: sys.getrefcount(found[key]) - inward[key] for key in found}
    least = outward[id(box.pop())]
    kept = _within([found[key] for key in found if outward[key] > least and key not in own])
    return {key for key in found if isinstance(found[key], Tensor) and key not in kept}
