"""Checks of each pass's result, so that a fault is caught next to its cause."""

from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import OpOverload, aten
from ragged_compile.passes.graph.nodes import has_effects
from ragged_compile.passes.lower.mutation import whole_of
from ragged_compile.passes.split.partition import Kind


class VerificationError(AssertionError):
    pass


def well_formed(module: fx.GraphModule) -> None:
    module.graph.lint()


def pure(module: fx.GraphModule) -> None:
    """The only writes are copies into the inputs."""
    well_formed(module)
    for node in module.graph.nodes:
        writes = isinstance(node.target, OpOverload) and _compat.schema(node.target).is_mutable
        if writes and not (node.target is aten.copy_.default and whole_of(node.args[0]).op == "placeholder"):
            raise VerificationError(f"{node.name} still writes in place")


def capturable(module: fx.GraphModule) -> None:
    """A piece takes only tensors sized by its row set, and has no effects."""
    well_formed(module)
    for name, part in module.named_children():
        if not isinstance(part, fx.GraphModule) or part.meta.get("kind") is not Kind.PIECE:
            continue
        for node in part.graph.nodes:
            if node.op == "placeholder" and node.meta.get("spec") is None:
                raise VerificationError(f"{name} takes {node.name}, which may vary by more than the token count")
            if node.op == "call_function" and has_effects(node):
                raise VerificationError(f"{name} has an effect in {node.name}")
