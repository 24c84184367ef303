"""Cuts a lowered graph in two: what must run at once, such as a branch's condition, and the work that can wait."""

import dataclasses
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import aten, expression
from ragged_compile.core.autocast import autocast_state
from ragged_compile.passes.graph.nodes import (
    ancestors,
    checkpoint_of,
    descendants,
    has_effects,
    is_random,
    is_tensor,
    outputs,
    provenance,
    shape,
    source_line,
    value,
)
from ragged_compile.passes.lower.custom_backward import is_opaque_call
from ragged_compile.passes.needs.analysis import Analysis


class Input(NamedTuple):
    """What a graph knows of one argument."""

    sizes: tuple[Any, ...]  # of a tensor, or of an integer its value: numbers, or the names of symbols
    is_state: bool
    is_learned: bool
    name: str


@dataclasses.dataclass(eq=False)
class Part:
    """The half that waits. Equal layers share one, so the order in which they run makes no new joined graph."""

    module: fx.GraphModule
    inputs: tuple[Input, ...]
    trains: bool
    joined: dict[Any, Any] = dataclasses.field(default_factory=dict)  # the graphs that start with it
    is_given_up: bool = False
    spares_nothing: bool = False  # see Backlog._spared_by


class Result(NamedTuple):
    """One result of the half that waits."""

    like: Tensor
    geometry: str  # the source of a function from the graph's integer arguments to its sizes, and then its strides
    varies: tuple[bool, ...]
    is_learned: bool
    is_aliased: bool  # it shares memory with an argument or another result


_parts: weakref.WeakValueDictionary[Any, Part] = weakref.WeakValueDictionary()


def _slice(module: fx.GraphModule, inputs: Sequence[fx.Node], wanted: Collection[fx.Node], results: list[Any]) -> Any:
    graph, within = fx.Graph(), ancestors(wanted)
    copies = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
    for node in sorted(within - copies.keys()):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        copies[node].meta = provenance(node)
    for node in (node for node in results if is_tensor(node) and node.meta.get("contiguous_output")):
        copies[node] = graph.call_function(aten.contiguous.default, (copies[node],))
    graph.output(fx.map_arg(results, copies.__getitem__))
    return fx.GraphModule(module, graph)


def _described(node: fx.Node) -> Input:
    sizes = shape(node) if is_tensor(node) else (expression(value(node)),)
    named = tuple(size if isinstance(size, int) else str(size) for size in sizes)
    return Input(named, node.meta["is_state"], node.meta["requires_grad"], node.meta["input_name"])


def _shared(part: Part) -> Part:
    nodes = part.module.graph.nodes
    if any(node.op == "get_attr" for node in nodes):
        return part
    marks = tuple((source_line(node), checkpoint_of(node) is None) for node in nodes)
    return _parts.setdefault((part.module.code, part.inputs, part.trains, marks), part)


class Halves:
    def __init__(self, analysis: Analysis, late: set[fx.Node], sizes: dict[Any, int]) -> None:
        module, graph = analysis.module, analysis.module.graph
        inputs, results = graph.find_nodes(op="placeholder"), outputs(graph)
        effects = [node for node in graph.nodes if node.op == "call_function" and has_effects(node)]
        waiting = list(dict.fromkeys(x for x in results if _is_node_in(x, late) and x.op != "placeholder"))
        at_once = [item for item in results if not _is_node_in(item, late)]
        wanted = [*waiting, *late.intersection(effects)]
        used = ancestors(wanted)
        self.taken = [at for at, node in enumerate(inputs) if node in used]  # the arguments of the part
        taken, self._trains = [inputs[at] for at in self.taken], bool(analysis.learned)
        later = _slice(module, taken, wanted, waiting)
        self.part = _shared(Part(later, tuple(map(_described, taken)), self._trains))
        early = [node for node in (*at_once, *effects) if isinstance(node, fx.Node) and node not in late]
        self._now = _slice(module, inputs, early, at_once)
        self.draws = any(map(is_random, used))
        self._sizes = list(sizes.values())
        self.results = [_result(node, analysis, list(sizes), [*inputs, *waiting]) for node in waiting]
        order, own = [*inputs, *waiting], iter(range(len(at_once)))
        self._order = [order.index(x) if _is_node_in(x, late) else len(order) + next(own) for x in results]

    def geometry(self, result: Result, arguments: Sequence[Any]) -> tuple[list[int], list[int]]:
        numbers = _compat.evaluate_size(result.geometry, *[arguments[at] for at in self._sizes])
        return list(numbers[: len(result.varies)]), list(numbers[len(result.varies) :])

    def run_now(self, arguments: Sequence[Any]) -> list[Any]:
        with torch.set_grad_enabled(self._trains), autocast_state({}):
            return self._now(*arguments)

    def in_order(self, arguments: Sequence[Any], pending: Sequence[Tensor], at_once: Sequence[Any]) -> tuple[Any, ...]:
        values = [*arguments, *pending, *at_once]
        return tuple([values[at] for at in self._order])


def _is_node_in(item: Any, nodes: set[fx.Node]) -> bool:
    return isinstance(item, fx.Node) and item in nodes


def _geometry(node: fx.Node) -> list[Any]:
    sizes = shape(node)
    if node.meta.get("contiguous_output"):
        return [*sizes, *(sympy.prod(size or 1 for size in sizes[dim + 1 :]) for dim in range(len(sizes)))]
    return [*sizes, *map(expression, value(node).stride())]


def _result(node: fx.Node, analysis: Analysis, symbols: list[Any], edges: list[fx.Node]) -> Result:
    geometry = _compat.size_source(sympy.Tuple(*_geometry(node)), symbols)
    varies = tuple(not isinstance(size, int) for size in shape(node))
    others = {_compat.storage_id(value(x)) for x in edges if x is not node and is_tensor(x)}
    return Result(value(node), geometry, varies, node in analysis.learned, _compat.storage_id(value(node)) in others)


def halves_of(analysis: Analysis, pending: Collection[int]) -> Halves | None:
    """`pending` numbers the arguments that are. None if the graph writes, stores, draws, or sizes by values."""
    graph = analysis.module.graph
    inputs = graph.find_nodes(op="placeholder")
    roots = analysis.computed | {inputs[at] for at in pending}
    late = descendants(graph, lambda node: node in roots or (is_random(node) and not has_effects(node)))
    sizes = {expression(value(x)): at for at, x in enumerate(inputs) if isinstance(value(x), torch.SymInt)}
    sizes = {symbol: at for symbol, at in sizes.items() if isinstance(symbol, sympy.Symbol)}
    if graph.find_nodes(op="call_function", target=aten.copy_.default):
        return None
    if any(is_opaque_call(node) or (is_random(node) and has_effects(node)) for node in ancestors(late)):
        return None
    for node in late.intersection(graph.output_node().all_input_nodes).difference(inputs):
        if not is_tensor(node) or value(node).layout != torch.strided or node.meta.get("is_stored"):
            return None
        if not sympy.Tuple(*_geometry(node)).free_symbols <= sizes.keys():
            return None
    return Halves(analysis, late, sizes)
