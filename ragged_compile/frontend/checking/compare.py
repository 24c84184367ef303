"""Finds the tensors in any result, and tells rounding from a real difference."""

import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile.ops.visibility import HIDES


def _parts(item: Any, path: str) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return {f"{path}.{key}": part for key, part in item.items()}
    if isinstance(item, list | tuple):
        return {f"{path}[{index}]": part for index, part in enumerate(item)}
    names = [field.name for field in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else ()
    return {f"{path}.{name}": getattr(item, name, None) for name in (*names, *getattr(item, "__dict__", ()))}


def tensors_in(
    item: Any, path: str, numbers: bool = False, within: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor in `item` with its path, looking inside containers and inside objects such as caches.

    With `numbers`, it also yields arrays and numbers, as tensors.
    """
    is_array = getattr(getattr(item, "dtype", None), "kind", "") in tuple("fiub")
    if isinstance(item, Tensor):
        yield path, item
    elif numbers and (is_array or isinstance(item, float) or (type(item) is int and abs(item) < 2**63)):
        yield path, torch.tensor(item, device="cpu")
    elif id(item) not in within and not isinstance(item, nn.Module | type | types.ModuleType | types.FunctionType):
        for inner_path, part in _parts(item, path).items():
            yield from tensors_in(part, inner_path, numbers, within | {id(item)})


def differs(actual: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Marks the elements that differ by over `tolerance` times the sum of their own and the mean magnitude."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return actual != expected
    actual, expected = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (actual, expected))
    sizes = expected.abs()
    usual = sizes[sizes < -HIDES]  # This leaves out NaN and a mask's large fill.
    floor = tolerance * float(usual.mean()) if usual.numel() else 0.0
    return ~torch.isclose(actual, expected, rtol=tolerance, atol=floor, equal_nan=True)
