"""Counts what each call did, for `stats`, and warns once about each kind of fallback."""

import collections
import contextlib
import contextvars
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from ragged_compile.core.remarks import FallbackWarning, Reason, Remark


@dataclasses.dataclass(frozen=True)
class Stats:
    """A snapshot of the counters. The token counts cover packed calls: before, and after packing."""

    calls: int = 0
    packed_calls: int = 0
    padded_tokens: int = 0
    packed_tokens: int = 0
    graphs: int = 0
    plans: int = 0
    captures: int = 0
    replays: int = 0
    fallbacks: dict[str, int] = dataclasses.field(default_factory=dict)
    saved_work: float = 0.0  # the share of the padded model's linear work that didn't run


class Ledger:
    """The totals of one model, or of the process."""

    def __init__(self, parent: "Ledger | None" = None) -> None:
        self._parent = parent
        self._lock = threading.Lock()
        self._counts: dict[str, int] = collections.defaultdict(int)
        self._fallbacks: collections.Counter[str] = collections.Counter()
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, call: "Call", warn: bool = True) -> None:
        if self._parent:
            self._parent.add(call, warn=False)
        with self._lock:
            counts = self._counts
            for name, amount in call.counts.items():
                counts[name] += amount
            counts["calls"] += 1
            counts["packed_calls"] += call.packed
            for graph in call.graphs:
                if graph not in self._graphs:
                    counts["graphs"] += 1
                    self._graphs.add(graph)
        for remark in call.remarks.values():
            self._count(remark, warn)

    def _count(self, remark: Remark, warn: bool) -> None:
        with self._lock:
            is_fresh = remark.reason.code not in self._fallbacks
            self._fallbacks[remark.reason.code] += 1
        if is_fresh and warn and not remark.reason.quiet:
            warnings.warn(f"ragged_compile: {remark}", FallbackWarning, stacklevel=5)

    def note(self, remark: Remark, warn: bool = True) -> None:
        """Of something that happened outside any call."""
        if self._parent:
            self._parent.note(remark, warn=False)
        self._count(remark, warn)

    def snapshot(self) -> Stats:
        with self._lock:
            counts = dict(self._counts)
            work, skipped = counts.pop("linear_work", 0), counts.pop("skipped_work", 0)
            return Stats(
                **counts, fallbacks=dict(self._fallbacks), saved_work=max(0.0, skipped / work) if work else 0.0
            )


PROCESS = Ledger()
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
        self.pad_rows_read = False  # a library is known to read them from this call's outputs
        self.is_known_backbone = False  # or is known not to, if the call comes from it
        self.last_break: tuple[str, str] | None = None
        self.arguments: Any = None  # given if it mustn't wait for a compile
        self.backlog: Any = None  # the work that waits, once some does
        self.offered_step: Any = None  # the `Step` that `generate` vouches for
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
    """For calls on made-up inputs that the user didn't ask for."""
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
