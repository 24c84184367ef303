"""Makes partial tensors of those outputs of a graph that lack rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.ops import host_transfer
from ragged_compile.ops.boundary import Boundary, TokenRows, spread
from ragged_compile.ops.layout import Layout
from ragged_compile.ops.select import Selection, Tally
from ragged_compile.partial.granules import Geometry, Table, is_dense
from ragged_compile.partial.habit import Origin
from ragged_compile.partial.memory import Memory
from ragged_compile.partial.recipe import Recipe, RecipeResult
from ragged_compile.partial.tensor import Partial, wrap_output

# Maps each output that lacks rows to a function that gives their marks and its layout. Outputs that lack the same rows
# in the same layout share one function.
Missing = Mapping[TokenRows, Callable[[], tuple[Tensor, Layout]]]


def _on_host(marks: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    with _compat.ordinary_dispatch():
        return host_transfer.to_host([marks])[0], layout


def missing_in(selection: Selection | Tally, boundary: Boundary) -> Missing:
    """Finds the rows that each output of a call lacks.

    After a call that was planned on the device, the host looks at the marks only when something reads an output.
    """
    if boundary.omits_only_skipped_rows and selection.runs_every_token:
        return {}
    is_tally, missing = isinstance(selection, Tally), dict[TokenRows, Any]()
    found = selection.omitted if isinstance(selection, Tally) else map(selection.tokens_at, boundary.kinds_omitted)
    for (marks, layout), alike in zip(found, boundary.kinds_omitted.values(), strict=True):
        if is_tally or marks.any():
            missing |= dict.fromkeys(alike, functools.partial(_on_host, marks, layout))
    return (
        {tokens: missing[tokens] for tokens in boundary.omitted if tokens in missing} if len(missing) > 1 else missing
    )


class _LazyTable:
    """Makes the table of an output's missing rows on first use. `functools.cache` takes too long to set up."""

    def __init__(self, marks: Callable[[], tuple[Tensor, Layout]], geometry: Geometry) -> None:
        self._marks, self._geometry = marks, geometry
        self._table: Table | None = None

    def __call__(self) -> Table:
        if self._table is None:
            like = torch.empty_strided(self._geometry.shape, self._geometry.stride, device="meta")
            self._table = Table.of(like, spread(*self._marks(), like.shape))
        return self._table


def _wrapped(
    output: Tensor,
    position: int,
    marks: Any,
    tables: dict[Any, Any],
    recipe: Recipe | None,
    origins: tuple[Origin, ...],
) -> Partial:
    dense = output if is_dense(output) else output.clone()
    key = marks, geometry = marks, Geometry.of(dense)
    if key not in tables:
        tables[key] = _LazyTable(marks, geometry)
    draft = dense.detach() if dense.requires_grad else dense
    value = RecipeResult(recipe, position, geometry) if recipe else None
    return wrap_output(output, dense, Memory(draft, tables[key], value, origins, is_clean=True))


def wrap_outputs(
    results: Sequence[Any], missing: Missing, views: Mapping[int, int], arguments: Sequence[Any],
    recipe: Recipe | None, origins: Mapping[int, tuple[Origin, ...]],
) -> tuple[Any, ...]:  # fmt: skip
    """Returns a graph's results, with a partial tensor for each one that lacks rows or is a view of one that does.

    With no recipe, the results are whole, and the rows that `missing` names are only watched. `views` is as in
    `Boundary`.
    """

    def root_of(at: int, outputs: Sequence[Any]) -> Any:
        return arguments[views[at]] if views[at] >= 0 else outputs[~views[at]]

    def is_view(at: int) -> bool:
        root = root_of(at, results)
        return _compat.storage_id(root.draft if type(root) is Partial else root) == _compat.storage_id(results[at])

    following, tables = list(filter(is_view, views)), dict[Any, Any]()
    made: dict[int, Tensor] = {
        id(results[at]): _wrapped(results[at], at, marks, tables, recipe, origins[at])
        for tokens, marks in missing.items()
        if (at := tokens.position) not in following and results[at].numel()
    }
    outputs = [made.get(id(x), x) for x in results]
    for at in following:
        if type(root := root_of(at, outputs)) is Partial:
            view = results[at]
            with torch.set_grad_enabled(view.requires_grad):
                made[id(view)] = root.as_strided(view.shape, view.stride(), view.storage_offset())
    return tuple([made.get(id(x), x) for x in results])
