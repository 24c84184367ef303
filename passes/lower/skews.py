"""Recognises Transformer-XL's relative shift, whose reshapes hide that each row keeps its own scores.

x.view(..., W, Q)[..., 1:, :].view(..., Q, W - 1)[..., :K]   ->   skew(x, offset=Q, width=K)
"""

import math
from typing import Any

from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.ops.relative_positions import skew
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import Builder, argument, is_tensor, operand, packet, redirect, shape, value

_LONGEST = 8  # A chain of more ops than this isn't followed.


def _start_of(window: fx.Node, build: Builder) -> Any:
    """Returns where a slice starts, or None unless its step is 1 and its start is known not to be negative."""
    start = argument(window, "start") or 0
    start = expression(value(start)) if isinstance(start, fx.Node) else start
    return start if argument(window, "step") == 1 and build.can_compute(start) and build.holds(start, 0) else None


def _source(end: fx.Node, build: Builder) -> tuple[fx.Node, Any] | None:
    """Returns the tensor that `end` is a relative shift of, and the shift's offset, or None.

    It follows `end[..., i, j]` back through slices, reshapes and pads, as element `offset + i * pitch + j` of the
    flattened trailing axes.
    """
    (*leading, rows, pitch), offset, node = shape(end), 0, end
    is_padded = False
    for _ in range(_LONGEST):
        if packet(node) not in (aten.slice, aten.reshape, aten.pad):
            return None
        if list(shape(operand(node))[: len(leading)]) != leading:
            return None
        inner = shape(operand(node))[len(leading) :]
        if packet(node) is aten.slice:
            axis, start = argument(node, "dim") % len(shape(node)) - len(leading), _start_of(node, build)
            if start is None or is_padded:  # The pad's zeros would stand where this slice cut values off.
                return None
            has_same_pitch = len(inner) == 2 and pitch == shape(node)[-1]
            if axis == 0:
                offset += start * math.prod(inner[1:])
            elif has_same_pitch and (skipped := rules.quotient(offset, pitch)) is not None:
                offset, pitch = skipped * inner[1] + start, inner[1]
            else:
                return None
        elif packet(node) is aten.pad:
            widths = argument(node, "pad")
            is_zeros = argument(node, "mode") == "constant" and not argument(node, "value")
            if len(inner) != 1 or widths[0] != 0 or any(width != 0 for width in widths[2:]) or not is_zeros:
                return None
            if not build.holds(shape(node)[-1], inner[0]):
                return None
            is_padded = True
        elif len(inner) == 2 and inner[0] == rows and rules.quotient(inner[1], pitch + 1) == 1:
            return operand(node), offset
        node = operand(node)
    return None


def recognise_skews(build: Builder) -> None:
    for node in list(reversed(build.graph.nodes)):  # Going backwards finds the longest chain.
        if not (packet(node) in (aten.slice, aten.reshape) and node.users and is_tensor(node) and len(shape(node)) > 2):
            continue
        if not (build.can_compute(*shape(node)) and (found := _source(node, build.before(node)))):
            continue
        (source, offset), (rows, width) = found, shape(node)[-2:]
        whole = shape(source)[-1]
        bounds = (offset, rows - 1), (2 * whole, offset + width), (whole - 1, width)
        if rows == 1 or not all(build.holds(larger, smaller) for larger, smaller in bounds):
            continue
        reach = 1 if build.holds(whole, offset + width) else 2
        overruns = not build.holds(rows, offset)
        redirect(node, build.respell(node, skew, source, *build.sizes((offset, width)), reach, overruns))
