"""What the integrations share. They know a library's classes by name, so none of them imports it."""

from typing import Any


def is_a(item: Any, package: str, *names: str) -> bool:
    """`isinstance`, for a class of `package` with one of these names."""
    return any(kind.__name__ in names and kind.__module__.partition(".")[0] == package for kind in type(item).__mro__)
