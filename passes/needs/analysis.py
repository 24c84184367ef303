"""What the first four passes learn about a graph. It holds for every `pad_rows`."""

import dataclasses
import functools

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Axes
from ragged_compile.passes.graph.nodes import descendants, is_random, is_tensor, packet
from ragged_compile.passes.masks.terms import Mask
from ragged_compile.passes.mixers.attention import Attention
from ragged_compile.passes.mixers.gated_delta import Scan

_LAYERS = (*rules.MATRIX_PRODUCTS, aten.embedding, aten.scaled_dot_product_attention)


@dataclasses.dataclass(frozen=True)
class Analysis:
    module: fx.GraphModule
    attentions: dict[fx.Node, Attention]
    masks: dict[fx.Node, Mask]
    axes: Axes
    data: set[fx.Node]  # see input_values
    computed: set[fx.Node]  # see activations
    learned: set[fx.Node]  # see learned_values
    scans: dict[fx.Node, Scan]

    @functools.cached_property
    def is_random(self) -> bool:
        return any(map(is_random, self.module.graph.nodes))


def input_values(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on the call's tensors, not only on weights and sizes."""
    return descendants(graph, lambda n: n.op == "placeholder" and is_tensor(n) and not n.meta["is_state"])


def activations(graph: fx.Graph, data: set[fx.Node]) -> set[fx.Node]:
    """The nodes that come from passing input values through a layer: the ones worth packing."""
    return descendants(graph, lambda node: node in data and packet(node) in _LAYERS)
