"""Runs a call in which sequences that begin alike have that beginning computed once."""

from ragged_compile.runtime.steps import run_steps
from ragged_compile.runtime.ways import ProgramCall, Results


def run_sharing_prefixes(call: ProgramCall) -> Results | str:
    """Runs the steps with shared prefixes, and starts again without sharing if an attention gives NaN.

    A zero weight doesn't cancel NaN, so a later token's NaN can reach a shared row, and from there other sequences.
    """
    start, selection = call.selected
    if not selection.shares_prefixes:
        return "too few tokens repeat another sequence's beginning"
    values = list(start)
    for step in call.bound.body:
        results = step.function(*step.arguments(values, selection.sizes))
        if step.run and results[0].sum().isnan():
            selection.stop_sharing()
            run_steps(call.bound.body, start, selection.sizes)
            return call.results(start)
        step.finish(values, results)
    return call.results(values)
