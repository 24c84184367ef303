"""A piece whose weights are prepared once."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ragged_compile import _compat
from ragged_compile.program import Code
from ragged_compile.runtime.code import as_module
from ragged_compile.runtime.pieces import Piece

# By the largest weight that they were made from, so they go when it does, and all of a model's graphs share them.
_prepared: WeakIdKeyDictionary = WeakIdKeyDictionary()


class _Prepared:
    def __init__(self, weights: Sequence[Tensor], results: list[Tensor | None]) -> None:
        self._stamps = [(weakref.ref(weight), weight.data_ptr(), _compat.version_of(weight)) for weight in weights]
        self.results = results

    def is_from(self, weights: Sequence[Tensor]) -> bool:
        return all(
            made_from() is weight and address == weight.data_ptr() and version == _compat.version_of(weight)
            for (made_from, address, version), weight in zip(self._stamps, weights, strict=True)
        )


class FrozenPiece:
    """Called as the piece that it was made from. A weight that is replaced or updated in place is prepared again."""

    def __init__(self, piece: Piece, prepare: Code, is_weight: Sequence[bool]) -> None:
        self._piece, self._prepare = piece, as_module(prepare)
        self._weights = [at for at, flag in enumerate(is_weight) if flag]
        self._others = [at for at, flag in enumerate(is_weight) if not flag]
        self._passed = {at: result.index for at, result in enumerate(prepare.outputs) if result.index < prepare.inputs}
        self._latest: Callable[[], _Prepared | None] = lambda: None

    def __call__(self, size: int, *tensors: Tensor) -> Any:
        weights, prepared = [tensors[at] for at in self._weights], self._latest()
        if prepared is None or not prepared.is_from(weights):
            prepared = self._find(weights)
            self._latest = weakref.ref(prepared)
        given = (weights[self._passed[at]] if x is None else x for at, x in enumerate(prepared.results))
        return self._piece(size, *(tensors[at] for at in self._others), *given)

    def _find(self, weights: list[Tensor]) -> _Prepared:
        known, key = _prepared.setdefault(max(weights, key=Tensor.numel), {}), (self._prepare.code, id(weights[0]))
        prepared = known.get(key)
        if prepared is None or not prepared.is_from(weights):
            with torch.inference_mode(False), torch.no_grad():
                # A weight that is passed on as it is isn't kept, or its own entry would keep it alive.
                results = [None if at in self._passed else x.clone() for at, x in enumerate(self._prepare(*weights))]
            prepared = known[key] = _Prepared(weights, results)
        return prepared
