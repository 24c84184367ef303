"""Has Dynamo move prints, warnings and log messages to the end of the graph, where they would break it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo.source import AttrSource
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable

_LOGGER_METHODS = "debug", "info", "warning", "error", "info_once", "warning_once"
_call_function, _call_method = DebuggingVariable.call_function, LoggingLoggerVariable.call_method


def _print_or_warn(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Left to itself, Dynamo refuses a warning's category, and loses the messages of an inlined call."""
    tx = tx.output.root_tx if tx.output.current_tracer is tx.output.root_tracer else tx
    given = dict(zip(("message", "category"), args, strict=False)) | kwargs
    if variable.value is not warnings.warn or "message" not in given:
        return _call_function(variable, tx, args, kwargs)
    result = _call_function(variable, tx, [given["message"].realize()], {})
    tx.debug_locals[-1][1].extend([given["category"]] if "category" in given else [])
    return result


def _log(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name not in _LOGGER_METHODS or kwargs or not (logger.source and hasattr(logger.value, name)):
        return _call_method(logger, tx, name, args, kwargs)
    method = DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
    return _print_or_warn(method, tx, [argument.realize() for argument in args], {})


@contextlib.contextmanager
def reordering_messages() -> Iterator[None]:
    with (
        mock.patch.object(DebuggingVariable, "call_function", _print_or_warn),
        mock.patch.object(LoggingLoggerVariable, "call_method", _log),
    ):
        yield
