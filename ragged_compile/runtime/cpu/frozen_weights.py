"""Keeps what is computed from frozen weights, and computes it again only if one is replaced or updated in place."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ragged_compile import _compat
from ragged_compile.program import Code
from ragged_compile.runtime.code import as_module
from ragged_compile.runtime.pieces import Piece

Result = TypeVar("Result")

# Results are kept under their largest weight, so they are freed with it, and all of a model's graphs share them.
_prepared: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _stamp(weights: Sequence[Tensor]) -> list[int]:
    """Returns numbers that change when a weight is replaced, moved or written to."""
    return [*map(id, weights), *map(Tensor.data_ptr, weights), *_compat.versions_of(weights)]


class _Prepared:
    """A result, with the stamp of the weights that it was made from."""

    def __init__(self, weights: Sequence[Tensor], result: Any) -> None:
        self.result, self._stamp = result, _stamp(weights)
        # Once a weight is gone, another may get its id and its address.
        self._watches = [weakref.ref(weight, lambda _, stamp=self._stamp: stamp.clear()) for weight in weights]  # type: ignore[misc]

    def is_from(self, weights: Sequence[Tensor]) -> bool:
        return self._stamp == _stamp(weights)


class Preparation(Generic[Result]):
    """A cached function of some weights.

    Equal keys must make equal results from the same weights. A result mustn't hold a weight, or that would never be
    freed.
    """

    def __init__(self, key: Hashable, make: Callable[[Sequence[Tensor]], Result]) -> None:
        self._key, self._make = key, make
        self._latest: Callable[[], _Prepared | None] = lambda: None

    def __call__(self, weights: Sequence[Tensor]) -> Result:
        prepared = self._latest()
        if prepared is None or not prepared.is_from(weights):
            prepared = self._find(weights)
            self._latest = weakref.ref(prepared)
        return prepared.result

    def _find(self, weights: Sequence[Tensor]) -> _Prepared:
        known, key = _prepared.setdefault(max(weights, key=Tensor.numel), {}), (self._key, id(weights[0]))
        prepared = known.get(key)
        if prepared is None or not prepared.is_from(weights):
            with torch.inference_mode(False), torch.no_grad():
                prepared = known[key] = _Prepared(weights, self._make(weights))
        return prepared


class FrozenPiece:
    """A piece whose work on weights alone is done once. It is called like the piece that it was made from."""

    def __init__(self, piece: Piece, prepare: Code, is_weight: Sequence[bool]) -> None:
        self._piece, module = piece, as_module(prepare)
        self._weights = [at for at, flag in enumerate(is_weight) if flag]
        self._others = [at for at, flag in enumerate(is_weight) if not flag]
        passed = {at: result.index for at, result in enumerate(prepare.outputs) if result.index < prepare.inputs}
        self._passed = passed  # These results are weights themselves, so they mustn't be cached.

        def make(weights: Sequence[Tensor]) -> list[Tensor | None]:
            return [None if at in passed else x.clone() for at, x in enumerate(module(*weights))]

        self._prepared = Preparation(module.code, make)

    def __call__(self, size: int, *tensors: Tensor) -> Any:
        weights = [tensors[at] for at in self._weights]
        given = (weights[self._passed[at]] if x is None else x for at, x in enumerate(self._prepared(weights)))
        return self._piece(size, *(tensors[at] for at in self._others), *given)
