"""Checks of each pass's result, so that a fault is caught next to its cause."""

from collections.abc import Sequence

from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.ops.row_expressions import NONE
from ragged_compile.passes.axes.track import Axes
from ragged_compile.passes.graph.mixer import Mixer
from ragged_compile.passes.graph.nodes import has_effects, is_tensor, mutates, shape
from ragged_compile.passes.lower.mutation import whole_of
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.program import Kind, Program


class VerificationError(AssertionError):
    """A pass gave a result that the later passes can't rely on."""


def well_formed(module: fx.GraphModule) -> None:
    module.graph.lint()


def lowered(module: fx.GraphModule) -> None:
    """Checks that nothing in the graph switches autocast or gradients on or off."""
    well_formed(module)
    for node in module.graph.nodes:
        if node.target in (_compat.ENTER_AUTOCAST, _compat.EXIT_AUTOCAST, _compat.SET_GRAD_ENABLED):
            raise VerificationError(f"{node.name} still changes a global setting")


def pure(module: fx.GraphModule) -> None:
    """Checks that the only writes are copies into the graph's inputs."""
    well_formed(module)
    for node in module.graph.nodes:
        if mutates(node) and not (node.target is aten.copy_.default and whole_of(node.args[0]).op == "placeholder"):
            raise VerificationError(f"{node.name} still writes in place")


def mixers(module: fx.GraphModule, found: Sequence[Mixer]) -> None:
    """Checks that no node belongs to two mixers, and that each mixer's ports are tensors that are ready in time."""
    well_formed(module)
    if len({mixer.node for mixer in found}) < len(found):
        raise VerificationError("two mixers claim one node")
    for mixer in (mixer for mixer in found if not mixer.problem):
        for node, dim, _ in mixer.ports():
            if not (is_tensor(node) and 0 <= dim < len(shape(node)) and node <= mixer.output):
                raise VerificationError(f"{node.name} can't be a port of {mixer.node.name}")


def axes(tracked: Axes) -> None:
    """Checks that each tensor's tokens lie in axes that it has, and in a space that is listed."""
    for node, (space, layout) in tracked.tokens.items():
        if space not in tracked.spaces or any(place and place.dim >= len(shape(node)) for place in layout):
            raise VerificationError(f"the tokens of {node.name} lie outside it")


def needs(found: Needs) -> None:
    """Checks that `select` reads nothing packed, and that whatever a packed per-token node reads is computed."""
    for node in found.packed:
        if node in found.inputs.pinned:
            raise VerificationError(f"{node.name} is packed, though the choice of rows depends on it")
        if node not in found.analysis.mixers and any(found.of[source] == NONE for source in node.all_input_nodes):
            raise VerificationError(f"{node.name} reads a value of which no row is needed")


def capturable(module: fx.GraphModule) -> None:
    """Checks that each piece has no effects, and takes only tensors whose sizes vary with the token count alone."""
    well_formed(module)
    for name, part in module.named_children():
        if not isinstance(part, fx.GraphModule) or part.meta.get("kind") is not Kind.PIECE:
            continue
        for node in part.graph.nodes:
            if node.op == "placeholder" and node.meta.get("spec") is None:
                raise VerificationError(f"{name} takes {node.name}, which may vary by more than the token count")
            if node.op == "call_function" and has_effects(node):
                raise VerificationError(f"{name} has an effect in {node.name}")


def runnable(program: Program) -> None:
    """Checks that each slot is filled before it is read, and isn't read once it is freed."""
    made = {slot for step in (*program.head, *program.body) for slot in step.outputs}
    filled = set(range(program.arguments + len(program.initial))) - made
    for step in (*program.head, *program.body):
        if missing := set(step.inputs) - filled:
            raise VerificationError(f"a {step.kind.name.lower()} step reads the empty slot {min(missing)}")
        filled = filled.union(step.outputs).difference(step.frees)
    if missing := set(program.outputs) - filled:
        raise VerificationError(f"the output in slot {min(missing)} is empty")
