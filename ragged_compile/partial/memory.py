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

from ragged_compile.ops.host_transfer import to_device
from ragged_compile.partial.granules import Geometry, Table, whole_memory
from ragged_compile.partial.habit import Origin
from ragged_compile.partial.recipe import Checksum, Recipe, RecipeResult, Results, ResultView, copy_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_lock = threading.RLock()  # Without this lock, one thread could clean rows that another has just filled.
_unfinished: "weakref.WeakValueDictionary[int, Memory]" = weakref.WeakValueDictionary()


def unfinished() -> list["Memory"]:
    """Returns all the memories that are alive and can still be finished."""
    return [memory for reference in _unfinished.valuerefs() if (memory := reference()) is not None]


def _as_rows(flat: Tensor, table: Table) -> Tensor:
    """Views a memory as one row for each granule, and as integers, since indexing doesn't take every dtype."""
    return flat.view(-1, table.granule).view(_INTEGERS[min(flat.itemsize, 8)])


def _fill(flat: Tensor, missing: Table, sources: Tensor | None, source: Tensor) -> None:
    """Copies the missing granules of `flat` from `source`: from the same places, or from those that `sources` names."""
    places = missing.entries.nonzero()[:, 0]
    flat, source = _as_rows(flat, missing), _as_rows(source, missing)
    taken = source.index_select(0, to_device(places if sources is None else sources[places], flat.device))
    flat.index_copy_(0, to_device(places, flat.device), taken)


def _filled_copy(flat: Tensor, missing: Table, sources: Tensor | None, source: Tensor) -> tuple[Tensor]:
    _fill(flat := flat.clone(), missing, sources, source)
    return (flat,)


class Moves(NamedTuple):
    """Where the missing granules of a cache that has grown, or has been reordered, came from."""

    missing: Table
    sources: Tensor

    @staticmethod
    def of(dense: Tensor, sources: Tensor) -> "Moves":
        """Makes the moves of `dense` from a result of `Memory.sources_of` that was moved as the elements were."""
        table = Table(dense.shape[-1], sources.new_empty(dense.numel() // dense.shape[-1]))
        table.seen_by(dense).copy_(sources)
        return Moves(Table(table.granule, table.entries >= 0), table.entries)


class Memory:
    """The draft that a partial tensor shares with its views, the flags of what it lacks, and how to fill that in.

    `value` is the recipe's result that has the missing rows. A memory with no `value` is *watched*: its flagged rows
    are there already, and a read of them is only noted.
    """

    is_whole = False
    failure: str | None = None  # Why it can never be finished.
    # A plain view of its real rows has been handed out, so they may no longer be what its recipe gives.
    is_lent = False

    def __init__(
        self, draft: Tensor, find_missing: Callable[[], Table], value: RecipeResult | None, origins: tuple[Origin, ...],
        is_clean: bool = False, sources: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Takes a dense `draft`, which `is_clean` if its missing elements are finite.

        With `sources`, `value` belongs to an earlier tensor, and each missing granule is a copy of the granule of it
        that `sources` names. That is how a cache grows for a thousand steps and holds only the recipe of its first.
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
        """Returns a key that is equal for views which lack the same elements, as the layers of a cache do.

        The key is valid for one call only.
        """
        return id(self.missing), id(self._sources), self.is_watched, Geometry.of(view)

    def moved_to(self, dense: Tensor, moves: Moves) -> "Memory":
        """Returns the memory of `dense`, into which this one's elements have been moved. It keeps this one's recipe."""
        self.seal()
        return Memory(dense, lambda: moves.missing, self.value, self.origins, self.is_clean, moves.sources)

    def seal(self) -> None:
        """Takes the checksum of the real rows, if it hasn't been taken.

        This is put off until the draft may change or be freed, since a masked pooling never needs it.
        """
        with _lock:
            if not self._is_sealed and self.value:
                recipe, position, geometry = self.value
                recipe.checksums[position] = Checksum(whole_memory(self._draft), self.missing, geometry)
            self._is_sealed = True

    def lend(self) -> None:
        """Notes that a plain view of the draft is handed out, through which its real rows may change unseen."""
        self.seal()
        self.is_lent = True

    def clean(self) -> None:
        """Zeroes the missing elements, which may be NaN, before an op multiplies them by zero."""
        with _lock:
            if not (self.is_clean or self.is_whole):
                places = to_device(self.missing.entries.nonzero()[:, 0], self._draft.device)
                _as_rows(whole_memory(self._draft), self.missing).index_fill_(0, places, 0)
                self.is_clean = True

    def operand(self, view: Tensor) -> ResultView | Tensor:
        """Returns what a recipe must hold in order to get this view whole, with the values that it has now."""
        with _lock:
            self.seal()
            if self.is_whole or self.is_watched:
                return copy_of(view)
            return ResultView(self._value_of_all(), Geometry.of(view))

    def _value_of_all(self) -> RecipeResult:
        """Returns a result that gives the whole memory. After lending or a move, it fills in a copy of the draft."""
        assert self.value
        if not (self.is_lent or self.has_moved):
            return self.value
        size, source_size = self._draft.numel(), math.prod(self.value.geometry.shape)
        source = ResultView(self.value, Geometry((source_size,), (1,), 0))
        recipe = Recipe(_filled_copy, [whole_memory(self._draft).clone(), self.missing, self._sources, source], ())
        return RecipeResult(recipe, 0, Geometry((size,), (1,), 0))

    def sources_of(self, view: Tensor) -> Tensor | None:
        """Returns, for each run along the view's last axis, the index of the run of `value` that it lacks, or -1.

        Returns None if those runs don't line up with the granules.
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
        """Updates the flags and the recipe after a write to `view`, which now lacks the elements that `lacks` marks.

        `recipe` makes the new recipe, which gives the whole memory as a vector.
        """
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
        """Records why it can't be finished. It keeps its recipe, so that what derives from it fails in the same way."""
        self.failure = cause
        _unfinished.pop(id(self), None)


@dataclasses.dataclass(frozen=True, slots=True)
class Draft:
    """An operand that lacks elements, as a rule sees it."""

    tensor: Tensor
    memory: Memory
    missing: Tensor  # It broadcasts to the tensor's shape, and is on the host.
