"""Loads an offloaded weight from inside a graph, for just as long as its layer needs it."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile.ops.define import define

_numbers = itertools.count()


class OffloadedWeight:
    """The weight `hook.weights_map[name]`, which is read anew on each use.

    A graph refers to it by `handle`. That is a tensor and not a constant, so that equal layers share their code.
    """

    def __init__(self, hook: Any, name: str) -> None:
        self._source, number = (hook, name), next(_numbers)
        with torch.inference_mode(False):
            self.handle = nn.Parameter(torch.tensor(number, device="cpu"), requires_grad=False)
        _weights[number] = self

    def __reduce__(self) -> Any:
        return OffloadedWeight, self._source

    def read(self) -> Tensor:
        hook, name = self._source
        return hook.weights_map[name]


_weights: weakref.WeakValueDictionary[int, OffloadedWeight] = weakref.WeakValueDictionary()


def _fetch(handle: Tensor, sizes: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return _like(handle, sizes, dtype, device).copy_(_weights[int(handle)].read().detach())


def _like(handle: Tensor, sizes: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device=device)


fetch_weight = define(
    "fetch_weight(Tensor handle, int[] sizes, ScalarType dtype, Device device) -> Tensor", _fetch, _like
)
