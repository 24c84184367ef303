"""Keeps a model compiled when `multiprocessing` sends it to a worker, with all the graphs that it has so far.

Any other pickle holds the plain model.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

from ragged_compile.core.options import Options
from ragged_compile.frontend.model import CompiledModel
from ragged_compile.frontend.saving.bundle import Bundle
from ragged_compile.frontend.saving.store import Store


def _arrived(options: Options, bundle: Bundle) -> CompiledModel:
    """Rebuilds a `CompiledModel` in the worker, from the graphs that were sent with it."""
    bundle.install(store := Store(options))
    return CompiledModel(store)


def _reduce(model: CompiledModel) -> Any:
    return _arrived, (model.options, Bundle.of(model.store.export()[0]))


def keep_compiled_in_workers() -> None:
    ForkingPickler.register(CompiledModel, _reduce)
