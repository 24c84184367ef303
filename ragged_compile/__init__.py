"""Runs padded models on packed tokens. Only the names listed here are public."""

from ragged_compile.api.attention_state import AttentionState
from ragged_compile.api.compile import compile, restore, stats
from ragged_compile.api.per_token import per_token
from ragged_compile.api.recurrent_state import RecurrentState
from ragged_compile.api.warmup import warmup
from ragged_compile.core.remarks import FallbackWarning, NotPackedError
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
