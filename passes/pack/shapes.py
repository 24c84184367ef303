"""Works out the shapes that a tensor takes once it is packed. A padded [B, S, ...] becomes [1, T, ...]."""

import dataclasses

from torch import fx

from ragged_compile._compat import expression
from ragged_compile.ops.layout import Layout, factor_axes
from ragged_compile.passes.graph.nodes import is_tensor, shape, tensor_of, value
from ragged_compile.program import Spec


@dataclasses.dataclass(frozen=True)
class Form:
    """The two shapes of one packed tensor: [T, *features] as the gather makes it, and the shape that its ops see."""

    gathered: Spec
    position: int  # This is where T goes among the features.
    packed: Spec

    @staticmethod
    def of(node: fx.Node, padded: list[int], layout: Layout, sequences: int, columns: int) -> "Form":
        """Works the form out from the example's sizes, which is sound because feature sizes are specialised."""
        assert layout.column
        factors, axes = factor_axes(padded, layout, sequences, columns)
        features = [size for axis, size in enumerate(factors) if axis not in axes]
        packed, kind = list(padded), (tensor_of(node).dtype, tensor_of(node).device)
        for place, size in zip(layout, (sequences, columns), strict=True):
            if place:
                packed[place.dim] //= size
        position = axes[-1] - sum(axis < axes[-1] for axis in axes)
        return Form(Spec((1, *features), 0, *kind), position, Spec(tuple(packed), layout.column.dim, *kind))


def static_spec(node: fx.Node) -> Spec | None:
    """Returns the `Spec` of a tensor whose shape is fixed, or None. Only a weight or a buffer keeps its strides."""
    if not is_tensor(node) or not all(isinstance(size, int) for size in shape(node)):
        return None
    tensor = value(node)
    stride = tuple(map(expression, tensor.stride()))
    keeps_stride = node.meta.get("is_state") and all(isinstance(step, int) for step in stride)
    return Spec(shape(node), None, tensor.dtype, tensor.device, stride if keeps_stride else None)
