"""Runs padded models on packed tokens. Only the names listed here are public."""

from ragged_compile.api.attention_state import AttentionState
from ragged_compile.api.compile import compile, restore, stats
from ragged_compile.api.per_token import per_token
from ragged_compile.api.recurrent_state import BatchSplit, RecurrentState
from ragged_compile.api.saving import load, save
from ragged_compile.api.warmup import warmup
from ragged_compile.api.workers import keep_compiled_in_workers as _keep_compiled_in_workers
from ragged_compile.core.remarks import FallbackWarning, NotPackedError, UnavailableError
from ragged_compile.core.stats import Stats
from ragged_compile.debug.explain import explain
from ragged_compile.debug.report import Report
from ragged_compile.debug.verify import MismatchError, Verification, verify

__all__ = [
    "AttentionState",
    "BatchSplit",
    "FallbackWarning",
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

_keep_compiled_in_workers()
