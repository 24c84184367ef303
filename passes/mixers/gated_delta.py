"""The mixer for the gated delta rule, a linear attention that carries a state along each sequence."""

import operator
from typing import Self

from ragged_compile.ops import recurrent
from ragged_compile.ops.row_expressions import Need
from ragged_compile.passes.graph.nodes import Builder, argument, arguments
from ragged_compile.passes.mixers.recurrence import Recurrence
from ragged_compile.passes.needs.propagate import Needs


class GatedDelta(Recurrence):
    """One call of the gated delta rule. Its operands are [sequences, columns, heads, ...]."""

    kind, ragged_op, dim = "gated delta rule", recurrent.run_delta, 1

    @classmethod
    def find(cls, build: Builder) -> list[Self]:
        found = []
        for node in build.graph.find_nodes(op="call_function", target=recurrent.gated_delta):
            results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
            if 0 in results and len(results) == len(node.users):
                found.append(cls(node, results[0], arguments(node)[:5], argument(node, "state"), results.get(1)))
        return found

    def rows_feeding_state(self, need: Need, needs: Needs) -> Need:
        """Returns the rows whose key isn't zero. A zero key leaves a zero state zero, whatever the gates."""
        return needs.zeros.rows_that_count(self.operands[1])
