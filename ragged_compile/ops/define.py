"""Helpers that define ops under `torch.ops.ragged`, and their backwards. The ops' schemas are not a public API."""

from collections.abc import Callable
from typing import Any

import torch

from ragged_compile import _compat

_library = torch.library.Library("ragged", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines an op that tracing treats as opaque. `fake` gives its results' shapes and types."""
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ragged::{name}", fake, lib=_library)
    return getattr(torch.ops.ragged, name).default


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """Defines an op that only names a group of torch's own ops, and gets its shapes and gradients from them."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.ragged, name).default


def take_held(ctx: Any) -> Any:
    """Returns `ctx.held`, and releases it as autograd releases saved tensors, unless the graph is retained.

    Otherwise a loss that is kept for logging would keep it alive.
    """
    if (held := ctx.held) is None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
        )
    if not _compat.backward_keeps_its_graph():
        ctx.held = None
    return held


def no_double_backward(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(
        "a packed model has no double backward. Call ragged_compile.restore(model) before the steps that need one."
    )


# Maps a mixer's op to the function that a run step calls in its place, if it has one. These functions also take
# `layer`, the name for reports, and `out`, a buffer to fill.
STEP_FORMS: dict[Any, Callable[..., tuple[Any, ...]]] = {}
