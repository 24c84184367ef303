"""What the integrations share. They know a library's classes by name, so none of them imports it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

PadRowTest = Callable[[Sequence[Any], Mapping[str, Any]], bool]  # of a forward's args and kwargs


class Target(NamedTuple):
    """A module whose `forward` gets compiled."""

    module: nn.Module
    reads_pad_rows: PadRowTest | None = None  # whether the library will, from this call's outputs


def is_a(item: Any, package: str, *names: str) -> bool:
    """`isinstance`, for a class of `package` with one of these names."""
    return any(kind.__name__ in names and kind.__module__.partition(".")[0] == package for kind in type(item).__mro__)
