"""Forms of select and unpack that read nothing from the device, so that they can be traced and fused.

They serve a program with one row set.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile.kernels.attention.triton.marks import Mark
from ragged_compile.ops import attention, unpack
from ragged_compile.ops.layout import Places, Rows, factor_axes, layout_of
from ragged_compile.ops.row_expressions import Evaluator, resolve
from ragged_compile.ops.select import Selection, Selector


class DeviceSelection:
    """Takes the place of a `Selection` in a lean call.

    `places` and `positions` come from the planner, once it has run.
    """

    def __init__(
        self, selector: Selector, values: Sequence[Any], space: int, places: Any = None, positions: Any = None
    ) -> None:
        self._selector, self._space, self._places, self._positions = selector, space, places, positions
        shapes = [(resolve(each.sequences, values), resolve(each.columns, values)) for each in selector.spaces]
        reads = {atom: atom.read(values, *shapes[atom.space]) for atom in selector.reads}
        self.shape, device = shapes[space], selector.spaces[space].device
        if any(read.device != device for read in reads.values()):
            raise ValueError("a mask is on the host, where it can be planned without waiting")
        self._evaluate = Evaluator(values, shapes, reads, device)

    def marks(self) -> Tensor:
        """Returns each token's `Mark` bits under each mask, which is what `DevicePlanner.plan` takes."""
        packed, planes = self._selector.spaces[self._space].packed, []
        for mask in self._selector.masks:
            needs = {
                Mark.PACKED: packed,
                Mark.KEY: mask.keys,
                Mark.ASKS: mask.queries,
                Mark.MUST_SEE: mask.must_see_a_key,
            }
            bits = (self._evaluate(need, self._space).to(torch.uint8) * int(at) for at, need in needs.items())
            planes.append(sum(bits))
        return torch.stack(planes).contiguous()  # type: ignore[arg-type]

    def rows(self, space: int) -> Rows:
        return Rows(*self.shape, 0, self._places, positions=self._positions)

    def dropped(self, space: int, need: int) -> Tensor:
        return ~self._evaluate(self._selector.kept[need], space)


def _unpack(
    packed: Tensor, rows: Rows, dropped: Tensor | None, places: Places, shape: list[int], order: list[int]
) -> Tensor:
    """Does what `unpack` does, but as a gather, so that one kernel writes the whole result."""
    assert rows.positions is not None
    kept = rows.positions >= 0 if dropped is None else (rows.positions >= 0) & ~dropped
    fetched = packed[rows.positions.clamp(min=0)].masked_fill(~kept[(..., *[None] * (packed.ndim - 1))], 0)
    sizes, axes = factor_axes(shape, layout_of(places), rows.sequences, rows.columns)
    first = [sizes[axis] for axis in axes] + [size for axis, size in enumerate(sizes) if axis not in axes]
    padded = fetched.reshape(first).movedim(list(range(len(axes))), axes).reshape(shape)
    return padded.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


# In a lean call, a program's eager steps call these in place of the ops that take a selection or make a plan.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    Selection.rows: DeviceSelection.rows,
    Selection.dropped: DeviceSelection.dropped,
    Selection.unneeded: DeviceSelection.dropped,
    Selection.plan_inputs: lambda *unused: (None, None, None),
    attention.plan: lambda *unused: (None, None),
    unpack.unpack: _unpack,
}
