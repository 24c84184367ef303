"""For weights that won't change: joins the linear layers that share an input, and packs their weights ahead.

    q, k = linear(x, wq), linear(x, wk)   ->   q, k = slices of packed_linear(x, pack(cat([wq, wk])))

A piece becomes two graphs: one that prepares its weights, once, and one that takes the results.
"""

import collections
import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ragged_compile._compat import aten
from ragged_compile.kernels.linear import cpp
from ragged_compile.ops import linear as linear_ops
from ragged_compile.passes.graph.nodes import (
    argument,
    arguments,
    descendants,
    is_random,
    operand,
    remove_dead_nodes,
    replace,
)
from ragged_compile.passes.pack.shapes import Spec
from ragged_compile.passes.split.cpu_linear import absorb_gelu


class Frozen(NamedTuple):
    prepare: fx.GraphModule  # takes the piece's weights
    main: fx.GraphModule  # takes its other inputs, then what `prepare` returns


def _joined_weights(weights: list[Tensor], transposed: bool) -> Tensor:
    return cpp.pack_weight(torch.cat([weight.t() if transposed else weight for weight in weights]))


def _joined_biases(biases: list[Tensor | None], sizes: list[int], like: Tensor) -> Tensor:
    parts = [like.new_zeros(size) if bias is None else bias for bias, size in zip(biases, sizes, strict=True)]
    return cpp.pack_bias(torch.cat(parts))


def _as_linear(node: fx.Node, varying: set[fx.Node]) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """Its input, weight and bias, if it is a linear layer that the kernel serves."""
    if node.target is aten.linear.default:
        x, weight, bias = operand(node), operand(node, 1), argument(node, "bias")
    elif node.target is aten.addmm.default and not node.kwargs:
        bias, x, weight = arguments(node)
    else:
        return None
    spec = node.meta.get("spec")
    if not spec or spec.dtype != torch.float32 or x not in varying or not varying.isdisjoint((weight, bias)):
        return None
    per_output = bias is None or bias.meta["spec"].shape == spec.shape[-1:]
    return (x, weight, bias) if per_output and spec.token_dim != len(spec.shape) - 1 else None


def _pack_linear_layers(graph: fx.Graph, varying: set[fx.Node]) -> None:
    groups = collections.defaultdict(list)
    for node in graph.nodes:
        if found := _as_linear(node, varying):
            groups[found[0], node.target].append((node, *found[1:]))
    for (_, target), members in groups.items():
        nodes, weights, biases = map(list, zip(*members, strict=True))
        sizes, with_gelu = [node.meta["spec"].shape[-1] for node in nodes], len(nodes) == 1 and absorb_gelu(nodes[0])
        x = operand(nodes[0], int(target is aten.addmm.default))  # an earlier group may have replaced it
        with graph.inserting_before(graph.output_node()):  # these move to the other graph
            panels = graph.call_function(_joined_weights, (weights, target is aten.addmm.default))
            bias = graph.call_function(_joined_biases, (biases, sizes, panels))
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
) -> fx.GraphModule:
    part = fx.Graph()
    copies = {node: part.placeholder(node.name) for node in inputs}
    for node in inputs:
        copies[node].meta = dict(node.meta)
    for node in graph.nodes:
        if node in inside and node.op == "call_function":
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(tuple(copies[node] for node in results))
    return fx.GraphModule({}, part)


def freeze(piece: fx.GraphModule, is_weight: Sequence[bool]) -> Frozen:
    graph = copy.deepcopy(piece.graph)
    inputs = graph.find_nodes(op="placeholder")
    weights = [node for node, flag in zip(inputs, is_weight, strict=True) if flag]
    others = [node for node in inputs if node not in weights]

    def varying_nodes() -> set[fx.Node]:
        return descendants(graph, lambda node: node in others or is_random(node) or node.op == "output")

    if inputs[0].meta["spec"].device.type == "cpu" and cpp.is_available():
        _pack_linear_layers(graph, varying_nodes())
        remove_dead_nodes(graph)
    varying = varying_nodes()
    prepared = [node for node in graph.nodes if node not in varying and not varying.isdisjoint(node.users)]
    prepare = _extracted(graph, weights, set(graph.nodes) - varying, prepared)
    specs = [node.meta["spec"] for node in weights]
    examples = prepare(*(torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec in specs))
    for node, example in zip(prepared, examples, strict=True):
        if node.op != "placeholder":
            node.meta["spec"] = Spec(tuple(example.shape), None, example.dtype, specs[0].device)
    return Frozen(prepare, _extracted(graph, [*others, *prepared], varying, arguments(graph.output_node())[0]))
