"""Stops a model from compiling again and again, where a loop or a cache of its own makes each size a new graph."""

import collections
import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core.remarks import Reason, Remark

_MOST_SIZES = 8
KEEPS_COMPILING = Remark(
    Reason.RECOMPILE_LIMIT,
    f"one kind of call has been compiled for {_MOST_SIZES} different sizes, so it runs eagerly at any other",
)


class Repeats:
    """The traces that one entry's frames have had."""

    def __init__(self) -> None:
        self._without_attention: set[types.CodeType] = set()
        self._sizes: dict[Any, set[Any]] = collections.defaultdict(set)

    def note_trace(self, code: types.CodeType, has_attention: bool) -> None:
        (self._without_attention.discard if has_attention else self._without_attention.add)(code)

    def is_pointless(self, code: types.CodeType) -> bool:
        """Tells whether this frame had no attention when it was traced. Its ops then run as they would eagerly."""
        return code in self._without_attention

    def has_had_enough(self, code: types.CodeType, kind: str, values: Sequence[Any]) -> bool:
        """Counts a frame that needs a trace, and tells whether too many sizes of this kind of call already have."""
        sizes = self._sizes[id(code), kind]
        own = tuple(x.shape for x in _compat.tree_leaves(values) if isinstance(x, Tensor) and not x.is_nested)
        if len(sizes) < _MOST_SIZES:
            sizes.add(own)
        return own not in sizes
