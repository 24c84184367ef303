"""A test of an object's class by name, which lets the integrations avoid importing their libraries."""

from typing import Any


def is_a(item: Any, package: str, *names: str) -> bool:
    """Returns whether `item` is an instance of a class of `package` that has one of these names."""
    return any(kind.__name__ in names and kind.__module__.partition(".")[0] == package for kind in type(item).__mro__)
