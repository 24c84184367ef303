"""Holds what is learnt about a graph before its needs are found. None of it depends on `pad_rows`."""

import dataclasses
import functools
from typing import Any, NamedTuple

from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.ops.dropout import attend_and_drop, drop
from ragged_compile.passes.axes.track import Axes
from ragged_compile.passes.graph.mixer import Mixer
from ragged_compile.passes.graph.nodes import (
    ancestors,
    descendants,
    is_random,
    is_tensor,
    number,
    packet,
    shape,
    symbols_in,
    value,
)
from ragged_compile.passes.needs.aliases import Aliases
from ragged_compile.passes.rules import Op, is_a, pointwise, rule_of

_READ_SIGNS = aten.atan2, aten.arctan2, aten.angle, aten.copysign, aten.signbit
_PAIR_UP = aten.complex, aten.view_as_complex


class Surroundings(NamedTuple):
    """What Dynamo tells of the code around a graph. Each number is the position of an output or of an argument."""

    graph_break: tuple[str, str] | None = None  # These are the cause and the line of the break that ended the graph.
    stored: frozenset[int] = frozenset()  # The model keeps these outputs for a later call.
    untraced: frozenset[int] = frozenset()  # A disabled function or a C extension is given these outputs.
    partial_inputs: tuple[int, ...] = ()  # These arguments are partial tensors.
    changed: tuple[str, ...] = ()  # These are the sources, in Dynamo's words, of the objects that the call changes.
    plain_inputs: tuple[int, ...] = ()  # These partial arguments are stored, or are given to untraced code.


@dataclasses.dataclass(frozen=True)
class Analysis:
    """A lowered graph, with its mixers, the axes of its tokens, and what each of its nodes depends on."""

    module: fx.GraphModule
    mixers: dict[fx.Node, Mixer]  # Each mixer is listed under its op's node and under each of its results.
    axes: Axes
    data: set[fx.Node]  # These nodes depend on the call's tensors, and not only on weights and sizes.
    computed: set[fx.Node]  # These are the activations: the nodes that come from passing input values through a layer.
    learned: set[fx.Node]  # A gradient flows through these nodes.

    @functools.cached_property
    def each_mixer(self) -> list[Mixer]:
        return list(dict.fromkeys(self.mixers.values()))

    @functools.cached_property
    def has_dropout(self) -> bool:
        """Whether the graph has our form of dropout. Other random ops draw just what the uncompiled model's do."""
        return any(node.target in (drop, attend_and_drop) for node in self.module.graph.nodes)

    @functools.cached_property
    def is_random(self) -> bool:
        return any(map(is_random, self.module.graph.nodes))

    @functools.cached_property
    def attended_entries(self) -> set[fx.Node]:
        """The activations whose elements some mixer takes as keys or values."""
        keys = (port.node for mixer in self.each_mixer for port in mixer.ports() if port.is_key)
        return self.computed.intersection(x for node in keys for x in moved_from(node))

    @functools.cached_property
    def leads_to_gradients(self) -> set[fx.Node]:
        """The nodes that a backward pass may use: those with a gradient, and all that they are made from."""
        return ancestors(self.learned)

    @functools.cached_property
    def shows_signs(self) -> set[fx.Node]:
        """The nodes in which -0 and 0 lead to different results, as they do in a phase or a divisor."""

        def keeps_signs(node: fx.Node) -> bool:
            return is_a(node, Op.MOVES) or rule_of(node) is pointwise or packet(node) in _READ_SIGNS + _PAIR_UP

        def keeps_zeros(node: fx.Node) -> bool:
            return (is_a(node, Op.MOVES | Op.KEEPS_ZEROS) and not is_a(node, Op.MATMUL)) or packet(node) is aten.div

        phases = ancestors((node for node in self.computed if packet(node) in _READ_SIGNS), keeps_signs)
        return phases | ancestors(self.computed.intersection(map(_divisor, self.computed)), keeps_zeros)

    @functools.cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.module.graph, self.computed, self.learned)

    @property
    def quantizes(self) -> bool:
        return bool(self.module.graph.find_nodes(op="call_function", target=_compat.INT_MM))


def _divisor(node: fx.Node) -> Any:
    """Returns the operand that the node divides by, or None if it doesn't divide."""
    op = packet(node)
    if op in (aten.reciprocal, aten.rsqrt) or (op is aten.pow and (number(node.args[1]) or -1) < 0):
        return node.args[0]
    return node.args[1] if op in (aten.div, aten.true_divide) else None


def moved_from(node: fx.Node) -> set[fx.Node]:
    """Returns the node, and those whose elements reach it through ops that only move them, such as views and `cat`."""
    moves = ancestors([node], lambda part: is_a(part, Op.MOVES))
    return {node}.union(*(part.all_input_nodes for part in moves))


def _lists_lengths(node: fx.Node) -> bool:
    """Tells whether the node is `torch.tensor(lengths)`, for a list of the call's own integers that aren't sizes."""
    parts = node.all_input_nodes if node.target is aten.stack.default and len(shape(node)) == 1 else []
    if len(parts) < 2 or any(part.target is not aten.full.default for part in parts):
        return False
    sizes = (size for x in node.graph.find_nodes(op="placeholder") if is_tensor(x) for size in shape(x))
    return bool(symbols_in(value(number) for part in parts for number in part.all_input_nodes) - symbols_in(sizes))


def input_values(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes that depend on the call's tensors or lists of lengths, and not only on weights and sizes."""

    def is_given(node: fx.Node) -> bool:
        is_argument = node.op == "placeholder" and is_tensor(node) and not node.meta["is_state"]
        return is_argument or any(map(_lists_lengths, node.users))

    return descendants(graph, is_given)


def activations(graph: fx.Graph, data: set[fx.Node]) -> set[fx.Node]:
    """Returns the nodes that come from passing input values through a layer, here or in an earlier graph.

    Only these are worth packing.
    """
    return descendants(
        graph, lambda node: bool(node.meta.get("is_partial")) or (node in data and is_a(node, Op.MATMUL | Op.LAYER))
    )
