"""Defines ops under `torch.ops.ragged`. Their schemas are private."""

from collections.abc import Callable
from typing import Any

import torch

from ragged_compile import _compat

_library = torch.library.Library("ragged", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ragged::{name}", fake, lib=_library)
    return getattr(torch.ops.ragged, name).default


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """An op that only gives a name to some of torch's own, whose shapes and gradients it has."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.ragged, name).default


def take_held(ctx: Any) -> Any:
    """`ctx.held`, which goes with the backward as saved tensors do. Or a loss that is kept for a log would keep it."""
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


# How a run step calls a mixer's op, where not directly. These also take `layer`, and `out`, a buffer to fill.
STEP_FORMS: dict[Any, Callable[..., tuple[Any, ...]]] = {}
