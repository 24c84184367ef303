"""The call that is running: what it has counted and remarked, and what its caller has said of it."""

import collections
import contextlib
import contextvars
import warnings
from collections.abc import Iterator
from typing import Any

from ragged_compile.core.remarks import FallbackWarning, Reason, Remark
from ragged_compile.core.stats import Ledger

_ACTIVE: contextvars.ContextVar["Call | None"] = contextvars.ContextVar("ragged_call", default=None)


class Call:
    """One call of a compiled function, which may run several graphs. A context manager."""

    def __init__(self, ledger: Ledger, context: Any, explaining: bool = False) -> None:
        self.ledger, self.context, self.explaining = ledger, context, explaining
        self.counts: dict[str, int] = collections.defaultdict(int)
        self.remarks: dict[Reason, Remark] = {}
        self.graphs: list[Any] = []
        self.runs: list[Any] = []  # for `explain`: what each graph did, in order
        self.attended: dict[str, Any] = {}  # and, of the current one, what each attention did
        self.arguments: Any = None  # given if it mustn't wait for a compile
        self.masks_its_caches = False  # `generate` vouches that nothing reads the padding of a cache that it writes
        self.has_partial_outputs = self.has_new_labels = False
        self.offered_step: Any = None  # the `StepOffer` that `generate` vouches for
        self.step: Any = None  # the same, while a graph that may take it runs
        self.packed = False
        self.saw_attention = False

    def remark(self, remark: Remark) -> None:
        self.remarks.setdefault(remark.reason, remark)

    def __enter__(self) -> "Call":
        self._token = _ACTIVE.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _ACTIVE.reset(self._token)
        if not _UNRECORDED.get():
            self.ledger.add(self, warn=not self.explaining)


active_call = _ACTIVE.get
_WARMING = contextvars.ContextVar("ragged_warming", default=False)
is_warming_up = _WARMING.get


_UNRECORDED = contextvars.ContextVar("ragged_unrecorded", default=False)
is_unrecorded = _UNRECORDED.get


@contextlib.contextmanager
def _setting(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def warming_up() -> contextlib.AbstractContextManager[None]:
    return _setting(_WARMING)


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """For calls on made-up inputs, and reads of outputs, that the user didn't ask for."""
    return _setting(_UNRECORDED)


def is_hurried() -> bool:
    """Whether the running call mustn't wait for work that would only make later ones faster."""
    return (call := active_call()) is not None and call.arguments is not None


def count(name: str, amount: int = 1) -> None:
    if call := active_call():
        call.counts[name] += amount


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For work that only checks the call's own."""
    token = _ACTIVE.set(None)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def report(remark: Remark) -> None:
    if call := active_call():
        call.remark(remark)
    elif not remark.reason.quiet:
        warnings.warn(f"ragged_compile: {remark}", FallbackWarning, stacklevel=2)
