"""The entry point of `torch.compile(backend="ragged")`. torch imports it once, when first asked for that name."""

from ragged_compile._compat import features
from ragged_compile.core import availability

availability.require(features.CORE)

from ragged_compile.frontend.backend import ragged  # noqa: E402
from ragged_compile.frontend.preparation import prepare_torch  # noqa: E402

__all__ = ["ragged"]

# Dynamo calls a backend only after it has traced, which is too late to patch the tracing.
prepare_torch()
