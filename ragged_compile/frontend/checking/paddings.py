"""Finds the padding positions at which a packed run's results may hold zeros where the padded graph's don't."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile.frontend.checking.sizes import Sizes, rows_in
from ragged_compile.frontend.variant import GraphRun
from ragged_compile.ops.layout import tokens_first
from ragged_compile.ops.row_expressions import ALL
from ragged_compile.passes.graph.nodes import is_tensor, outputs, value
from ragged_compile.passes.lower.mutation import final_writes, written_inputs


@dataclasses.dataclass(frozen=True)
class Padding:
    """A tensor that a graph handed out, and the rows of it that may hold zeros."""

    tensor: Tensor
    by_token: Callable[[Tensor], Tensor]  # It views a tensor of this shape as [sequences, columns, ...].
    dropped: Tensor

    def within(self, view: Tensor) -> Tensor:
        """Marks the elements of those rows in `view`, which may be any view of the tensor."""
        size = self.tensor.untyped_storage().nbytes() // self.tensor.itemsize
        flags = torch.zeros(size, dtype=torch.bool, device=view.device)
        own = flags.as_strided(self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset())
        self.by_token(own)[self.dropped] = True
        return flags.as_strided(view.shape, view.stride(), view.storage_offset())


def paddings_of(run: GraphRun) -> Iterator[Padding]:
    """Yields a `Padding` for each output or written argument that the run may have left rows out of."""
    needs, selection = run.variant.needs, run.selection
    if not (needs and selection):
        return
    graph = needs.analysis.module.graph
    size = Sizes(graph, run.arguments)
    inputs, writes, returned = graph.find_nodes(op="placeholder"), final_writes(graph), outputs(graph)
    wholes = dict(zip((inputs[at] for at in written_inputs(graph)), run.results[len(returned) :], strict=True))

    def written(part: fx.Node) -> Any:
        if is_tensor(part) and part not in wholes:
            return part.target(*fx.map_arg(part.args, written))  # type: ignore[operator]
        return wholes[part] if part in wholes else size(_compat.expression(value(part)))

    handed_out = [*zip(returned, run.results, strict=False), *((new, written(part)) for part, new in writes.items())]
    for node, tensor in handed_out:
        if isinstance(node, fx.Node) and (kept := needs.handed_out.rows[node]) != ALL:
            space, layout = needs.analysis.axes.tokens[node]
            dropped = ~rows_in(kept, needs.inputs.index(space), selection)

            def by_token(x: Tensor, layout: Any = size.layout(layout), shape: Any = dropped.shape) -> Tensor:  # noqa: B008
                return tokens_first(x, layout, *shape)

            yield Padding(tensor, by_token, dropped)


def with_allowed_zeros(actual: Tensor, expected: Tensor, paddings: list[Padding]) -> tuple[Tensor, int]:
    """Returns `expected` with a zero wherever `actual` holds one that it may, and how many tokens that changed."""
    changed = 0
    for padding in paddings:
        if _compat.storage_id(padding.tensor) == _compat.storage_id(actual):
            zeros = padding.within(actual) & (actual == 0) & (expected != 0)
            expected = expected.masked_fill(zeros, 0)
            if actual.shape == padding.tensor.shape:
                changed = max(changed, int(padding.by_token(zeros).unsqueeze(-1).flatten(2).any(2).sum()))
    return expected, changed
