"""A call as the frontend knows it, and the call that a running graph belongs to."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import NotPackedError, Reason, Remark
from ragged_compile.core.stats import PROCESS, Ledger
from ragged_compile.frontend.repeats import Trace
from ragged_compile.frontend.variant import GraphRun
from ragged_compile.integrations.transformers.generate import Promises

NO_ATTENTION = Remark(Reason.NO_ATTENTION, "no attention was found, so nothing was packed")
RECOMPILE_LIMIT = Remark(Reason.RECOMPILE_LIMIT, "Dynamo's recompile limit was hit, so new kinds of call run padded")

# There is one ledger for each use of `torch.compile`.
_ledgers: weakref.WeakKeyDictionary[Any, Ledger] = weakref.WeakKeyDictionary()
STORES: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # It has the `Store` of each of those too.


class ModelCall(running.Call):
    """One call of a compiled model, with the state that its graphs share."""

    def __init__(self, ledger: Ledger, context: object, explaining: bool = False) -> None:
        super().__init__(ledger, explaining)
        self.context = context  # It is Dynamo's, and tells this call's graphs from those of another compiled model.
        self.arguments: tuple[Any, Any] = (), {}
        self.promises = Promises()
        self.runs: list[GraphRun] = []  # What each graph did. It is kept only for a tool.
        self.traced: list[Trace] = []  # The graphs of the frame that it last had traced.
        self.saw_attention = self.has_partial_outputs = self.has_new_labels = self.is_deferred = False

    def fall_back(self, remark: Remark, raises: bool, error: Exception | None = None) -> None:
        """Records why work runs padded. `raises` is true where the option `strict` objects to that."""
        if raises:
            raise NotPackedError(str(remark)) from error
        self.remark(remark)


def ledger_of(context: object) -> Ledger:
    """Returns the ledger for one use of `torch.compile(backend="ragged")`."""
    if context is None:
        return Ledger(PROCESS)
    return _ledgers.get(context) or _ledgers.setdefault(context, Ledger(PROCESS))


def note_recompile_limit(context: object) -> None:
    """Records that Dynamo's recompile limit was hit, if `context` is a `torch.compile` that uses our backend."""
    if context is not None and context in _ledgers:
        with ModelCall(_ledgers[context], context) as call:
            call.remark(RECOMPILE_LIMIT)


@contextlib.contextmanager
def _call_of_its_own(caller: _compat.Caller, is_last: bool, strict: bool) -> Iterator[ModelCall]:
    with ModelCall(ledger_of(caller.context), caller.context) as call:
        if store := STORES.get(caller.context) if caller.context is not None else None:
            call.progress, store.progress = store.progress, None
        yield call
        if is_last and not (caller.resumed or call.saw_attention):
            call.fall_back(NO_ATTENTION, strict)
        if store and call.progress:
            store.update_cache()


def call_behind(caller: _compat.Caller, is_last: bool, strict: bool) -> contextlib.AbstractContextManager[ModelCall]:
    """Gives the call that a graph's run belongs to. Plain `torch.compile` shows us no calls, so each run is one."""
    if isinstance(call := running.active_call(), ModelCall) and call.context is caller.context:
        return contextlib.nullcontext(call)
    return _call_of_its_own(caller, is_last, strict)
