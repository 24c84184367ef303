"""Spares the decode steps of one `generate` the checks on the model, while only known code runs between them."""

from typing import Any

from ragged_compile import _compat
from ragged_compile.frontend.calls import ModelCall


def quicker(compiled: Any, call: ModelCall) -> Any:
    """Returns what should be called in place of `compiled`. That is itself unless the last step's checks still hold."""
    held = call.promises.held.get(compiled) if call.promises.held else None
    return (held and held.serving(*call.arguments)) or compiled


def note_step(compiled: Any, call: ModelCall) -> None:
    """Lets the next step rely on this one's checks, if this one was a single graph that left the model as it was."""
    frames, method = call.promises.held, getattr(compiled, "__wrapped__", None)
    if frames is None or not (_compat.features.QUICK_GUARDS.is_on and hasattr(method, "__func__")):
        return
    held = frames.get(compiled) or _compat.HeldFrame(method, call.context)
    frames.clear()
    if len(call.graphs) != 1 or (graph := call.graphs[0]).graph_break or graph.traits.changed is None:
        return
    if all(map(held.is_checked, graph.traits.changed)):
        frames[compiled] = held
