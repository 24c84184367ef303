"""Tells a library's code from a user's. `__module__` alone can't, since `functools.wraps` copies it to a wrapper."""

import inspect
from typing import Any


def _home_of(item: Any) -> str:
    if inspect.ismodule(item):
        return item.__name__
    if inspect.isfunction(item):
        return item.__globals__.get("__name__", "")
    if inspect.isbuiltin(item) or inspect.ismethoddescriptor(item):  # Most of torch's native functions name no module.
        return getattr(item, "__module__", None) or "torch"
    return (item if inspect.isclass(item) else type(item)).__module__


def is_from(item: Any, *packages: str) -> bool:
    """Tells whether these packages define an item, and also everything that it wraps."""
    item = item.__func__ if inspect.ismethod(item) else item
    if not f"{_home_of(item)}.".startswith(tuple(f"{package}." for package in packages)):
        return False
    inner = inspect.getattr_static(item, "__wrapped__", None)
    return inner is None or is_from(inner, *packages)
