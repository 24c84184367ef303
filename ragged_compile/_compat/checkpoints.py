"""Lets Dynamo trace a checkpointed block of transformers, although it has a side effect.

Eager repeats a block's side effects when it computes the block again in the backward, and a graph doesn't. Those of
transformers are undone within the block, so nobody can tell. Any other still breaks the graph, and so is repeated.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ragged_compile._compat import patches
from ragged_compile._compat.frames import acting_package

_UNDO_THEIR_EFFECTS = "transformers", "kernels"
_ACT_FOR_THEIR_CALLERS = {"torch", *sys.stdlib_module_names}


def _only_if_undone(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Dynamo's check so that it allows a checkpoint's side effect only from a package that undoes it."""

    def check_allowed_side_effect(effects: Any, *change: Any) -> Any:
        graph = effects.output_graph_weakref()
        actor = acting_package(graph.current_tx, lambda package, _: package in _ACT_FOR_THEIR_CALLERS)
        if not effects.should_allow_side_effects_in_hop() or actor in _UNDO_THEIR_EFFECTS:
            return stock(effects, *change)
        graph.current_tracer.allow_side_effects_in_hop = False
        try:
            return stock(effects, *change)
        finally:
            graph.current_tracer.allow_side_effects_in_hop = True

    return check_allowed_side_effect


@contextlib.contextmanager
def allowing_undone_effects() -> Iterator[None]:
    """Lets Dynamo trace such blocks until this one ends."""
    with (
        torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        patches.EFFECTS.applied(_only_if_undone),
    ):
        yield
