"""Fills in `config.problem_type` just before the call in which a classifier would do so itself.

Otherwise the first step with labels would be traced for a setting that only it has, and the second traced again.
"""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat


@functools.cache
def _fills_it_in(function: Any) -> bool:
    """Tells whether a function of the library's stores that setting. All those that do follow one rule."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not (isinstance(code, types.CodeType) and _compat.is_from(function, "transformers", "torch")):
        return False
    return any((step.opname, step.argval) == ("STORE_ATTR", "problem_type") for step in dis.get_instructions(code))


def _problem_of(model: Any, labels: Tensor) -> str | None:
    """Returns the setting that the model would store for these labels, or None if that isn't certain."""
    count, forward = model.config.num_labels, type(model).forward
    asks_its_loss = "loss_function" in inspect.unwrap(forward).__code__.co_names and _fills_it_in(model.loss_function)
    is_the_librarys = _compat.is_from(forward, "transformers", "torch")
    stores_it = is_the_librarys and (asks_its_loss or _fills_it_in(forward))
    if not stores_it or getattr(model, "num_labels", count) != count:
        return None
    is_single = count > 1 and labels.dtype in (torch.long, torch.int)
    return "regression" if count == 1 else f"{'single' if is_single else 'multi'}_label_classification"


def unset_classifier(models: Sequence[Any], function: Any) -> Any:
    """Returns the model if `function` is the `forward` of a classifier that lacks the setting, and else None."""
    model: Any = models[0] if models and getattr(function, "__self__", None) is models[0] else None
    is_classifier = model is not None and type(model).__name__.endswith("Classification")
    return model if is_classifier and getattr(model.config, "problem_type", "") is None else None


@contextlib.contextmanager
def filled_in(model: Any, labels: Any) -> Iterator[None]:
    """Stores the setting for one call, and takes it back if that call fails."""
    model.config.problem_type = _problem_of(model, labels) if isinstance(labels, Tensor) else None
    try:
        yield
    except BaseException:
        model.config.problem_type = None
        raise
