"""What is learnt about a graph before its needs are. It holds for every `pad_rows`."""

import dataclasses
import functools

from torch import fx

from ragged_compile import _compat
from ragged_compile.passes.axes.track import Axes
from ragged_compile.passes.graph.mixer import Mixer
from ragged_compile.passes.graph.nodes import descendants, has_effects, is_random, is_tensor
from ragged_compile.passes.rules import Op, is_a


@dataclasses.dataclass(frozen=True)
class Analysis:
    module: fx.GraphModule
    mixers: dict[fx.Node, Mixer]  # by the op's node, and by each of its results
    axes: Axes
    data: set[fx.Node]  # see input_values
    computed: set[fx.Node]  # see activations
    learned: set[fx.Node]  # see learned_values

    @functools.cached_property
    def each_mixer(self) -> list[Mixer]:
        return list(dict.fromkeys(self.mixers.values()))

    @functools.cached_property
    def has_dropout(self) -> bool:
        """Other random ops run padded and in order, so they draw what the model's own do."""
        return any(is_random(node) and not has_effects(node) for node in self.module.graph.nodes)

    @functools.cached_property
    def is_random(self) -> bool:
        return any(map(is_random, self.module.graph.nodes))

    @property
    def quantizes(self) -> bool:
        return bool(self.module.graph.find_nodes(op="call_function", target=_compat.INT_MM))


def input_values(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on the call's tensors, not only on weights and sizes."""
    return descendants(graph, lambda n: n.op == "placeholder" and is_tensor(n) and not n.meta["is_state"])


def activations(graph: fx.Graph, data: set[fx.Node]) -> set[fx.Node]:
    """The nodes that come from passing input values through a layer: the ones worth packing."""
    return descendants(graph, lambda node: node in data and is_a(node, Op.MATMUL | Op.LAYER))
