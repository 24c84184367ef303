"""Computes the rows that partial tensors lack, by running their recipes."""

import collections
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ragged_compile import _compat
from ragged_compile.partial import habit
from ragged_compile.partial.memory import Memory, unfinished
from ragged_compile.partial.recipe import Recipe, TooLate, in_running_order

_finishing = threading.RLock()  # With this lock, two threads that read one output compute it only once.


def _outcomes(recipes: Sequence[Recipe]) -> Iterator[tuple[Recipe, dict[Recipe, Any]]]:
    """Runs the recipes and their ancestors once each, and yields each with the results that are still held.

    A recipe that can no longer run has its `TooLate` error, or its parent's, in place of its results.
    """
    order, results = in_running_order(recipes), dict[Recipe, Any]()
    readers = collections.Counter(parent for recipe in order for parent in recipe.parents)
    for recipe in order:
        try:
            late = [results[parent] for parent in recipe.parents if isinstance(results[parent], TooLate)]
            results[recipe] = late[0] if late else recipe.run(results)
        except TooLate as cause:
            results[recipe] = cause.with_traceback(None)
        yield recipe, results
        readers.subtract(recipe.parents)
        for done in (each for each in (recipe, *recipe.parents) if not readers[each]):
            del results[done]


def operands_of(recipe: Recipe) -> list[Any]:
    """Computes the whole values of a recipe's operands. Call it under `ordinary_dispatch`."""
    found = dict[Recipe, Any]()
    with torch.no_grad():
        for each, results in _outcomes(recipe.parents):
            if isinstance(results[each], TooLate):
                raise results[each]
            found |= {each: results[each]} if each in recipe.parents else {}
        return recipe.operands(found)


def finish(wanted: Sequence[Memory]) -> None:
    """Fills in the missing rows of these memories.

    It also fills the other live tensors that come from the same graph runs, or each would run the padded graph again.
    """
    with _finishing, _compat.ordinary_dispatch(), torch.no_grad():
        runs = {origin.run for memory in wanted for origin in memory.origins}
        waiting: dict[Recipe, list[Memory]] = collections.defaultdict(list)
        for memory in unfinished():
            if memory.value and all(origin.run in runs for origin in memory.origins):
                memory.seal()
                waiting[memory.value.recipe].append(memory)
        for recipe, results in _outcomes(list(waiting)):
            for memory in waiting.get(recipe, ()):
                if isinstance(results[recipe], TooLate):
                    memory.mark_failed(str(results[recipe]))
                else:
                    memory.fill(results)


def read(memories: Sequence[Memory]) -> None:
    """Finishes these memories because something needs their missing rows, and records that read.

    Raises `LateReadError` if those rows can no longer be computed.
    """
    lacking = [(memory, memory.origins, memory.is_watched) for memory in memories if not memory.is_whole]
    if to_finish := [memory for memory, _, is_watched in lacking if not is_watched]:
        finish(to_finish)
    told: set[habit.Origin] = set()
    for memory, origins, is_watched in lacking:
        if memory.failure:
            raise habit.late_read(origins, memory.failure)
        memory.mark_whole()
        if not told.issuperset(origins):
            told.update(origins)
            habit.note_read(origins, was_finished=not is_watched)


def finish_unread(memories: Sequence[Memory], why: str) -> None:
    """Finishes memories that can't wait any longer.

    Nobody has read them, so later calls don't change, and a failure raises no error until somebody does.
    """
    origins = {memory.origins[-1]: memory.origins for memory in memories if memory.origins}
    finish(memories)
    for each in origins.values():
        habit.note_finished(each, why)
