"""Runs padded models on packed tokens. Only the names listed here are public."""

from typing import TYPE_CHECKING, Any

from ragged_compile import _compat
from ragged_compile.core import availability as _availability
from ragged_compile.core.remarks import FallbackWarning, LateReadError, NotPackedError, UnavailableError
from ragged_compile.core.stats import Stats

# On a torch that lacks what we need, the import still succeeds, and the first use tells why nothing works.
with _compat.features.CORE.needs():
    from ragged_compile.api.attention_state import AttentionState
    from ragged_compile.api.compile import compile, restore, stats
    from ragged_compile.api.per_token import per_token
    from ragged_compile.api.recurrent_state import BatchSplit, RecurrentState
    from ragged_compile.api.saving import load, save
    from ragged_compile.api.warmup import warmup
    from ragged_compile.api.workers import keep_compiled_in_workers as _keep_compiled_in_workers
    from ragged_compile.debug.explain import explain
    from ragged_compile.debug.report import Report
    from ragged_compile.debug.verify import MismatchError, Verification, verify

    _keep_compiled_in_workers()
    _compat.offer_backend("ragged", "ragged_compile.entry_point:ragged")  # A bare checkout has no entry point.

__all__ = [
    "AttentionState",
    "BatchSplit",
    "FallbackWarning",
    "LateReadError",
    "MismatchError",
    "NotPackedError",
    "RecurrentState",
    "Report",
    "Stats",
    "UnavailableError",
    "Verification",
    "compile",
    "explain",
    "load",
    "per_token",
    "restore",
    "save",
    "stats",
    "verify",
    "warmup",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """A public name that couldn't be imported raises when it is called."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

        class Unavailable(Exception):  # It also serves for `MismatchError` in an `except` clause.
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                _availability.require(_compat.features.CORE)

        return Unavailable
