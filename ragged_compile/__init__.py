"""A `torch.compile` backend that runs padded models on packed tokens. Only the names in `__all__` are public."""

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
    from ragged_compile.debug.explain import explain
    from ragged_compile.debug.report import Report
    from ragged_compile.debug.verify import MismatchError, Verification, verify

    # A checkout that isn't installed has no entry point to register the backend.
    _compat.offer_backend("ragged", "ragged_compile.entry_point:ragged")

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
        """Returns a placeholder for a public name that couldn't be imported. Calling it raises with the reason."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

        # It is an exception so that it can also stand for `MismatchError` in an `except` clause.
        class Unavailable(Exception):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                _availability.require(_compat.features.CORE)

        return Unavailable
