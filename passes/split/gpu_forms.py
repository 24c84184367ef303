"""Holds the rewrites of a split graph's parts that only a GPU needs, or gains from."""

import collections
import copy
import math

from torch import fx

from ragged_compile._compat import INT_MM, aten
from ragged_compile.passes.graph.nodes import ancestors, argument, is_tensor, operand, packet, replace, value
from ragged_compile.passes.rules import Op, is_a

# The joined weights may have this many elements. They may change, so each call joins them again, and copying more would
# cost more than the launches that it saves.
_MOST_JOINED = 1 << 22
_SPARE_ROWS = 32  # CUDA's int8 product needs more than 16 rows, and some of its kernels want a multiple of 32.


def _fixed_shape(node: fx.Node | None) -> tuple[int, ...]:
    spec = node and node.meta.get("spec")
    return spec.shape if spec and spec.token_dim is None else ()


def join_projections(piece: fx.Graph) -> fx.Graph:
    """Returns a copy of the piece in which small linear layers with the same input are one.

        q, k, v = linear(x, wq), linear(x, wk), linear(x, wv)   ->   slices of linear(x, cat([wq, wk, wv]))

    It takes the layers that feed a mixer, which are the piece's last.
    """
    graph, groups = copy.deepcopy(piece), collections.defaultdict(list)
    layers = [node for node in graph.nodes if is_a(node, Op.MATMUL)]
    earlier = ancestors(source for node in layers for source in node.all_input_nodes)
    for node in layers:
        if node.target is aten.linear.default and node not in earlier and len(_fixed_shape(operand(node, 1))) == 2:
            bias = argument(node, "bias")
            if bias is None or _fixed_shape(bias) == _fixed_shape(operand(node, 1))[:1]:
                groups[operand(node), bias is None].append(node)
    for (x, has_no_bias), nodes in groups.items():
        weights, biases = [operand(node, 1) for node in nodes], [argument(node, "bias") for node in nodes]
        if len(nodes) > 1 and sum(math.prod(_fixed_shape(weight)) for weight in weights) <= _MOST_JOINED:
            # Work on the weights, such as autocast's casts, must come before the joined layer.
            for source in sorted(ancestors(weights + biases * (not has_no_bias))):
                if source > nodes[0]:
                    nodes[0].prepend(source)
            with graph.inserting_before(nodes[0]):
                weight = graph.call_function(aten.cat.default, (weights,))
                bias = None if has_no_bias else graph.call_function(aten.cat.default, (biases,))
                joined, start = graph.call_function(aten.linear.default, (x, weight, bias)), 0
                parts = [
                    graph.call_function(aten.slice.Tensor, (joined, -1, start, start := start + _fixed_shape(each)[0]))
                    for each in weights
                ]
            for node, part in zip(nodes, parts, strict=True):
                replace(node, part)
    return graph


def with_enough_integer_rows(part: fx.Graph) -> fx.Graph:
    """Adds rows of zeros to each int8 product on a GPU, which would refuse a small batch, and cuts them off again."""

    def on_a_gpu(graph: fx.Graph) -> list[fx.Node]:
        products = graph.find_nodes(op="call_function", target=INT_MM)
        return [node for node in products if (node.meta.get("spec") or value(node)).device.type == "cuda"]

    if not on_a_gpu(part):
        return part
    graph = copy.deepcopy(part)
    for node in on_a_gpu(graph):
        with graph.inserting_before(node):
            rows = graph.call_function(aten.constant_pad_nd.default, (operand(node), [0, 0, 0, _SPARE_ROWS]))
            product = graph.call_function(INT_MM, (rows, operand(node, 1)))
            replace(node, graph.call_function(aten.slice.Tensor, (product, 0, 0, -_SPARE_ROWS)))
    return graph


def _is_upload(node: fx.Node) -> bool:
    device = argument(node, "device") if packet(node) is aten.to and is_tensor(operand(node)) else None
    return device is not None and device.type == "cuda" and value(operand(node)).is_cpu


def upload_without_waiting(part: fx.Graph) -> fx.Graph:
    """Makes the part's copies from the host to a GPU non-blocking.

    A plain copy from the host waits for all the work that is queued on the device.
    """
    if not any(map(_is_upload, part.nodes)):
        return part
    graph = copy.deepcopy(part)
    for node in list(filter(_is_upload, graph.nodes)):
        # The clone is needed because the caller's tensor may be pinned, and rewritten before the copy runs.
        with graph.inserting_before(node):
            own = graph.call_function(aten.clone.default, (operand(node),))
            dtype = argument(node, "dtype") or value(operand(node)).dtype
            replace(node, graph.call_function(aten.to.device, (own, argument(node, "device"), dtype, True)))
    return graph
