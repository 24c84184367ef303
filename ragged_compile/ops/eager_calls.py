"""An op that stands for a library's own Python code, such as a sharding hook, and runs it unchanged on packed rows.

That code may communicate with other ranks, so a graph must run every such call exactly once, and in order.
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
    """Returns a name by which `eagerly` can call the function, for as long as the function is alive.

    The function takes `x` and the result's dtype, and must treat each row on its own.
    """
    _functions[name := f"call {next(_numbers)}"] = function
    return name


def _eagerly(x: Tensor, name: str, width: int, dtype: torch.dtype, learned: Tensor | None = None) -> Tensor:
    """Calls the named function, or under tracing fakes a result that requires a gradient if `x` or `learned` does."""
    if not _compat.is_fake(x):
        return _functions[name](x, dtype)
    rows = x.sum(-1, keepdim=True) + (0 if learned is None else learned)
    return rows.to(dtype).expand(*x.shape[:-1], width).clone(memory_format=torch.contiguous_format)


eagerly = define_composite(
    "eagerly(Tensor x, str name, SymInt width, ScalarType dtype, Tensor? learned=None) -> Tensor", _eagerly
)
