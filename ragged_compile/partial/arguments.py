"""Handles the partial tensors among a graph's arguments.

The graph runs on their drafts if it needs none of their missing rows.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.boundary import Boundary, StepCache, spread
from ragged_compile.ops.select import Selection
from ragged_compile.partial.finish import read
from ragged_compile.partial.granules import whole_memory
from ragged_compile.partial.habit import Origin
from ragged_compile.partial.memory import Draft, Memory, Moves
from ragged_compile.partial.tensor import Partial, wrap


class Arguments:
    """One call's arguments, both as they were `given` and as `drafts`, where each partial tensor is unwrapped.

    `positions` are those at which the graph was traced with a partial tensor.
    """

    def __init__(self, given: Sequence[Any], positions: Sequence[int]) -> None:
        self.given, self.drafts = given, list(given) if positions else given
        self.partial: dict[int, Partial] = {at: given[at] for at in positions if type(given[at]) is Partial}
        for at, x in self.partial.items():
            x.memory.clean()
            self.drafts[at] = x.unchecked  # type: ignore[index]
        self._known: dict[Any, Any] = {}  # This caches the answers that are the same for every layer of a KV cache.

    def _lacking_at(self, positions: Iterable[int]) -> list[Memory]:
        found = (self.partial[at].as_operand() for at in positions if at in self.partial)
        return [x.memory for x in found if type(x) is Draft]

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for x in self.partial.values() for origin in x.memory.origins))

    def read(self, positions: Iterable[int]) -> None:
        """Finishes the arguments at these positions, and records that their missing rows were read."""
        read(self._lacking_at(positions))

    def finish(self) -> None:
        """Finishes every argument that lacks rows. A watched one has them all, so no read of it is noted."""
        read([memory for memory in self._lacking_at(self.partial) if not memory.is_watched])

    def _open(self, position: int) -> Partial | None:
        """Returns the argument at this position if it is a partial tensor that isn't whole yet."""
        x = self.partial.get(position)
        return None if x is None or x.memory.is_whole else x

    def lacking(self, selection: Selection) -> list[int]:
        """Returns the positions of the arguments that lack a row which this call of the graph needs."""
        boundary, found = selection.selector.boundary, []
        for tokens in boundary.needed:
            if (x := self._open(tokens.position)) is not None:
                needed = spread(*selection.tokens_at(tokens), x.draft.shape)
                found += [tokens.position] if (x.memory.missing.seen_by(x.draft) & needed).any() else []
        for cache in boundary.caches:
            if (x := self._open(cache.position)) is not None:
                if (key := (x.memory.pattern_of(x.draft), cache.step, bool(cache.outputs))) not in self._known:
                    self._known[key] = _serves_the_step(x, cache, selection.keys_in_sight(cache.step))
                found += [] if self._known[key] else [cache.position]
        return found

    def with_grown_caches(self, results: Sequence[Any], boundary: Boundary) -> Sequence[Any]:
        """Returns a decode step's results, with each cache that grew from a partial one made partial too.

        A cache with its new column lacks what it lacked before, and is finished by the same recipe.
        """
        results = list(results)
        for cache in boundary.caches:
            if (x := self._open(cache.position)) is None or x.memory.is_watched or not cache.outputs:
                continue
            sequences, heads, columns, size = x.draft.shape
            grown = whole_memory(results[cache.outputs[0]]).view(sequences, heads, columns + 1, size)
            if (key := x.memory.pattern_of(x.draft)) not in self._known:
                self._known[key] = _moves_of_a_step(x, grown)
            if (moves := self._known[key]) is not None:
                memory = x.memory.moved_to(grown, moves)
                for at in cache.outputs:
                    results[at] = wrap(results[at], memory)
        return tuple(results)


def _serves_the_step(x: Partial, cache: StepCache, keys: Tensor | None) -> bool:
    """Tells whether the mask hides every column that the cache lacks, and the grown cache can go on lacking them."""
    if not (missing := x.memory.missing.seen_by(x.draft)).any():
        return True
    if keys is None or (missing.any(3).any(1) & keys[:, : x.draft.shape[2]]).any():
        return False
    return not cache.outputs or x.memory.is_watched or x.memory.sources_of(x.draft) is not None


def _moves_of_a_step(x: Partial, grown: Tensor) -> Moves | None:
    """Returns where the grown cache's missing columns came from, or None once a window has left them all behind."""
    if not x.memory.missing.seen_by(x.draft).any():
        return None
    sources = x.memory.sources_of(x.draft)
    assert sources is not None
    return Moves.of(grown, F.pad(sources.expand(*x.draft.shape[:3], 1), (0, 0, 0, 1), value=-1))
