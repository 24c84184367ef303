"""Recipes, which compute a tensor whole at a later time, and the checks that their operands haven't changed since.

A recipe holds the recipes of its partial operands, and never their drafts. So a small result keeps no large one alive.
"""

import contextlib
import dataclasses
import functools
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.ops.host_transfer import to_device
from ragged_compile.partial.granules import Geometry, Table

_PLAIN = frozenset([Tensor, nn.Parameter])
_CHECKSUM_LENGTH = 509  # This is prime, so that the tokens that add up in one entry lie in different columns.
_LARGEST_SUM = 1e4  # Each sum is clamped to this, so that a mask's fill can't drown the other tokens.

Results = Mapping["Recipe", Sequence[Any]]


class TooLate(Exception):
    """Says why a recipe can no longer be run."""


class RecipeResult(NamedTuple):
    """One result of a recipe, laid out in memory as its draft is."""

    recipe: "Recipe"
    position: int
    geometry: Geometry

    def flat(self, results: Results) -> Tensor:
        """Returns this result as a vector, in the order of its draft's memory."""
        result = results[self.recipe][self.position].detach()
        if result.stride() == self.geometry.stride:
            return result.as_strided([result.numel()], [1])
        flat = result.new_empty(result.numel())
        self.geometry.on(flat).copy_(result)
        return flat


@dataclasses.dataclass(frozen=True, slots=True)
class ResultView:
    """A view of another recipe's result, which a recipe holds in place of a partial operand."""

    value: RecipeResult
    geometry: Geometry


