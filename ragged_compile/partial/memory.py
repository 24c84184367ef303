"""The memory that a partial tensor shares with its views: the draft, what it lacks, and how to fill that in."""

import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.partial.granules import Geometry, Table, whole_memory
from ragged_compile.partial.habit import Origin
from ragged_compile.partial.recipe import Checksum, Recipe, RecipeResult, Results, ResultView, copy_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_lock = threading.RLock()  # Or one thread could clean rows that another has just filled.
_unfinished: "weakref.WeakValueDictionary[int, Memory]" = weakref.WeakValueDictionary()


def unfinished() -> list["Memory"]:
    """All that are alive and can still be finished."""
    return [memory for reference in _unfinished.valuerefs() if (memory := reference()) is not None]


def _as_rows(flat: Tensor, table: Table) -> Tensor:
    """One for each granule, and as integers, since indexing doesn't take every type."""
    return flat.view(-1, table.granule).view(_INTEGERS[min(flat.itemsize, 8)])


def _fill(flat: Tensor, missing: Table, sources: Tensor | None, source: Tensor) -> None:
    places = missing.entries.nonzero()[:, 0]
    flat, source = _as_rows(flat, missing), _as_rows(source, missing)
    taken = source.index_select(0, (places if sources is None else sources[places]).to(flat.device))
    flat.index_copy_(0, places.to(flat.device), taken)


def _filled_copy(flat: Tensor, missing: Table, sources: Tensor | None, source: Tensor) -> tuple[Tensor]:
    _fill(flat := flat.clone(), missing, sources, source)
    return (flat,)


