"""Remembers arithmetic on symbolic sizes, which makes a deep model trace about a tenth faster."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ragged_compile._compat import patches


def _remembering(stock: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    known: dict[Any, Any] = {}

    def method(left: Any, right: Any) -> Any:
        if get_proxy_mode() or type(right) is not type(left):  # A tracer must see each operation.
            return stock(left, right)
        # `expr` already reflects the equalities that are known so far.
        key = left.expr, right.expr, left.pytype, right.pytype, left.shape_env
        return known[key] if key in known else known.setdefault(key, stock(left, right))

    return method


def remembering_size_arithmetic() -> contextlib.AbstractContextManager[None]:
    """Caches arithmetic on symbolic sizes until the block ends.

    Each new fake tensor works out its strides and contiguity in sympy, and every layer repeats the same sums.
    """
    return patches.SIZE_ARITHMETIC.applied(_remembering)
