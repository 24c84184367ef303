"""Speeds up TRL's fused language-model head on a CPU, when it follows a compiled model's backbone.

On a GPU, the head scores only the labelled rows. On a CPU it scores the padding too, in tiles far larger than any
cache. After a compiled backbone, we make it take its GPU path on a CPU as well, in small tiles. For any other model it
is unchanged.
"""

import contextvars
from typing import Any

import torch
from torch import Tensor

from ragged_compile.integrations.callers import callers

_HOME, _FORWARD, _FARTHEST_CALLER = "trl.trainer.utils", "_fused_forward", 9
_IS_COMPACT, _FUNCTION, _TILE = "_use_triton", "_ChunkedLogProbFunction", "_CHUNKED_LOGPROB_CHUNK_SIZE"
_TILE_ELEMENTS, _NARROWEST_TILE = 1 << 20, 512
# True from a call of a compiled backbone until the head that follows it runs.
_follows_us = contextvars.ContextVar("ragged_head_follows", default=False)


class _Head:
    """Replaces two of TRL's globals: its test for scoring only the labelled rows, and its autograd function."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._is_compact, self._function, self._tile = names[_IS_COMPACT], names[_FUNCTION], names[_TILE]

    def is_compact(self, device: torch.device) -> bool:
        return self._is_compact(device) or (device.type == "cpu" and _follows_us.get())

    def apply(self, rows: Tensor, *others: Any) -> Any:
        if _follows_us.get() and rows.is_cpu:
            width = min(self._tile, max(_NARROWEST_TILE, _TILE_ELEMENTS // max(len(rows), 1)))
            others = tuple(width if given is self._tile else given for given in others)
        _follows_us.set(False)
        return self._function.apply(rows, *others)


def note_backbone_call() -> None:
    """Notes that TRL's fused head comes next, if its `forward` is the caller. The first such call patches TRL.

    Nothing changes for a version of TRL whose `forward` lacks the names that we know.
    """
    for home, frame in callers(_FARTHEST_CALLER):
        names, code = frame.f_globals, frame.f_code
        if (home, code.co_name) == (_HOME, _FORWARD):
            if "compact" in code.co_varnames and {_IS_COMPACT, _FUNCTION, _TILE} <= set(code.co_names):
                if not isinstance(names[_FUNCTION], _Head):
                    head = names[_FUNCTION] = _Head(names)
                    names[_IS_COMPACT] = head.is_compact
                _follows_us.set(True)
            return
