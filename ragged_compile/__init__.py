"""Runs padded models on packed tokens. Only the names listed here are public."""

from ragged_compile._api import compile, restore, stats
from ragged_compile._remarks import FallbackWarning, NotPackedError
from ragged_compile.debug.explain import explain

__all__ = ["FallbackWarning", "NotPackedError", "compile", "explain", "restore", "stats"]
