"""Finds the recurrences along the columns: a gated delta rule, or the causal convolution before one.

    causal_conv(cat([history, x], -1), w)[..., -S:]   ->   causal_conv(x, w, history)

A cache hands a convolution its history by joining the two. Kept apart, `x` stays in its own space of tokens.
"""

import dataclasses
import operator
from typing import Any

from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.ops import recurrent
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    arguments,
    operand,
    packet,
    remove_dead_nodes,
    replace,
    shape,
    value,
)


@dataclasses.dataclass(frozen=True)
class Scan:
    """`operands` and `output` have their rows in axis 0 and their columns in axis `dim`."""

    node: fx.Node
    ragged_op: Any
    dim: int
    operands: tuple[fx.Node, ...]
    output: fx.Node
    initial_state: fx.Node | None
    final_state: fx.Node | None = None

    @property
    def is_convolution(self) -> bool:
        return self.ragged_op is recurrent.run_conv

    @property
    def feeds_state(self) -> fx.Node:
        """A step at which this operand is zero leaves a zero state zero."""
        return self.operands[0 if self.is_convolution else 1]


def _history_and_tokens(joined: fx.Node) -> tuple[fx.Node | None, fx.Node] | None:
    if packet(joined) is aten.cat and len(parts := arguments(joined)[0]) == 2 and argument(joined, "dim") in (2, -1):
        return parts[0], parts[1]
    if packet(joined) is aten.pad and argument(joined, "mode") == "constant" and not argument(joined, "value"):
        return (None, operand(joined)) if list(argument(joined, "pad"))[1:] == [0] else None
    return None


def separate_histories(build: Builder) -> None:
    for node in list(build.graph.find_nodes(op="call_function", target=recurrent.causal_conv)):
        window, found = next(iter(node.users), node), _history_and_tokens(operand(node))
        if len(node.users) != 1 or window.target is not aten.slice.Tensor or not found or argument(node, "history"):
            continue
        (history, x), start = found, argument(window, "start")
        start = expression(value(start)) if isinstance(start, fx.Node) else start
        takes_the_end = argument(window, "dim") in (2, -1) and start == -shape(x)[2]
        if takes_the_end and shape(window) == shape(x) and value(x).dtype == value(node).dtype:
            _, weight, bias, _, silu = node.args
            replace(window, build.before(node).call(recurrent.causal_conv, x, weight, bias, history, silu))
    remove_dead_nodes(build.graph)


def find_scans(graph: fx.Graph) -> dict[fx.Node, Scan]:
    """By the op's node, and by each of its results."""
    scans = [
        Scan(node, recurrent.run_conv, 2, (operand(node),), node, argument(node, "history"))
        for node in graph.find_nodes(op="call_function", target=recurrent.causal_conv)
    ]
    for node in graph.find_nodes(op="call_function", target=recurrent.gated_delta):
        results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if 0 in results and len(results) == len(node.users):
            operands = arguments(node)[:5]
            scans.append(
                Scan(node, recurrent.run_delta, 1, operands, results[0], argument(node, "state"), results.get(1))
            )
    return {member: scan for scan in scans for member in (scan.node, scan.output, scan.final_state) if member}
