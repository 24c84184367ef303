"""Makes partial tensors of those outputs of a graph that lack rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.ops.boundary import TokenRows, spread
from ragged_compile.ops.layout import Layout
from ragged_compile.ops.select import Selection
from ragged_compile.partial.granules import Geometry, Table, is_dense
from ragged_compile.partial.habit import Origin
from ragged_compile.partial.memory import Memory
from ragged_compile.partial.recipe import Recipe, RecipeResult
from ragged_compile.partial.tensor import Partial, wrap_output

# For each output that lacks rows, a function that gives their marks and its layout. Equal outputs share one.
Missing = Mapping[TokenRows, Callable[[], tuple[Tensor, Layout]]]


def _alike(tokens: TokenRows) -> TokenRows:
    return tokens._replace(position=0, source="")


def missing_in(selection: Selection) -> Missing:
    @functools.cache
    def marks_of(tokens: TokenRows) -> Any:
        found = selection.tokens_at(tokens)
        return (lambda: found) if found[0].any() else None

    boundary = selection.selector.boundary
    if boundary.omits_only_skipped_rows and selection.runs_every_token:
        return {}
    return {tokens: marks for tokens in boundary.omitted if (marks := marks_of(_alike(tokens)))}


def missing_later(omitted: Sequence[TokenRows], select: Callable[[], Selection]) -> Missing:
    """For a call that was planned on the device. The host learns which rows are missing only if something asks."""
    select = functools.cache(select)
    marks_of = functools.cache(lambda tokens: lambda: select().tokens_at(tokens))
    return {tokens: marks_of(_alike(tokens)) for tokens in omitted}


def _table(marks: Callable[[], tuple[Tensor, Layout]], geometry: Geometry) -> Table:
    like = torch.empty_strided(geometry.shape, geometry.stride, device="meta")
    return Table.of(like, spread(*marks(), like.shape))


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
        tables[key] = functools.cache(functools.partial(_table, marks, geometry))
    draft = dense.detach() if dense.requires_grad else dense
    return wrap_output(
        output,
        dense,
        Memory(draft, tables[key], RecipeResult(recipe, position, geometry) if recipe else None, origins, True),
    )


def wrap_outputs(
    results: Sequence[Any], missing: Missing, views: Mapping[int, int], arguments: Sequence[Any],
    recipe: Recipe | None, origins: Mapping[int, tuple[Origin, ...]],
) -> tuple[Any, ...]:  # fmt: skip
    """With no recipe, the results are whole, and the rows that are named as `missing` are only watched."""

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
