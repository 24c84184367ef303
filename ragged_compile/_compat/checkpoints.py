"""Lets Dynamo trace a checkpointed block of transformers, although it has a side effect.

Eager repeats a block's side effects when it computes the block again in the backward, and a graph doesn't. Those of
transformers are undone within the block, so nobody can tell. Any other still breaks the graph, and so is repeated.

A graph runs every checkpoint as non-reentrant. A reentrant one gives gradients only through its operands and results,
so it breaks the graph wherever that would make a difference.
"""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ragged_compile._compat import patches
from ragged_compile._compat.features import SUBSTITUTES
from ragged_compile._compat.frames import acting_package

with SUBSTITUTES.needs():
    from torch._dynamo.exc import unimplemented

_UNDO_THEIR_EFFECTS = "transformers", "kernels"
_ACT_FOR_THEIR_CALLERS = {"torch", *sys.stdlib_module_names}
_CACHES, _COLLECTED_OUTPUTS = "transformers.cache_utils", "transformers.utils.output_capturing"
# The side effects of these modules would show in the checkpoint that is being traced, as they outlast the block.
_lasting: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("ragged_lasting_effects", default=())


def _telling_the_kinds_apart(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Dynamo's tracing of a checkpoint."""

    def call_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # Nothing will be computed again.
            return stock(variable, tx, args, kwargs)
        is_reentrant = "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() is not False
        if is_reentrant and not any(vars(operand.realize()).get("requires_grad") for operand in args[1:]):
            why = "No gradient passes through it, since none of its operands requires one."
            unimplemented(gb_type="a reentrant checkpoint", context="", explanation=why, hints=[])
        token = _lasting.set((_CACHES, _COLLECTED_OUTPUTS) if is_reentrant else (_CACHES,))
        try:
            return stock(variable, tx, args, kwargs)
        finally:
            _lasting.reset(token)

    return call_function


def _only_if_undone(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Dynamo's check so that it allows a checkpoint's side effect only from a package that undoes it."""

    def check_allowed_side_effect(effects: Any, *change: Any) -> Any:
        graph = effects.output_graph_weakref()
        actor = acting_package(graph.current_tx, lambda package, _: package in _ACT_FOR_THEIR_CALLERS)
        is_undone = actor in _UNDO_THEIR_EFFECTS and graph.current_tx.f_globals.get("__name__") not in _lasting.get()
        if is_undone or not effects.should_allow_side_effects_in_hop():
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
        patches.CHECKPOINTS.applied(_telling_the_kinds_apart),
    ):
        yield
