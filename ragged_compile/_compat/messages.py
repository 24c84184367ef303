"""Has Dynamo move prints, warnings and log messages to the end of the graph, so that they don't break it.

One that shows a tensor still breaks the graph, since that tensor may change before the end.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ragged_compile._compat import patches
from ragged_compile._compat.features import SUBSTITUTES
from ragged_compile._compat.graphs import holds_a_tensor
from ragged_compile._compat.unguarded_reads import error_filters

with SUBSTITUTES.needs():
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.misc import DebuggingVariable

_LOGGER_METHODS = "debug", "info", "warning", "error", "info_once", "warning_once"


def _with_categories(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Dynamo's handling of messages, which refuses a warning's category and loses those of an inlined call."""

    def call_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        tx = tx.output.root_tx if tx.output.current_tracer is tx.output.root_tracer else tx
        if holds_a_tensor([*args, *kwargs.values()]) or (kwargs and variable.value is not warnings.warn):
            return stock(variable, tx, [variable], {})  # Dynamo can't move that, and so breaks the graph.
        given = dict(zip(("message", "category"), args, strict=False)) | kwargs
        if variable.value is not warnings.warn or "message" not in given:
            return stock(variable, tx, args, kwargs)
        category = given["category"].as_python_constant() if "category" in given else UserWarning
        if issubclass(category or UserWarning, tuple(error_filters())):
            return stock(variable, tx, [variable], {})  # It may raise, and the model may catch that.
        result = stock(variable, tx, [given["message"].realize()], {})
        tx.debug_locals[-1][1].extend([given["category"]] if "category" in given else [])
        return result

    return call_function


def _as_prints(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Dynamo's handling of a logger, so that its messages are moved as prints are."""

    def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in _LOGGER_METHODS or kwargs or not (logger.source and hasattr(logger.value, name)):
            return stock(logger, tx, name, args, kwargs)
        method = DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
        return method.call_function(tx, [argument.realize() for argument in args], {})

    return call_method


@contextlib.contextmanager
def reordering_messages() -> Iterator[None]:
    config = torch._dynamo.config
    with (
        config.patch(reorderable_logging_functions={*config.reorderable_logging_functions, print, warnings.warn}),
        patches.PRINTS.applied(_with_categories),
        patches.LOGS.applied(_as_prints),
    ):
        yield
