"""Splits a piece with frozen weights in two: a graph that works on the weights, and one that takes its results.

    linear(x, w.to(bfloat16))   ->   w' = w.to(bfloat16); linear(x, w')

The first graph then runs once, and not on every call.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from ragged_compile.ops.offloaded import fetch_weight
from ragged_compile.passes.graph.nodes import arguments, descendants, is_random
from ragged_compile.program import Spec


class Frozen(NamedTuple):
    """The two halves of a piece."""

    prepare: fx.Graph  # It takes the piece's weights.
    main: fx.Graph  # It takes the piece's other inputs, and then what `prepare` returns.


def _extracted(
    graph: fx.Graph, inputs: Sequence[fx.Node], inside: set[fx.Node], results: Sequence[fx.Node]
) -> fx.Graph:
    """Returns a new graph that computes `results` from `inputs`, with copies of the calls that are `inside`."""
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
    """Splits the piece. `is_weight` has a flag for each of its inputs."""
    graph = copy.deepcopy(piece)
    inputs = graph.find_nodes(op="placeholder")
    weights = [node for node, flag in zip(inputs, is_weight, strict=True) if flag]
    others = [node for node in inputs if node not in weights]
    # Keeping the results of these loads would undo the offloading.
    loads = graph.find_nodes(op="call_function", target=fetch_weight)
    varying = descendants(graph, lambda node: node in (*others, *loads) or is_random(node) or node.op == "output")
    prepared = [node for node in graph.nodes if node not in varying and not varying.isdisjoint(node.users)]
    prepare = _extracted(graph, weights, set(graph.nodes) - varying, prepared)
    specs = [node.meta["spec"] for node in weights]
    meta_weights = [torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec in specs]
    examples = fx.GraphModule({}, copy.deepcopy(prepare))(*meta_weights)
    for node, example in zip(prepared, examples, strict=True):
        if node.op != "placeholder":
            node.meta["spec"] = Spec(tuple(example.shape), None, example.dtype, specs[0].device)
    results = arguments(graph.output_node())[0]
    results = results if isinstance(results, tuple) else (results,)
    return Frozen(prepare, _extracted(graph, [*others, *prepared], varying, results))
