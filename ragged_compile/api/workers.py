"""A model that `multiprocessing` sends to a worker stays compiled, with all that it has compiled so far.

Any other pickle holds the plain model.
"""

import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import nn

from ragged_compile.api.compile import integrate
from ragged_compile.core.options import Options
from ragged_compile.core.stand_in import Method, StandIn
from ragged_compile.core.stats import PROCESS, Ledger
from ragged_compile.frontend.entry import CompiledForward, compiled_forward
from ragged_compile.frontend.saving.bundle import Bundle
from ragged_compile.frontend.saving.store import Store


class _Arrived(CompiledForward):
    """Its module is still empty while it is unpickled, so the rest of `compile` waits for the first call."""

    _lock, _is_complete = threading.Lock(), False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_complete:
            with self._lock:
                if not self._is_complete:
                    integrate(self)
                    self._is_complete = True
        return super().__call__(*args, **kwargs)


def _stand_in(target: nn.Module, original: Method, parts: tuple[Store, Ledger], shadows: bool) -> StandIn:
    return StandIn(target, "forward", original, _Arrived(target, original, *parts), shadows)


def _store(options: Options, bundle: Bundle) -> Store:
    bundle.install(store := Store(options))
    return store


def _reduce_store(store: Store) -> Any:
    return _store, (store.options, Bundle.of(store.export()[0]))


def _reduce_stand_in(stand_in: StandIn) -> Any:
    if not (stand_in.enabled and (forward := compiled_forward(stand_in))):
        return stand_in.__reduce__()
    return _stand_in, (forward.module, stand_in.original, (forward.entry.store, forward.entry.ledger), stand_in.shadows)


def _ledger() -> Ledger:
    return Ledger(PROCESS)


def keep_compiled_in_workers() -> None:
    ForkingPickler.register(StandIn, _reduce_stand_in)
    ForkingPickler.register(Store, _reduce_store)
    ForkingPickler.register(Ledger, lambda ledger: (_ledger, ()))
