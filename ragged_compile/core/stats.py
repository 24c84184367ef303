"""Counts what each call did, for `stats`, and warns once about each kind of fallback."""

import collections
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from ragged_compile.core.remarks import FallbackWarning, Remark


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
    saved_work: float = 0.0  # It is the share of the padded model's linear work that didn't run.
    # It counts the partial outputs that had to be finished, by output and by the line that read it.
    finished: dict[str, int] = dataclasses.field(default_factory=dict)


class Ledger:
    """The totals of one model, or of the process. Whatever is added to a ledger is also added to its parent."""

    def __init__(self, parent: "Ledger | None" = None) -> None:
        self._parent = parent
        self._lock = threading.Lock()
        self._counts: dict[str, int] = collections.defaultdict(int)
        self._fallbacks: collections.Counter[str] = collections.Counter()
        self._finished: collections.Counter[str] = collections.Counter()
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        """Makes a copy of a model, here or in another process, start counting from zero."""
        return _fresh_ledger, ()

    def add_call(self, counts: Mapping[str, int], graphs: Iterable[object]) -> None:
        if self._parent:
            self._parent.add_call(counts, graphs)
        with self._lock:
            self._counts["calls"] += 1
            for name, amount in counts.items():
                self._counts[name] += amount
            for graph in graphs:
                if graph not in self._graphs:
                    self._counts["graphs"] += 1
                    self._graphs.add(graph)

    def note(self, remark: Remark, warn: bool = True) -> None:
        """Counts a fallback, and warns if it is the first of its kind."""
        if self._parent:
            self._parent.note(remark, warn=False)
        with self._lock:
            is_first = remark.reason.code not in self._fallbacks
            self._fallbacks[remark.reason.code] += 1
        if is_first and warn and not remark.reason.quiet:
            warnings.warn(f"ragged_compile: {remark}", FallbackWarning, stacklevel=4)

    def note_finished(self, output: str) -> None:
        """Counts a partial output whose missing rows had to be computed."""
        if self._parent:
            self._parent.note_finished(output)
        with self._lock:
            self._finished[output] += 1

    def take_back(self, skipped_work: int) -> None:
        """Stops counting work as skipped, because it had to be done later."""
        if self._parent:
            self._parent.take_back(skipped_work)
        with self._lock:
            self._counts["skipped_work"] -= skipped_work

    def snapshot(self) -> Stats:
        with self._lock:
            counts = dict(self._counts)
            work, skipped = counts.pop("linear_work", 0), counts.pop("skipped_work", 0)
            saved = max(0.0, skipped / work) if work else 0.0
            return Stats(**counts, fallbacks=dict(self._fallbacks), saved_work=saved, finished=dict(self._finished))


PROCESS = Ledger()


def _fresh_ledger() -> Ledger:
    return Ledger(PROCESS)
