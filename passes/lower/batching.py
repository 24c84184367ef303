"""Traces through `torch.vmap`, which leaves plain ops on broadcast tensors.

vmap(vmap(lambda b, key: keep[b, key], (None, 0)), (0, None))(sequences, keys)   ->   keep[sequences[:, None], keys]
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from ragged_compile import _compat
from ragged_compile.core.autocast import autocast_state
from ragged_compile.passes.graph.nodes import example_of


class VmapRegion(NamedTuple):
    """The nodes of Dynamo's graph from the start of an outermost `vmap` to its end."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    results: list[fx.Node]
    plain: fx.GraphModule  # This computes `results` from `inputs` without `vmap`.


def _is_plain(node: fx.Node) -> bool:
    switches = _compat.SET_GRAD_ENABLED, _compat.ENTER_AUTOCAST, *_compat.INFERENCE_MODE_SWITCHES
    other_transform = _compat.starts_transform(node.target) and not _compat.vmap_depth_change(node.target)
    has_subgraph = node.op in ("get_attr", "call_module") or isinstance(node.target, _compat.HigherOrderOperator)
    return not (other_transform or has_subgraph or node.target in switches)


def _region(nodes: list[fx.Node], mode: _compat.FakeTensorMode) -> VmapRegion:
    inside, graph = set(nodes), fx.Graph()
    inputs = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))
    results = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    run = fx.Interpreter(fx.GraphModule({}, graph)).run
    with autocast_state({}):  # The plain ops run under the model's own autocast state later.
        plain = _compat.trace_below_transforms(lambda *given: run(*given), list(map(example_of, inputs)), mode)
    return VmapRegion(nodes, inputs, results, plain)


def vmap_regions(graph: fx.Graph, mode: _compat.FakeTensorMode) -> Iterator[VmapRegion]:
    """Yields the `vmap` regions that hold only ops: no subgraph, other transform, or switch of a global mode."""
    depth, nodes = 0, []
    for node in graph.nodes:
        change = _compat.vmap_depth_change(node.target)
        nodes += [node] if depth or change else []
        depth += change
        if nodes and not depth:
            if all(map(_is_plain, nodes)):
                yield _region(nodes, mode)
            nodes = []
