"""Hands the results of a graph's run to its caller, with partial tensors in place of those that lack rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ragged_compile.core.autocast import ambient_state
from ragged_compile.frontend.calls import ModelCall
from ragged_compile.frontend.checking.compare import tensors_in
from ragged_compile.frontend.traits import Traits
from ragged_compile.frontend.variant import GraphRun
from ragged_compile.integrations.callers import weights_may_be_freed
from ragged_compile.ops.boundary import TokenRows
from ragged_compile.ops.select import Selection
from ragged_compile.partial.arguments import Arguments
from ragged_compile.partial.habit import Habit, Label, Origin, PartialRun
from ragged_compile.partial.outputs import missing_in, wrap_outputs
from ragged_compile.partial.recipe import Recipe
from ragged_compile.partial.source import Rerun, late_gradients, source_of
from ragged_compile.partial.tensor import Partial


class Handover:
    """What wraps the outputs of one graph, and remembers whether its callers read their padding."""

    def __init__(self, padded: Callable[..., Sequence[Any]], traits: Traits) -> None:
        self._padded, self._traits, self._labels = padded, traits, dict[int, Label]()

    @functools.cached_property
    def habit(self) -> Habit:
        return Habit(can_finish=self._traits.communicates or not weights_may_be_freed())

    def _origins(
        self, omitted: Sequence[TokenRows], arguments: Arguments, call: ModelCall, skipped_work: int
    ) -> dict[int, tuple[Origin, ...]]:
        """Returns, for each output that lacks rows, the runs that left them out. A later read is charged to those."""
        run, earlier = PartialRun(self.habit, call.ledger, not call.explaining, skipped_work), arguments.origins
        for tokens in omitted:
            if tokens.position not in self._labels:
                self._labels[tokens.position] = Label(f"the value made at {tokens.source or 'an unknown line'}")
                call.has_new_labels = True
        call.has_partial_outputs = True
        return {each.position: (*earlier, Origin(run, self._labels[each.position])) for each in omitted}

    def _recipe(self, run: GraphRun, omitted: Sequence[TokenRows]) -> Recipe:
        """Returns the recipe that can compute the omitted rows later, by running the padded graph."""
        assert run.outcome and run.variant.runner
        traits, autocast = self._traits, ambient_state() if self._traits.under_autocast else {}
        rerun = Rerun(self._padded, autocast, run.random_state, traits.written, traits.learned, traits.communicates)
        largest = max([run.outcome.outputs[tokens.position].nbytes for tokens in omitted])
        return source_of(rerun, run.arguments, run.variant.runner.program.weights, largest, traits.tolerance)

    def partial(self, run: GraphRun, skipped_work: int, arguments: Arguments, call: ModelCall) -> Sequence[Any]:
        """Returns a packed run's outputs, with a partial tensor for each that lacks rows."""
        assert run.outcome and run.variant.runner
        boundary, outputs = run.variant.runner.program.selector.boundary, run.outcome.outputs
        results = arguments.with_grown_caches(outputs, boundary) if boundary.caches else outputs
        missing = missing_in(run.outcome.selection, boundary) if boundary.omitted else {}
        if not (missing or (boundary.views and arguments.partial)):
            return results
        recipe = self._recipe(run, list(missing)) if missing else None
        origins = self._origins(list(missing), arguments, call, skipped_work)
        if recipe and self._traits.trains and run.selection:
            run.selection.padded_backward().gradients = functools.partial(late_gradients, recipe, origins)
        return wrap_outputs(results, missing, boundary.views, arguments.given, recipe, origins)

    def watched(
        self, results: Sequence[Any], selection: Selection, arguments: Arguments, call: ModelCall
    ) -> Sequence[Any]:
        """Wraps whole results so that a read of their padding is noticed.

        `selection` tells the rows that a packed run would have left out.
        """
        missing = missing_in(selection, selection.selector.boundary)
        origins = self._origins(list(missing), arguments, call, skipped_work=0)
        return wrap_outputs(results, missing, selection.selector.boundary.views, arguments.given, None, origins)


def name_outputs(result: Any) -> None:
    """Labels each partial output with its place in the call's result, which later messages then use."""
    for path, x in tensors_in(result, "output"):
        if type(x) is Partial and x.memory.origins:
            x.memory.origins[-1].label.text = path
