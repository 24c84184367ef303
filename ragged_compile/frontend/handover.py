"""Hands the results of a graph's run to its caller, with partial tensors in place of those that lack rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ragged_compile import _compat
from ragged_compile.core.autocast import ambient_state
from ragged_compile.core.random_state import RandomState
from ragged_compile.core.running import Call
from ragged_compile.frontend.checking.compare import tensors_in
from ragged_compile.frontend.traits import Traits
from ragged_compile.integrations.callers import weights_may_be_freed
from ragged_compile.ops.boundary import TokenRows
from ragged_compile.ops.select import Selection, Tally
from ragged_compile.partial.arguments import Arguments
from ragged_compile.partial.habit import Habit, Label, Origin, Run
from ragged_compile.partial.outputs import Missing, missing_in, missing_later, wrap_outputs
from ragged_compile.partial.recipe import Recipe
from ragged_compile.partial.source import Rerun, late_gradients, source_of
from ragged_compile.partial.tensor import Partial
from ragged_compile.runtime.runner import Runner


@dataclasses.dataclass(slots=True)
class PackedRun:
    runner: Runner
    results: Sequence[Any]
    selection: Selection | Tally
    before: Sequence[Any]  # The arguments, with copies of those that the run has written to.
    random_state: RandomState | None
    skipped_work: int


def _select_again(runner: Runner, recipe: Recipe) -> Selection:
    with _compat.ordinary_dispatch(), torch.no_grad():
        return runner.select(recipe.held)[1]


class Handover:
    """There is one for each graph."""

    def __init__(self, padded: Callable[..., Sequence[Any]], traits: Traits) -> None:
        self._padded, self._traits, self._labels = padded, traits, dict[int, Label]()

    @functools.cached_property
    def habit(self) -> Habit:
        return Habit(can_finish=self._traits.communicates or not weights_may_be_freed())

    def _origins(
        self, omitted: Sequence[TokenRows], arguments: Arguments, call: Call, skipped_work: int
    ) -> dict[int, tuple[Origin, ...]]:
        run, earlier = Run(self.habit, call.ledger, not call.explaining, skipped_work), arguments.origins
        for tokens in omitted:
            if tokens.position not in self._labels:
                self._labels[tokens.position] = Label(f"the value made at {tokens.source or 'an unknown line'}")
                call.has_new_labels = True
        call.has_partial_outputs = True
        return {each.position: (*earlier, Origin(run, self._labels[each.position])) for each in omitted}

    def _recipe(self, run: PackedRun, omitted: Sequence[TokenRows]) -> Recipe:
        traits, autocast = self._traits, ambient_state() if self._traits.under_autocast else {}
        rerun = Rerun(self._padded, autocast, run.random_state, traits.written, traits.learned, traits.communicates)
        largest = max([run.results[tokens.position].nbytes for tokens in omitted])
        return source_of(rerun, run.before, run.runner.program.weights, largest, traits.tolerance)

    def _missing_and_recipe(self, run: PackedRun) -> tuple[Missing, Recipe | None]:
        boundary, selection = run.runner.program.selector.boundary, run.selection
        if isinstance(selection, Selection):
            missing = missing_in(selection)
            return missing, self._recipe(run, list(missing)) if missing else None
        if boundary.omits_only_skipped_rows and selection.tokens == selection.rows * selection.columns:
            return {}, None
        recipe = self._recipe(run, boundary.omitted)
        if run.runner.program.weights.issuperset(recipe.borrowed):
            return missing_later(boundary.omitted, functools.partial(_select_again, run.runner, recipe)), recipe
        return missing_in(_select_again(run.runner, recipe)), recipe  # The caller may overwrite a borrowed mask.

    def partial(self, run: PackedRun, arguments: Arguments, call: Call) -> Sequence[Any]:
        boundary, results = run.runner.program.selector.boundary, run.results
        if boundary.caches:
            results = arguments.with_grown_caches(results, boundary)
        missing, recipe = self._missing_and_recipe(run) if boundary.omitted else ({}, None)
        if not (missing or (boundary.views and arguments.partial)):
            return results
        origins = self._origins(list(missing), arguments, call, run.skipped_work)
        if recipe and self._traits.trains and isinstance(run.selection, Selection):
            run.selection.padded_backward().gradients = functools.partial(late_gradients, recipe, origins)
        return wrap_outputs(results, missing, boundary.views, arguments.given, recipe, origins)

    def watched(self, results: Sequence[Any], selection: Selection, arguments: Arguments, call: Call) -> Sequence[Any]:
        """The results are whole. `selection` tells the rows that a packed run would have left out."""
        missing = missing_in(selection)
        origins = self._origins(list(missing), arguments, call, skipped_work=0)
        return wrap_outputs(results, missing, selection.selector.boundary.views, arguments.given, None, origins)


def name_outputs(result: Any) -> None:
    """From here on, messages call each partial output by its place in the call's result."""
    for path, x in tensors_in(result, "output"):
        if type(x) is Partial and x.memory.origins:
            x.memory.origins[-1].label.text = path
