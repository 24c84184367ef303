"""Forms of select and unpack that read nothing from the device, so that they can be traced and fused.

They serve a program with one row set, and perhaps a narrow one within it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.kernels.attention.triton.marks import Mark
from ragged_compile.ops import attention, unpack
from ragged_compile.ops.layout import Places, Rows, factor_axes, layout_of
from ragged_compile.ops.row_expressions import Evaluator, Need, concrete, resolve
from ragged_compile.ops.select import Selection, Selector


class Planned(NamedTuple):
    """What the planner has written for a call. A step that doesn't read one of these is traced without it."""

    places: Any = None  # It has the sequence and the column of each packed row.
    narrowing: Any = None  # It has the packed row of each narrow row.
    positions: Any = (None, None)  # They are each token's packed row and its narrow row, or -1 where it has none.


class DeviceSelection:
    """Takes the place of a `Selection` in a lean call."""

    def __init__(self, selector: Selector, values: Sequence[Any], space: int, planned: Planned) -> None:
        self._selector, self._values, self._space, self._planned = selector, values, space, planned
        shapes = [(resolve(each.sequences, values), resolve(each.columns, values)) for each in selector.spaces]
        reads = {atom: atom.read(values, *shapes[atom.space]) for atom in selector.reads}
        self.shape, device = shapes[space], selector.spaces[space].device
        if any(read.device != device for read in reads.values()):
            raise ValueError("a mask is on the host, where it can be planned without waiting")
        self._evaluate = Evaluator(values, shapes, reads, device)

    def marks(self) -> Tensor:
        """Returns each token's `Mark` bits under each mask, which is what `DevicePlanner.plan` takes.

        A narrow set comes last, as the keys of one more mask. That mask's key index is then the narrowing.
        """
        spaces = self._selector.spaces
        planes = [
            {Mark.KEY: x.keys, Mark.ASKS: x.queries, Mark.MUST_SEE: x.must_see_a_key} for x in self._selector.masks
        ]
        planes += [{Mark.KEY: each.packed} for each in spaces if each.within == self._space]

        def bits(needs: dict[Mark, Need]) -> Any:
            return sum(self._evaluate(need, self._space).to(torch.uint8) * int(at) for at, need in needs.items())

        return torch.stack([bits({Mark.PACKED: spaces[self._space].packed} | each) for each in planes]).contiguous()

    def omitted(self) -> list[Any]:
        """Returns the marks of each kind of rows that the outputs lack, each followed by its layout's inner sizes."""
        found: list[Any] = []
        for kind in self._selector.boundary.kinds_omitted:
            found.append(self._evaluate(kind.rows, kind.space).clone(memory_format=torch.contiguous_format))
            found += [place.inner for place in concrete(kind.layout, self._values) if place]
        return found

    def rows(self, space: int) -> Rows:
        places, narrowing, positions = self._planned
        is_narrow = space != self._space
        return Rows(*self.shape, 0, places[narrowing] if is_narrow else places, positions=positions[int(is_narrow)])

    def narrowing(self, wide: int, narrow: int) -> Tensor:
        return self._planned.narrowing.long()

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
    Selection.narrowing: DeviceSelection.narrowing,
    Selection.dropped: DeviceSelection.dropped,
    Selection.unneeded: DeviceSelection.dropped,
    Selection.plan_inputs: lambda *unused: (None, None, None),
    attention.plan: lambda *unused: (None, None),
    unpack.unpack: _unpack,
}
