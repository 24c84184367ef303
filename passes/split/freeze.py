"""For weights that won't change: joins the linear layers that share an input, and packs their weights ahead.

    q, k = linear(x, wq), linear(x, wk)   ->   q, k = slices of packed_linear(x, pack(cat([wq, wk])))

A piece becomes two graphs: one that prepares its weights, once, and one that takes the results.
"""

import collections
import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.kernels.linear import cpp
from ragged_compile.ops import linear as linear_ops
from ragged_compile.ops.offloaded import fetch_weight
from ragged_compile.passes.graph.nodes import (
    arguments,
    descendants,
    is_random,
    operand,
    remove_dead_nodes,
    replace,
)
from ragged_compile.passes.split.cpu_linear import absorb_gelu, as_linear
from ragged_compile.program import Spec


class Frozen(NamedTuple):
    prepare: fx.Graph  # takes the piece's weights
    main: fx.Graph  # takes its other inputs, then what `prepare` returns


def _pack_linear_layers(graph: fx.Graph, varying: set[fx.Node]) -> None:
    groups = collections.defaultdict(list)
    for node in graph.nodes:
        found = as_linear(node)
        if found and found.x in varying and varying.isdisjoint((found.weight, found.bias)):
            groups[found.x, found.transposed].append((node, found.weight, found.bias, found.outputs))
    for (_, transposed), members in groups.items():
        nodes, weights, biases, sizes = map(list, zip(*members, strict=True))
        with_gelu = len(nodes) == 1 and absorb_gelu(nodes[0])
        x = operand(nodes[0], int(transposed))  # an earlier group may have replaced it
        with graph.inserting_before(graph.output_node()):  # these move to the other graph
            panels = graph.call_function(linear_ops.joined_weights, (weights, transposed))
            bias = graph.call_function(linear_ops.joined_biases, (biases, sizes, panels))
        with graph.inserting_before(nodes[0]):
            joined = graph.call_function(linear_ops.packed_linear, (x, panels, bias, sum(sizes), with_gelu))
            ends = [(sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]
            parts = (
                [graph.call_function(aten.slice.Tensor, (joined, -1, *pair)) for pair in ends]
                if sizes[1:]
                else [joined]
            )
        for node, part in zip(nodes, parts, strict=True):
            replace(node, part)


def _extracted(
    graph: fx.Graph, inputs: Sequence[fx.Node], inside: set[fx.Node], results: Sequence[fx.Node]
) -> fx.Graph:
    part = fx.Graph()
    copies = {node: part.placeholder(node.name) for node in inputs}
    for node in inputs:
        copies[node].meta = dict(node.meta)
    for node in graph.nodes:
        if node in inside and node.op == "call_function":
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(tuple(copies[node] for node in results))
    return part


def freeze(piece: fx.Graph, is_weight: Sequence[bool]) -> Frozen:
    graph = copy.deepcopy(piece)
    inputs = graph.find_nodes(op="placeholder")
    weights = [node for node, flag in zip(inputs, is_weight, strict=True) if flag]
    others = [node for node in inputs if node not in weights]

    def varying_nodes() -> set[fx.Node]:
        loads = graph.find_nodes(op="call_function", target=fetch_weight)  # keeping those would undo the offloading
        return descendants(graph, lambda node: node in (*others, *loads) or is_random(node) or node.op == "output")

    if any(map(as_linear, graph.nodes)) and cpp.is_available():
        _pack_linear_layers(graph, varying_nodes())
        remove_dead_nodes(graph)
    varying = varying_nodes()
    prepared = [node for node in graph.nodes if node not in varying and not varying.isdisjoint(node.users)]
    prepare = _extracted(graph, weights, set(graph.nodes) - varying, prepared)
    specs = [node.meta["spec"] for node in weights]
    examples = fx.GraphModule({}, copy.deepcopy(prepare))(
        *(torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec in specs)
    )
    for node, example in zip(prepared, examples, strict=True):
        if node.op != "placeholder":
            node.meta["spec"] = Spec(tuple(example.shape), None, example.dtype, specs[0].device)
    results = arguments(graph.output_node())[0]
    results = results if isinstance(results, tuple) else (results,)
    return Frozen(prepare, _extracted(graph, [*others, *prepared], varying, results))
