"""Links, which say how the axes of an op's result line up with those of one operand.

An axis may hold several factors: [B * S] holds the sequence and the column. Given the `Place` and the size of one
factor, a link's `to_operand` and `to_result` return its place on the other side of the op, or why it has none.
"""

import dataclasses
import enum
import functools
import math
from typing import Any

import sympy

from ragged_compile.ops.layout import Place


class Apart(enum.Enum):
    """A result axis that lines up with no axis of the operand."""

    BROADCAST = "the same elements serve every position"
    MIXED = "the op reads across this axis"


BROADCAST, MIXED = Apart.BROADCAST, Apart.MIXED


@dataclasses.dataclass(frozen=True)
class Aligned:
    """A link that gives, for each axis of the result, the axis of the operand that lines up with it."""

    axes: tuple[int | Apart, ...]

    def to_operand(self, place: Place, size: Any) -> Place | Apart:
        axis = self.axes[place.dim]
        return axis if isinstance(axis, Apart) else Place(axis, place.inner)

    def to_result(self, place: Place, size: Any) -> Place | Apart:
        return Place(self.axes.index(place.dim), place.inner) if place.dim in self.axes else MIXED


@dataclasses.dataclass(frozen=True)
class Reshaped:
    """The link of a reshape, whose elements keep their order. A factor survives if one axis holds all of it."""

    operand: tuple[Any, ...]
    result: tuple[Any, ...]

    def to_operand(self, place: Place, size: Any) -> Place | Apart:
        return _relocate(place, size, self.result, self.operand)

    def to_result(self, place: Place, size: Any) -> Place | Apart:
        return _relocate(place, size, self.operand, self.result)


@dataclasses.dataclass(frozen=True)
class Tiled:
    """The link of a result whose first axis holds several operands, each `extent` long.

    A factor survives if it lies within one operand.
    """

    extent: Any

    def to_operand(self, place: Place, size: Any) -> Place | Apart:
        return place if place.dim or quotient(self.extent, place.inner * size) is not None else MIXED

    to_result = to_operand


@functools.lru_cache(maxsize=4096)
def quotient(dividend: Any, divisor: Any) -> Any:
    """Returns the exact quotient of two sizes, or None if there is none."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    result = sympy.cancel(sympy.sympify(dividend) / divisor)
    if result.as_numer_denom()[1] != 1:
        return None
    return result if result.free_symbols else int(result)


def _relocate(place: Place, size: Any, source: tuple[Any, ...], target: tuple[Any, ...]) -> Place | Apart:
    """Returns where a factor of the shape `source` lies after a reshape to `target`, or MIXED if it is cut apart."""
    stride = place.inner * math.prod(source[place.dim + 1 :])
    for dim, extent in enumerate(target):
        inner = quotient(stride, math.prod(target[dim + 1 :]))
        if inner is not None and quotient(extent, inner * size) is not None:
            return Place(dim, inner)
    return MIXED


Link = Aligned | Reshaped | Tiled


def broadcast(source: tuple[Any, ...], result: tuple[Any, ...]) -> tuple[int | Apart, ...]:
    """Returns, for each axis of `result`, the axis of `source` that broadcasting lines up with it, or BROADCAST."""
    missing = len(result) - len(source)
    return tuple(
        BROADCAST if axis < 0 or (source[axis] == 1 and size != 1) else axis
        for axis, size in enumerate(result, start=-missing)
    )
