"""Finds out whether a mask that was made before a graph break hides some keys by position.

To the graph after the break, that mask looks like one of the call's inputs, but those keys aren't padding. So the ops
that made it are run again on made-up inputs. A column that never changes doesn't depend on the real ones.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from ragged_compile import _compat
from ragged_compile.frontend.joining.pending import Pending
from ragged_compile.frontend.random_state import RandomState
from ragged_compile.passes.graph.nodes import ancestors, is_tensor, outputs

_IN_PLACE_OPERATORS = ("setitem", "iadd", "isub", "imul", "iand", "ior", "ixor")
_FILLS = (
    torch.zeros_like,
    torch.ones_like,
    lambda x: x.max().expand_as(x).clone() if x.numel() else x,
)  # the last for lengths

_origins: WeakIdKeyDictionary = (
    WeakIdKeyDictionary()
)  # of each tensor that may be a mask: its _Recipe and its arguments


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _written_by(node: fx.Node) -> set[fx.Node]:
    """With what that may be a view of."""
    writes = node.op.startswith("call_") and (_name(node).endswith("_") or _name(node) in _IN_PLACE_OPERATORS)
    return ancestors(node.all_input_nodes[:1]) if writes else set()


@dataclasses.dataclass(eq=False)
class _Recipe:
    """The part of a graph of Dynamo's that makes one output."""

    module: fx.GraphModule
    output: fx.Node
    nodes: list[fx.Node]
    inputs: dict[fx.Node, int]  # and their numbers among the graph's arguments
    cleared: set[Any] = dataclasses.field(default_factory=set)  # the sizes at which every column depends on the inputs

    def probe(self, arguments: list[Any], fill: Any) -> Tensor:
        interpreter = fx.Interpreter(self.module)
        for node, given in zip(self.inputs, arguments, strict=True):
            if not isinstance(given, Tensor) or _compat.is_model_state(node, given):
                interpreter.env[node] = given.clone() if isinstance(given, Tensor) else given
            else:
                interpreter.env[node] = (
                    origin[0].probe(origin[1], fill) if (origin := _origins.get(given)) else fill(given)
                )
        for node in self.nodes:
            interpreter.env[node] = interpreter.run_node(node)
        return interpreter.env[self.output]


def _recipe_for(output: Any, module: fx.GraphModule) -> _Recipe | None:
    """None for a tensor that weights take part in."""
    if not isinstance(output, fx.Node) or not isinstance(output.meta.get("example_value"), Tensor):
        return None
    made = {node for node in ancestors([output]) if node.op != "placeholder"}
    within = ancestors([output, *(node for node in module.graph.nodes if not made.isdisjoint(_written_by(node)))])
    inputs = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in within}
    if any(isinstance(node.meta.get("example_value"), torch.nn.Parameter) for node in inputs):
        return None
    return _Recipe(module, output, sorted(within - inputs.keys()), inputs)


class MasksHandedOn:
    """For a graph that isn't its call's last."""

    def __init__(self, module: fx.GraphModule) -> None:
        recipes = (_recipe_for(output, module) for output in outputs(module.graph))
        self._recipes = {at: recipe for at, recipe in enumerate(recipes) if recipe}

    def note(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        for at, recipe in self._recipes.items():
            own = [arguments[number] for number in recipe.inputs.values()]
            if type(results[at]) is Tensor and all(x is not results[at] and type(x) is not Pending for x in own):
                _origins[results[at]] = recipe, own


def _has_fixed_column(tensor: Tensor) -> bool:
    if (origin := _origins.get(tensor)) is None or not tensor.ndim:
        return False
    recipe, arguments = origin
    sizes = tuple([given.shape if isinstance(given, Tensor) else given for given in arguments])
    if sizes in recipe.cleared:
        return False
    probes = []
    for fill in _FILLS:
        # Made-up inputs may be ones that the model refuses. Each probe draws the same random numbers.
        with torch.no_grad(), RandomState([tensor]), contextlib.suppress(Exception):
            probes += [probe for probe in [recipe.probe(arguments, fill)] if probe.shape == tensor.shape]
    same = torch.stack([(probe == tensor).reshape(-1, tensor.shape[-1]).all(0) for probe in probes or [tensor]]).all(0)
    if not same.any():
        recipe.cleared.add(sizes)
    return bool(same.any())


def inputs_of(term: fx.Node) -> list[int]:
    """The call's tensors that a node of a lowered graph depends on, by their numbers among its arguments."""
    within, inputs = ancestors([term]), term.graph.find_nodes(op="placeholder")
    return [at for at, node in enumerate(inputs) if node in within and is_tensor(node) and not node.meta["is_state"]]


def any_hides_by_position(terms: Sequence[list[int]], arguments: Sequence[Any]) -> bool:
    """`terms` holds `inputs_of` each term that makes padding."""
    return bool(_origins) and any(all(_has_fixed_column(arguments[at]) for at in inputs) for inputs in terms)
