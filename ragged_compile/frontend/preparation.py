"""Gets torch ready for our first trace: it installs the lasting patches, and probes each feature."""

import functools

from ragged_compile import _compat
from ragged_compile._compat import features
from ragged_compile.core import availability
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.frontend import backend_frames, calls, substitutes
from ragged_compile.partial.probe import prepare_partials


def replaced_function() -> Remark | None:
    """Returns a reason to run the plain model if a function of `torch.nn.functional` has been replaced."""
    name = _compat.replaced_function()
    return Remark(Reason.UNSUPPORTED_GRAPH, f"torch.nn.functional.{name} has been replaced") if name else None


def _note_replaced_function(context: object) -> None:
    if remark := replaced_function():
        calls.ledger_of(context).note(remark)


@functools.cache
def _prepare_once() -> None:
    with features.CORE.needs():
        prepare_partials()
        with features.SUBSTITUTES.needs():
            substitutes.install()
        _compat.watch_recompile_limit(calls.note_recompile_limit)
        _compat.run_probes()
        _compat.watch_frames(backend_frames.on_miss, _note_replaced_function)


def prepare_torch() -> None:
    """Raises `UnavailableError` if nothing can be compiled, and warns once of each other feature that is off."""
    with _compat.tracing_alone():
        _prepare_once()
    availability.require(features.CORE)
    for feature in features.FEATURES:
        availability.is_on(feature)
