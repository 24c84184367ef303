"""Spares a model the compiles that a changing float or a second thread would cause."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from ragged_compile._compat import patches
from ragged_compile._compat.features import FEW_RECOMPILES

_calling_threads: set[int] = set()


class Floats:
    """The floats that one model's traces have seen. Each is a constant until this model changes it.

    Dynamo's own record won't do, as all models of a class share it.
    """

    def __init__(self) -> None:
        # The key is a frame and a source. The value is None once the float has changed.
        self._seen: dict[Any, float | None] = {}

    def varying(self) -> contextlib.AbstractContextManager[None]:
        """Has Dynamo trace a float that has changed as a symbol, until the block ends."""
        return patches.FLOATS.applied(self._watching)

    def _watching(self, stock: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def wrap(builder: Any, value: Any) -> Any:
            if type(value) is float:
                code = builder.tx.output.root_tx.f_code
                key = code.co_filename, code.co_firstlineno, builder.name
                if self._seen.setdefault(key, value) != value:
                    self._seen[key] = None
                    with torch._dynamo.config.patch(specialize_float=False):
                        return builder.wrap_symfloat(value)
            return stock(builder, value)

        return wrap


def note_calling_thread() -> None:
    """Fixes the order of Dynamo's cache, for the whole process, once a second thread calls.

    A hit moves its graph to the front. A thread that is partway through the cache then misses that graph,
    and compiles it again.
    """
    if len(_calling_threads) < 2:
        _calling_threads.add(threading.get_ident())
        if len(_calling_threads) > 1:
            with FEW_RECOMPILES.needs():
                patches.CACHE_ORDER.target()(False)
