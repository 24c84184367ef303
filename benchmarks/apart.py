"""Runs a peer in a process of its own. Loading CTranslate2, for one, slows torch's threads by about a third."""

import functools
import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_made: dict[str, Callable[..., Any]] = {}


def _make(make: Callable[..., Any], *arguments: Any) -> list[str]:
    made = make(*arguments)
    _made.update(made if isinstance(made, Mapping) else {"": made} if made else {})
    return list(_made)


def _call(name: str, *arguments: Any) -> Any:
    return _made[name](*arguments)


def apart(make: Callable[..., Any], *arguments: Any) -> dict[str, Callable[..., Any]]:
    """Calls `make` in a new process, and returns a proxy for each function that it gives. A lone one is named ""."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(name: str, *arguments: Any) -> Any:
        return pool.submit(_call, name, *arguments).result()

    return {name: functools.partial(call, name) for name in pool.submit(_make, make, *arguments).result()}
