"""The mixer for the depthwise causal convolution before a gated delta rule.

    causal_conv(cat([history, x], -1), w)[..., -S:]   ->   causal_conv(x, w, history)

A cache hands a convolution its history by joining the two. Kept apart, `x` stays in its own space of tokens.
"""

from typing import Self

from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.ops import recurrent
from ragged_compile.ops.row_expressions import ALL, Between, Need
from ragged_compile.passes.axes.shifts import Shift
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
from ragged_compile.passes.mixers.recurrence import Recurrence
from ragged_compile.passes.needs.known_zeros import Zeros
from ragged_compile.passes.needs.propagate import Needs


def _history_and_tokens(joined: fx.Node) -> tuple[fx.Node | None, fx.Node] | None:
    """Splits a convolution's input into the cached history and the new tokens. Zeros on the left give no history."""
    if packet(joined) is aten.cat and len(parts := arguments(joined)[0]) == 2 and argument(joined, "dim") in (2, -1):
        return parts[0], parts[1]
    if packet(joined) is aten.pad and argument(joined, "mode") == "constant" and not argument(joined, "value"):
        return (None, operand(joined)) if list(argument(joined, "pad"))[1:] == [0] else None
    return None


def separate_histories(build: Builder) -> None:
    """Passes each convolution its history as an argument of its own, as in the module's sketch."""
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


class CausalConv(Recurrence):
    """One causal convolution, over an operand of shape [sequences, channels, columns]."""

    kind, ragged_op, dim = "causal convolution", recurrent.run_conv, 2

    @classmethod
    def find(cls, build: Builder) -> list[Self]:
        nodes = build.graph.find_nodes(op="call_function", target=recurrent.causal_conv)
        return [cls(node, node, (operand(node),), argument(node, "history")) for node in nodes]

    def rows_feeding_state(self, need: Need, needs: Needs) -> Need:
        space, taps = needs.axes.tokens[self.output].space, int(value(operand(self.node, 1)).shape[1])
        within_reach = needs.inputs.moved(need, space, space, Shift(1 - taps, taps=taps))
        return needs.zeros.rows_that_count(self.operands[0]) & within_reach

    def nonzero_rows(self, zeros: Zeros, depth: int) -> Need:
        """Returns the rows from each sequence's first nonzero input on. With no bias, the earlier ones are zero."""
        axes = zeros.analysis.axes
        if argument(self.node, "bias") is not None or self not in axes.fitting or zeros.ends_in_padding:
            return ALL
        started = zeros.rows_that_count(self.operands[0], depth) | self.resumed_rows(zeros)
        if started == ALL:
            return ALL
        return Need.of(Between(zeros.inputs.index(axes.tokens[self.node].space), started, ALL))
