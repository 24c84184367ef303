"""Finds the tensors in any result, and tells rounding from a real difference."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def tensors_in(item: Any, path: str, within: frozenset[int] = frozenset()) -> Iterator[tuple[str, Tensor]]:
    """Looks inside containers, and inside objects such as caches."""
    if isinstance(item, Tensor):
        yield path, item
    elif id(item) not in within and not isinstance(item, nn.Module | type | types.ModuleType | types.FunctionType):
        if isinstance(item, Mapping):
            parts = {f"{path}.{key}": part for key, part in item.items()}
        elif isinstance(item, list | tuple):
            parts = {f"{path}[{index}]": part for index, part in enumerate(item)}
        else:
            parts = {f"{path}.{name}": part for name, part in getattr(item, "__dict__", {}).items()}
        for inner_path, part in parts.items():
            yield from tensors_in(part, inner_path, within | {id(item)})


def tolerance_for(dtypes: set[torch.dtype]) -> float:
    """That of the coarsest type that took part."""
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=_TOLERANCES[torch.float32])


def differs(actual: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Where they differ by more than `tolerance` of the value's size plus the tensor's mean size."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return actual != expected
    actual, expected = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (actual, expected))
    sizes = expected.abs()
    usual = sizes[sizes < 9000]  # neither NaN nor a mask's fill
    floor = tolerance * float(usual.mean()) if usual.numel() else 0.0
    return ~torch.isclose(actual, expected, rtol=tolerance, atol=floor, equal_nan=True)
