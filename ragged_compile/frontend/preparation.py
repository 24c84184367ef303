"""Gets torch ready for our first trace: it installs the lasting patches, and probes each feature."""

import functools

from ragged_compile import _compat
from ragged_compile._compat import features
from ragged_compile.core import availability
from ragged_compile.frontend import substitutes
from ragged_compile.partial.probe import prepare_partials


@functools.cache
def _prepare_once() -> None:
    with features.CORE.needs():
        prepare_partials()
        with features.SUBSTITUTES.needs():
            substitutes.install()
        _compat.run_probes()


def prepare_torch() -> None:
    """Raises `UnavailableError` if nothing can be compiled, and warns once of each other feature that is off."""
    with _compat.tracing_alone():
        _prepare_once()
    availability.require(features.CORE)
    for feature in features.FEATURES:
        availability.is_on(feature)
