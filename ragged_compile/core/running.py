"""The call that is running. Code at any depth adds its counts and its remarks to that call."""

import collections
import contextlib
import contextvars
import warnings
from collections.abc import Iterator
from typing import Any, Self, TypeVar

from ragged_compile.core.progress import Progress
from ragged_compile.core.remarks import FallbackWarning, Reason, Refusal, Remark
from ragged_compile.core.stats import Ledger

Setting = TypeVar("Setting")

_ACTIVE: contextvars.ContextVar["Call | None"] = contextvars.ContextVar("ragged_call", default=None)
_WARMING = contextvars.ContextVar("ragged_warming", default=False)
_UNRECORDED = contextvars.ContextVar("ragged_unrecorded", default=False)
active_call, is_warming_up, is_unrecorded = _ACTIVE.get, _WARMING.get, _UNRECORDED.get


class Call:
    """One call of a compiled function, which may run several graphs. It is the active call within its `with` block."""

    subject = "the model"  # The line of progress names this.

    def __init__(self, ledger: Ledger, explaining: bool = False) -> None:
        self.ledger = ledger
        self.explaining = explaining  # A tool is watching, so the call warns of nothing and keeps its details.
        self.may_wait = True  # It may wait for work that only makes later calls faster, such as timing kernels.
        self.may_start_again = True  # Its current graph may stop halfway and run padded, which a sharded one can't.
        self.counts: dict[str, int] = collections.defaultdict(int)
        self.remarks: dict[Reason, Remark] = {}
        self.graphs: list[Any] = []
        self.progress: Progress | None = None  # A call has one from the time that it first compiles something.

    def remark(self, remark: Remark) -> None:
        self.remarks.setdefault(remark.reason, remark)

    def __enter__(self) -> Self:
        self._token = _ACTIVE.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _ACTIVE.reset(self._token)
        if self.progress:
            self.progress.close()
        if not _UNRECORDED.get():
            self.ledger.add_call(self.counts, self.graphs)
            for remark in self.remarks.values():
                self.ledger.note(remark, warn=not self.explaining)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Setting], value: Setting) -> Iterator[None]:
    """Gives a context variable this value until the block ends."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def warming_up() -> contextlib.AbstractContextManager[None]:
    """Marks the calls in this block as a warm-up."""
    return setting(_WARMING, True)


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """Keeps calls and reads out of `stats`. It is for those that we make ourselves, as on made-up inputs."""
    return setting(_UNRECORDED, True)


def uncounted() -> contextlib.AbstractContextManager[None]:
    """Keeps work out of the active call's counts. It is for work that only checks that call."""
    return setting(_ACTIVE, None)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Counts the block as time that the user waits for a compile, and tells of that if it grows long."""
    if call := active_call():
        progress = call.progress = call.progress or Progress(call.subject)
        with progress.compiling():
            yield
    else:
        with contextlib.closing(Progress(Call.subject)) as progress, progress.compiling():
            yield


def may_wait() -> bool:
    """Tells whether the active call may wait for work that only makes later calls faster."""
    return (call := active_call()) is None or call.may_wait


def is_explaining() -> bool:
    """Tells whether a tool is watching the active call."""
    return (call := active_call()) is not None and call.explaining


def count(name: str, amount: int = 1) -> None:
    if call := active_call():
        call.counts[name] += amount


def prefer_padded(reason: Reason, detail: str) -> None:
    """Stops a packed run that is right but too slow, if its graph can start again padded. Otherwise it reports that."""
    if call := active_call():
        if call.may_start_again:
            raise Refusal(reason, detail)
        call.remark(Remark(reason, detail))


def report(remark: Remark) -> None:
    """Adds a remark to the active call. Outside any call, it warns at once."""
    if call := active_call():
        call.remark(remark)
    elif not remark.reason.quiet:
        warnings.warn(f"ragged_compile: {remark}", FallbackWarning, stacklevel=2)
