"""Runs a peer in a process of its own.

Once a process has more OpenMP threads than cores, they sleep instead of spinning, and small ops get slower by half.
A peer that runs ops on a thread of its own, as CTranslate2 does, would do that to torch.
"""

import functools
import multiprocessing
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_made: dict[str, Callable[..., Any]] = {}


def _make(make: Callable[..., Any], arguments: bytes) -> list[str]:
    made = make(*pickle.loads(arguments))
    _made.update(made if isinstance(made, Mapping) else {"": made} if made else {})
    return list(_made)


def _call(name: str, *arguments: Any) -> Any:
    return _made[name](*arguments)


def apart(make: Callable[..., Any], *arguments: Any) -> dict[str, Callable[..., Any]]:
    """Calls `make` in a new process, and returns a proxy for each function that it gives. A lone one is named ""."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(name: str, *arguments: Any) -> Any:
        return pool.submit(_call, name, *arguments).result()

    # The pool would copy tensors to shared memory on its own thread, and so start more OpenMP threads here.
    names = pool.submit(_make, make, pickle.dumps(arguments)).result()
    return {name: functools.partial(call, name) for name in names}
