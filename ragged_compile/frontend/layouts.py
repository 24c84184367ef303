"""Gives ids and masks one layout in memory. Otherwise Dynamo would compile again for a slice of a larger batch."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.frontend.checking.compare import tensors_in

_COPIED = (torch.int64, torch.int32, torch.bool)


class Copy(NamedTuple):
    """An argument, and the contiguous copy that the model is given in its place."""

    original: Tensor
    plain: Tensor


def _is_odd(item: Any) -> bool:
    """Tells whether an argument is a 2-D tensor of ids or a mask, and is a view or isn't contiguous."""
    if type(item) is not Tensor or item.dtype not in _COPIED or item.layout != torch.strided or item.ndim != 2:
        return False
    is_odd = item.stride() != (item.shape[1], 1) or _compat.is_view(item) or item.storage_offset() != 0
    # On a GPU, `write_back` would have to wait for the device to compare an inference tensor.
    return is_odd and (item.is_cpu or not item.is_inference())


def _plain(item: Tensor) -> Tensor:
    with torch.inference_mode(item.is_inference()):
        return torch.empty(item.shape, dtype=item.dtype, device=item.device).copy_(item)


def with_plain_layouts(args: Any, kwargs: Any) -> tuple[Any, Any, list[Copy]]:
    """Returns the arguments with contiguous copies of the odd ones, and those copies for `write_back`."""
    if not (odd := {id(item): item for item in (*args, *kwargs.values()) if _is_odd(item)}):
        return args, kwargs, []
    tensors = {id(x): x for x in _compat.tree_leaves((args, kwargs)) if type(x) is Tensor and x.layout == torch.strided}
    # Tensors that share memory aren't copied, since a write to one must reach the others.
    sharers = collections.Counter(map(_compat.storage_id, tensors.values()))
    plain = {key: _plain(item) for key, item in odd.items() if sharers[_compat.storage_id(item)] == 1}
    args, kwargs = tuple(plain.get(id(x), x) for x in args), {name: plain.get(id(x), x) for name, x in kwargs.items()}
    return args, kwargs, [Copy(odd[key], plain[key]) for key in plain]


def write_back(copies: list[Copy]) -> None:
    """Copies what the model wrote to each copy back into the caller's tensor.

    An inference tensor doesn't count its writes, so its values are compared instead.
    """
    for original, plain in copies:
        values = plain.as_strided(original.shape, (original.shape[1], 1))
        if not torch.equal(values, original) if plain.is_inference() else _compat.version_of(plain) > 1:
            original.copy_(values)
        if (plain.shape, plain.stride()) != (values.shape, values.stride()):  # The model has reshaped it in place.
            strides = {1: original.stride(1), original.shape[1]: original.stride(0)}
            original.as_strided_(plain.shape, [strides.get(stride, 1) for stride in plain.stride()])


def share_memory_again(result: Any, copies: list[Copy]) -> None:
    """Points each copy that the model has handed back at the caller's own memory, so that a write reaches both."""
    returned = {id(x) for _, x in tensors_in(result, "")}
    for original, plain in copies:
        if id(plain) in returned:
            plain.data = original
