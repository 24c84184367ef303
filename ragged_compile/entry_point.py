"""What `torch.compile(backend="ragged")` imports, once, when it is first asked for that name."""

from ragged_compile._compat import features
from ragged_compile.core import availability

availability.require(features.CORE)

from ragged_compile.frontend.backend import ragged  # noqa: E402
from ragged_compile.frontend.preparation import prepare_torch  # noqa: E402

__all__ = ["ragged"]

prepare_torch()  # A backend itself is called only after the trace, which is too late.
