"""Joins the parts that have waited into one graph, which the passes then take like any other."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.core.options import Options
from ragged_compile.frontend.compiled_graph import CompiledGraph, Origin
from ragged_compile.frontend.joining import traces
from ragged_compile.frontend.joining.halves import Part
from ragged_compile.passes.graph.nodes import checkpoint_of, outputs

Source = int | tuple[int, int]  # one of the inputs, or a step and one of its results


class Step(NamedTuple):
    part: Part
    sources: tuple[Source, ...]


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    wanted: tuple[tuple[int, int], ...]
    stored: frozenset[int]  # of those
    options: Options
    explained: bool

    @property
    def trains(self) -> bool:
        return any(step.part.trains for step in self.steps)


def _roles(steps: Sequence[Step], count: int) -> list[traces.Role]:
    roles: dict[Any, traces.Role] = {}
    for part, sources in steps:
        for source, own in zip(sources, part.inputs, strict=True):
            role = traces.Role(tuple(not isinstance(size, int) for size in own.sizes), own.is_state, own.name)
            varies, is_state, name = roles.get(source, role)
            roles[source] = traces.Role(tuple(map(operator.and_, varies, role.varies)), is_state or own.is_state, name)
    return [roles[at] for at in range(count)]


def _copy_in(
    step: Step, number: int, given: list[fx.Node], is_tensor: list[bool], constants: dict[str, Any]
) -> list[Any]:
    """An integer that is a size of a tensor is read from it, from an earlier step's result if possible."""
    part, graph, sizes = step.part, given[0].graph, dict[Any, tuple[fx.Node, int]]()
    for at in sorted(
        filter(is_tensor.__getitem__, range(len(given))), key=lambda at: isinstance(step.sources[at], int)
    ):
        for dim, size in enumerate(part.inputs[at].sizes):
            sizes.setdefault(size, (given[at], dim))
    copies = {}
    for at, node in enumerate(part.module.graph.find_nodes(op="placeholder")):
        symbol = None if is_tensor[at] else part.inputs[at].sizes[0]
        copies[node] = graph.call_function(aten.sym_size.int, sizes[symbol]) if symbol in sizes else given[at]
    for node in (node for node in part.module.graph.nodes if node.op in ("call_function", "get_attr")):
        if node.op == "get_attr":
            copies[node] = graph.get_attr(name := f"constant_{len(constants)}")
            constants[name] = getattr(part.module, node.target)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            checkpoint = (own := checkpoint_of(node)) and -(number << 32 | own)  # each step's are its own
            copies[node].meta["custom"] = {"ragged_checkpoint": checkpoint}
    return [copies[node] for node in outputs(part.module.graph)]


def _compile(recipe: Recipe, graph: fx.Graph, nodes: list[fx.Node], examples: list[Any]) -> CompiledGraph:
    values: dict[Source, fx.Node] = dict(enumerate(nodes))
    tensors = {at for at, example in enumerate(examples[-len(nodes) :]) if isinstance(example, Tensor)}
    constants: dict[str, Any] = {}
    for number, step in enumerate(recipe.steps):
        given, is_tensor = (
            [values[x] for x in step.sources],
            [x in tensors or isinstance(x, tuple) for x in step.sources],
        )
        for at, own in enumerate(step.part.inputs if recipe.trains else ()):
            source = step.sources[at]
            may_learn = isinstance(source, tuple) or (source in tensors and examples[source - len(nodes)].requires_grad)
            if may_learn and not own.is_learned:  # that step ran without gradients
                given[at] = graph.call_function(aten.detach.default, (given[at],))
        results = _copy_in(step, number, given, is_tensor, constants)
        values |= {(number, at): result for at, result in enumerate(results)}
    graph.output([values[source] for source in recipe.wanted])
    module = fx.GraphModule(constants, graph)
    module.meta["records_gradients"] = recipe.trains
    # `strict` has had its say on each graph alone.
    options = dataclasses.replace(recipe.options, strict=False)
    return CompiledGraph(
        module, examples, options, recipe.explained, Origin(None, set(recipe.stored), must_analyse=True)
    )


def joined_graph(recipe: Recipe, inputs: Sequence[Any]) -> tuple[CompiledGraph, list[int]] | None:
    """With the integers that it takes before the inputs. None once too many have been compiled."""
    kinds, known = traces.kinds_of(inputs), recipe.steps[0].part.joined
    if not (found := traces.find(known.get((recipe, kinds), []), inputs, kinds)):
        if sum(map(len, known.values())) >= _compat.RECOMPILE_LIMIT:
            return None
        found = traces.trace(inputs, kinds, _roles(recipe.steps, len(inputs)), functools.partial(_compile, recipe))
        known.setdefault((recipe, kinds), []).append(found[0])
    return found[0].graph, found[1]


def run_apart(recipe: Recipe, inputs: Sequence[Any]) -> list[Any]:
    """The same results, padded, with no compile."""
    values: dict[Source, Any] = dict(enumerate(inputs))
    for number, (part, sources) in enumerate(recipe.steps):
        given = [values[source] for source in sources]
        pairs = zip(given, part.inputs, strict=True)
        results = part.module(*[x.detach() if isinstance(x, Tensor) and not own.is_learned else x for x, own in pairs])
        values |= {(number, at): result for at, result in enumerate(results)}
    return [values[source] for source in recipe.wanted]
