"""Gives ids and masks one layout in memory, or Dynamo would compile apart for slices of a larger batch."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat

_COPIED = (torch.int64, torch.int32, torch.bool)


class Copy(NamedTuple):
    original: Tensor
    plain: Tensor


def _is_odd(item: Any) -> bool:
    if type(item) is not Tensor or item.dtype not in _COPIED or item.layout != torch.strided or item.ndim != 2:
        return False
    is_odd = item.stride() != (item.shape[1], 1) or _compat.is_view(item) or item.storage_offset() != 0
    return is_odd and (item.is_cpu or not item.is_inference())  # see `write_back`


def _plain(item: Tensor) -> Tensor:
    with torch.inference_mode(item.is_inference()):
        return torch.empty(item.shape, dtype=item.dtype, device=item.device).copy_(item)


def with_plain_layouts(args: Any, kwargs: Any) -> tuple[Any, Any, list[Copy]]:
    if not (odd := {id(item): item for item in (*args, *kwargs.values()) if _is_odd(item)}):
        return args, kwargs, []
    tensors = {id(x): x for x in _compat.tree_leaves((args, kwargs)) if type(x) is Tensor and x.layout == torch.strided}
    sharers = collections.Counter(map(_compat.storage_id, tensors.values()))  # a write to one must reach the others
    plain = {key: _plain(item) for key, item in odd.items() if sharers[_compat.storage_id(item)] == 1}
    args, kwargs = tuple(plain.get(id(x), x) for x in args), {name: plain.get(id(x), x) for name, x in kwargs.items()}
    return args, kwargs, [Copy(odd[key], plain[key]) for key in plain]


def write_back(copies: list[Copy]) -> None:
    """An inference tensor doesn't count its writes, so it is compared, which on a GPU would mean a wait."""
    for original, plain in copies:
        if not torch.equal(plain, original) if plain.is_inference() else _compat.version_of(plain) > 1:
            original.copy_(plain)