@functools.lru_cache(maxsize=64)
def _direction(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a fixed unit vector to project rows on. A plain sum would be nearly constant after a layer norm."""
    with torch.inference_mode(False):
        drawn = torch.randn(size, generator=torch.Generator().manual_seed(size), dtype=torch.float32, device="cpu")
        return to_device(F.normalize(drawn, dim=0).to(dtype), device)


class Checksum:
    """A checksum of a draft's real rows.

    Finishing computes those rows again, so a difference reveals a write that no version counter saw.
    """

    def __init__(self, flat: Tensor, missing: Table, geometry: Geometry) -> None:
        self.geometry, self._missing = geometry, missing
        self._sums = self._summed(flat)

    def _summed(self, flat: Tensor) -> Tensor:
        granule, is_missing = self._missing
        rows = flat.view(-1, granule) if flat.is_floating_point() else flat.view(-1, granule).float()
        with torch.autocast(flat.device.type, enabled=False):
            sums = (rows @ _direction(granule, rows.dtype, rows.device)).float()
        sums = sums.clamp_(-_LARGEST_SUM, _LARGEST_SUM).masked_fill_(to_device(is_missing, sums.device), 0)
        if len(sums) <= _CHECKSUM_LENGTH:
            return sums
        return F.pad(sums, (0, -len(sums) % _CHECKSUM_LENGTH)).view(-1, _CHECKSUM_LENGTH).sum(0)

    def matches(self, flat: Tensor, tolerance: float) -> bool:
        """Tells whether the real rows of `flat` give the same checksum, to within `tolerance`.

        NaN is ignored, since in a padded graph it leaks through the zero weights of hidden keys.
        """
        change = (self._summed(flat) - self._sums).nan_to_num_()
        return bool(change.norm() <= tolerance * self._sums.nan_to_num().norm() + 1e-6)


def _has_nan(*values: Any) -> bool:
    return any(x.isnan().any() for x in values if type(x) is Tensor)


def _compact(tensor: Tensor) -> Tensor:
    """Returns a view of an expanded tensor without its repeats."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def copy_of(tensor: Tensor) -> Tensor:
    """Returns a detached copy, in which expanded axes stay expanded and take no memory."""
    compact = _compact(whole := tensor.detach() if tensor.requires_grad else tensor)
    return whole.clone() if compact is whole else compact.clone().expand(tensor.shape)


def is_small(tensor: Tensor, limit: int) -> bool:
    """Tells whether a tensor is plain, isn't a weight, and takes at most `limit` bytes."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not _compat.is_weight(tensor)
    return is_plain and _compact(tensor).nbytes <= limit


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in _PLAIN and tensor.layout == torch.strided else 0


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    """Does as `_address` does for each tensor. Every call reads all the weights' addresses, so this must be quick."""
    if _PLAIN.issuperset(map(type, tensors)):
        with contextlib.suppress(RuntimeError):  # A sparse tensor has no address.
            return list(map(Tensor.data_ptr, tensors))
    return list(map(_address, tensors))


class Recipe:
    """A function that computes some tensors whole, and the `held` operands that it takes.

    `borrowed` has the indices of the held tensors that aren't copies, and that others may therefore write to.
    `tolerance` is how far the results may differ from their drafts by rounding.
    """

    def __init__(
        self, function: Callable[..., Sequence[Any]], held: list[Any], borrowed: Sequence[int], tolerance: float = 0
    ) -> None:
        self.function, self.held, self.borrowed = function, held, borrowed
        self._stamps = self._stamps_now() if borrowed else None
        self.parents = list(dict.fromkeys(x.value.recipe for x in held if type(x) is ResultView))
        self._tolerance: float = max([tolerance, *(parent._tolerance for parent in self.parents)])
        self.depth: int = 1 + max((parent.depth for parent in self.parents), default=0)
        self.checksums: dict[int, Checksum] = {}  # The key is the result's position.
        # The storages that it holds copies of, each with the number of the optimiser step that made it copy.
        self.kept_storages: dict[int, int] = {}

    @property
    def may_go_stale(self) -> bool:
        return self._stamps is not None

    def _stamps_now(self) -> array:
        tensors = [self.held[at] for at in self.borrowed]
        return array("q", _compat.versions_of(tensors) + _addresses(tensors))

    @property
    def is_fresh(self) -> bool:
        """Whether every borrowed tensor still has the version and the address that it had."""
        return not self.may_go_stale or self._stamps == self._stamps_now()

    @functools.cached_property
    def _storages(self) -> dict[int, int]:
        """The storage of each borrowed tensor that has one, by the tensor's index among the operands."""
        return {at: _compat.storage_id(self.held[at]) for at in self.borrowed if _address(self.held[at])}

    def borrows(self, storages: set[int]) -> bool:
        return self.may_go_stale and not storages.isdisjoint(self._storages.values())

    def keep(self, storages: set[int], step: int, copy_storage: Callable[[Tensor], torch.UntypedStorage]) -> None:
        """Switches to copies of these storages, which optimiser step number `step` is about to change."""
        if not self.is_fresh:
            return
        moved = {at: self.held[at] for at, storage in self._storages.items() if storage in storages}
        copies = {
            at: x.new_empty(0).set_(copy_storage(x), x.storage_offset(), x.shape, x.stride()) for at, x in moved.items()
        }
        for at, copy in copies.items():
            self.held[at] = copy
            self.kept_storages[self._storages.pop(at)] = step
        self._stamps = self._stamps_now()

    def operands(self, results: Results) -> list[Any]:
        if not self.is_fresh:
            raise TooLate("a weight or a large input of that call has been changed in place since")
        return [x.geometry.on(x.value.flat(results)) if type(x) is ResultView else x for x in self.held]

    def run(self, results: Results) -> Sequence[Any]:
        """Runs the function, given its parents' `results`.

        Raises `TooLate` if an operand has changed since the call.
        """
        own = self.function(*(operands := self.operands(results)))
        for position, checksum in self.checksums.items():
            flat = RecipeResult(self, position, checksum.geometry).flat({self: own})
            # A NaN that has leaked from a pad row changes a flag or an index too, where no NaN shows.
            if not checksum.matches(flat, self._tolerance) and (
                flat.is_floating_point() or not _has_nan(*own, *operands)
            ):
                raise TooLate("the real rows come out differently now, so a weight or a large input has been changed")
        return own


def in_running_order(recipes: Iterable[Recipe]) -> list[Recipe]:
    """Sorts the recipes and all their ancestors. Each comes straight after its parents, so few results live at once."""
    order: dict[Recipe, None] = {}
    pending = [(recipe, False) for recipe in recipes][::-1]
    while pending:
        recipe, is_ready = pending.pop()
        if is_ready:
            order[recipe] = None
        elif recipe not in order:
            pending += [(recipe, True), *((parent, False) for parent in reversed(recipe.parents))]
    return list(order)
