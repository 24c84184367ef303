"""Runs padded models on packed tokens. Only the names listed here are public."""

from ragged_compile._api import compile, restore, stats
from ragged_compile._attention_state import AttentionState
from ragged_compile._custom_ops import per_token
from ragged_compile._recurrent_state import RecurrentState
from ragged_compile._remarks import FallbackWarning, NotPackedError
from ragged_compile._warmup import warmup
from ragged_compile.debug.explain import explain
from ragged_compile.debug.report import Report
from ragged_compile.debug.verify import MismatchError, verify

__all__ = [
    "AttentionState",
    "FallbackWarning",
    "MismatchError",
    "NotPackedError",
    "RecurrentState",
    "Report",
    "compile",
    "explain",
    "per_token",
    "restore",
    "stats",
    "verify",
    "warmup",
]
