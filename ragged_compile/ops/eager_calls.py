"""Ops that stand for a library's own Python, such as a sharding hook, which runs as it is, on packed rows.

Each may communicate with other ranks. So a graph must run every one of them once, and in order.
"""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.ops.define import define_composite

_numbers = itertools.count()
_functions: weakref.WeakValueDictionary[str, Callable[..., Tensor]] = weakref.WeakValueDictionary()


def register(function: Callable[..., Tensor]) -> str:
    """Its name for the op, which holds while it lives. It takes `x` and the result's type, and keeps rows apart."""
    _functions[name := f"call {next(_numbers)}"] = function
    return name


def _eagerly(x: Tensor, name: str, width: int, dtype: torch.dtype, learned: Tensor | None = None) -> Tensor:
    """The result has a gradient if `x` or `learned` has."""
    if not _compat.is_fake(x):
        return _functions[name](x, dtype)
    rows = x.sum(-1, keepdim=True) + (0 if learned is None else learned)
    return rows.to(dtype).expand(*x.shape[:-1], width).clone(memory_format=torch.contiguous_format)


eagerly = define_composite(
    "eagerly(Tensor x, str name, SymInt width, ScalarType dtype, Tensor? learned=None) -> Tensor", _eagerly
)
