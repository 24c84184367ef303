"""How the axes of an op's result line up with those of one operand."""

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
    """For each axis of the result, the operand's axis."""

    axes: tuple[int | Apart, ...]

    def to_operand(self, place: Place, size: Any) -> Place | Apart:
        axis = self.axes[place.dim]
        return axis if isinstance(axis, Apart) else Place(axis, place.inner)

    def to_result(self, place: Place, size: Any) -> Place | Apart:
        return Place(self.axes.index(place.dim), place.inner) if place.dim in self.axes else MIXED


@dataclasses.dataclass(frozen=True)
class Reshaped:
    """The elements keep their order. A factor survives if one axis holds it whole."""

    operand: tuple[Any, ...]
    result: tuple[Any, ...]

    def to_operand(self, place: Place, size: Any) -> Place | Apart:
        return _relocate(place, size, self.result, self.operand)

    def to_result(self, place: Place, size: Any) -> Place | Apart:
        return _relocate(place, size, self.operand, self.result)


@dataclasses.dataclass(frozen=True)
class Tiled:
    """The first axis of the result holds several operands, each `extent` long. A factor within one survives."""

    extent: Any

    def to_operand(self, place: Place, size: Any) -> Place | Apart:
        return place if place.dim or quotient(self.extent, place.inner * size) is not None else MIXED

    to_result = to_operand


@functools.lru_cache(maxsize=4096)
def quotient(dividend: Any, divisor: Any) -> Any:
    """The exact quotient of two sizes, or None."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    result = sympy.cancel(sympy.sympify(dividend) / divisor)
    if result.as_numer_denom()[1] != 1:
        return None
    return result if result.free_symbols else int(result)


def _relocate(place: Place, size: Any, source: tuple[Any, ...], target: tuple[Any, ...]) -> Place | Apart:
    stride = place.inner * math.prod(source[place.dim + 1 :])
    for dim, extent in enumerate(target):
        inner = quotient(stride, math.prod(target[dim + 1 :]))
        if inner is not None and quotient(extent, inner * size) is not None:
            return Place(dim, inner)
    return MIXED


Link = Aligned | Reshaped | Tiled


def broadcast(source: tuple[Any, ...], result: tuple[Any, ...]) -> tuple[int | Apart, ...]:
    missing = len(result) - len(source)
    return tuple(
        BROADCAST if axis < 0 or (source[axis] == 1 and size != 1) else axis
        for axis, size in enumerate(result, start=-missing)
    )