class Moves(NamedTuple):
    """Where the missing granules of a cache that has grown, or has been reordered, came from."""

    missing: Table
    sources: Tensor

    @staticmethod
    def of(dense: Tensor, sources: Tensor) -> "Moves":
        """`sources` is what `Memory.sources_of` gave, moved as the elements were."""
        table = Table(dense.shape[-1], sources.new_empty(dense.numel() // dense.shape[-1]))
        table.seen_by(dense).copy_(sources)
        return Moves(Table(table.granule, table.entries >= 0), table.entries)


class Memory:
    """A memory with no `value` is *watched*: its flagged rows are there already, and a read of them is only noted."""

    is_whole = False
    failure: str | None = None  # Why it can never be finished.
    is_lent = False  # A plain view of its real rows is out, so those may no longer be what its recipe gives.

    def __init__(
        self, draft: Tensor, find_missing: Callable[[], Table], value: RecipeResult | None, origins: tuple[Origin, ...],
        is_clean: bool = False, sources: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`draft` is dense. It `is_clean` if its missing elements are finite.

        With `sources`, `value` is an earlier tensor's, and each missing granule is a copy of the one that they number.
        That is how a cache grows for a thousand steps, and holds only the recipe of its first.
        """
        self._draft, self._find_missing, self.value, self.origins = draft, find_missing, value, origins
        self.is_watched, self.is_clean, self._sources = value is None, is_clean or value is None, sources
        self._is_sealed = sources is not None or not (value and value.recipe.may_go_stale)
        if value:
            _unfinished[id(self)] = self

    @functools.cached_property
    def missing(self) -> Table:
        table = self._find_missing()
        del self._find_missing
        return table

    @property
    def has_moved(self) -> bool:
        return self._sources is not None

    def pattern_of(self, view: Tensor) -> Any:
        """A key that is equal for views which lack the same elements, as the layers of a cache do.

        It holds for one call.
        """
        return id(self.missing), id(self._sources), self.is_watched, Geometry.of(view)

    def moved_to(self, dense: Tensor, moves: Moves) -> "Memory":
        self.seal()
        return Memory(dense, lambda: moves.missing, self.value, self.origins, self.is_clean, moves.sources)

    def seal(self) -> None:
        """Takes the checksum. That waits until the draft may change or go, as a masked pooling never needs it."""
        with _lock:
            if not self._is_sealed and self.value:
                recipe, position, geometry = self.value
                recipe.checksums[position] = Checksum(whole_memory(self._draft), self.missing, geometry)
            self._is_sealed = True

    def lend(self) -> None:
        self.seal()
        self.is_lent = True

    def clean(self) -> None:
        """Zeroes the missing elements, which may be NaN, before an op multiplies them by zero."""
        with _lock:
            if not (self.is_clean or self.is_whole):
                places = self.missing.entries.nonzero()[:, 0].to(self._draft.device)
                _as_rows(whole_memory(self._draft), self.missing).index_fill_(0, places, 0)
                self.is_clean = True

    def operand(self, view: Tensor) -> ResultView | Tensor:
        """What a recipe holds in order to have this view whole, as it is now."""
        with _lock:
            self.seal()
            if self.is_whole or self.is_watched:
                return copy_of(view)
            return ResultView(self._value_of_all(), Geometry.of(view))

    def _value_of_all(self) -> RecipeResult:
        assert self.value
        if not (self.is_lent or self.has_moved):
            return self.value
        size, source_size = self._draft.numel(), math.prod(self.value.geometry.shape)
        source = ResultView(self.value, Geometry((source_size,), (1,), 0))
        recipe = Recipe(_filled_copy, [whole_memory(self._draft).clone(), self.missing, self._sources, source], ())
        return RecipeResult(recipe, 0, Geometry((size,), (1,), 0))

    def sources_of(self, view: Tensor) -> Tensor | None:
        """For each run along the view's last axis, which such run of `value` it lacks, or -1.

        None if they don't line up.
        """
        (granule, is_missing), size = self.missing, view.shape[-1]
        is_aligned = all(step % size == 0 for step in (granule, view.storage_offset(), *view.stride()[:-1]))
        if not (self.value and is_aligned and view.stride(-1) == 1):
            return None
        self.seal()
        sources = self._sources
        if sources is None:
            sources = torch.where(is_missing, torch.arange(len(is_missing), device="cpu"), -1)
        if (parts := granule // size) > 1:
            finer = sources[:, None] * parts + torch.arange(parts, device="cpu")
            sources = finer.masked_fill_(~is_missing[:, None], -1).flatten()
        return Table(size, sources).seen_by(view)

    def after_write(
        self, view: Tensor, lacks: Tensor, recipe: Callable[[], Recipe], origins: tuple[Origin, ...]
    ) -> None:
        """The view's elements now lack what `lacks` marks. `recipe` gives the whole memory, as a vector."""
        with _lock:
            granule, entries = self.missing.fitting(view)
            table = Table(granule, entries.clone())
            own = table.seen_by(view)
            lacks = lacks[(None,) * (view.ndim - lacks.ndim)]
            within = [dim for dim in range(view.ndim) if own.shape[dim] == 1]
            lacks = lacks.any(within, keepdim=True) if within else lacks
            # A granule that is only partly written stays missing, which is safe: its recipe repeats the write.
            own.copy_(lacks if view.numel() == own.numel() * granule else own | lacks)
            if not table.entries.any():
                return self.mark_whole()
            self.missing, self.origins, self._sources, self.is_clean = table, origins, None, self.is_watched
            if not self.is_watched:
                self.value = RecipeResult(recipe(), 0, Geometry((self._draft.numel(),), (1,), 0))
                self._is_sealed = not self.value.recipe.may_go_stale
                if self.is_lent:
                    self.seal()

    def fill(self, results: Results) -> None:
        with _lock:
            if self.value:
                _fill(whole_memory(self._draft), self.missing, self._sources, self.value.flat(results))
                self.mark_whole()

    def mark_whole(self) -> None:
        self.is_whole, self.value, self._sources, self.origins = True, None, None, ()
        _unfinished.pop(id(self), None)

    def mark_failed(self, cause: str) -> None:
        """It keeps its recipe, so that what is derived from it fails in the same way."""
        self.failure = cause
        _unfinished.pop(id(self), None)


@dataclasses.dataclass(frozen=True, slots=True)
class Draft:
    """An operand that lacks elements, as a rule sees it."""

    tensor: Tensor
    memory: Memory
    missing: Tensor  # It broadcasts to the tensor's shape, and is on the host.
