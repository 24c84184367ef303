"""Tells the user of a feature that doesn't work on the installed torch."""

import functools
import warnings

from ragged_compile._compat.features import Feature
from ragged_compile.core.remarks import FallbackWarning, Reason, Remark, UnavailableError


def require(feature: Feature) -> None:
    """Raises `UnavailableError` if the feature is off."""
    if not feature.is_on:
        raise UnavailableError(f"ragged_compile: {feature}.") from feature.failure


def is_on(feature: Feature) -> bool:
    """Tells whether the feature is on, and warns once if it isn't."""
    if not feature.is_on:
        _warn(feature)
    return feature.is_on


@functools.cache
def _warn(feature: Feature) -> None:
    warnings.warn(f"ragged_compile: {Remark(Reason.FEATURE_OFF, str(feature))}", FallbackWarning, stacklevel=3)
