"""The base of the mixers that carry a state along the columns.

In each sequence, such a mixer runs from the first token that matters to the last one that is needed. It skips no
padding in between, so its result is exact.
"""

import abc
import dataclasses
import operator
from typing import Any, ClassVar

from torch import fx

from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.ops import recurrent
from ragged_compile.ops.layout import Layout
from ragged_compile.ops.row_expressions import ALL, NONE, Between, Need
from ragged_compile.ops.select import Selection
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.mixer import Mixer, Packing, PlanSpec, Port, RowRead
from ragged_compile.passes.graph.nodes import source_line
from ragged_compile.passes.needs.known_zeros import Zeros
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.pack.builder import PackedBuilder
from ragged_compile.passes.pack.row_sets import RowSets


@dataclasses.dataclass(frozen=True)
class RecurrencePlan(PlanSpec):
    """What a recurrence's plan is made from."""

    space: Space
    rows: Need  # They form one run of columns in each sequence.


@dataclasses.dataclass(eq=False)
class Recurrence(Mixer):
    """One op that carries a state along the columns. It may take an initial state and return the final one."""

    ragged_op: ClassVar[Any]  # It takes the padded op's arguments, and then the plan.
    dim: ClassVar[int]  # This is the axis of the columns.

    node: fx.Node
    output: fx.Node
    operands: tuple[fx.Node, ...]  # These are the op's first arguments, which hold tokens.
    initial_state: fx.Node | None
    final_state: fx.Node | None = None

    @property
    def results(self) -> tuple[fx.Node, ...]:
        return (self.output, self.final_state) if self.final_state else (self.output,)

    def ports(self) -> list[Port]:
        return [Port(member, self.dim) for member in (self.output, *self.operands)]

    @abc.abstractmethod
    def rows_feeding_state(self, need: Need, needs: Needs) -> Need:
        """Returns the rows that can change a zero state in a way that reaches the rows `need` of the output."""

    def resumed_rows(self, zeros: Zeros) -> Need:
        """Returns all the rows of the sequences whose initial state may not be zero."""
        state, (space, layout) = self.initial_state, zeros.analysis.axes.tokens[self.output]
        if state is None or state in zeros.analysis.computed:
            return NONE if state is None else ALL
        return zeros.inputs.marked(state, Tokens(space, Layout(layout.sequence, None)))

    def refusal(self, needs: Needs) -> Remark | None:
        """Refuses if the final state depends on trailing padding, as those rows would join every layer's row set."""
        detail = "trailing pad steps change the state that the model hands out"
        return Remark(Reason.ALL_ROWS_NEEDED, detail, source_line(self.node)) if needs.zeros.ends_in_padding else None

    def reads(self, need: Need, needs: Needs) -> Packing | None:
        if need in (ALL, NONE) or self not in needs.axes.fitting:
            return None
        tokens = needs.axes.tokens[self.output]
        first = need | self.rows_feeding_state(need, needs) | self.resumed_rows(needs.zeros)
        keeps_state = self.final_state and needs.of[self.final_state] != NONE
        needs.runs_to_the_end |= bool(keeps_state)
        rows = Need.of(Between(needs.inputs.index(tokens.space), first, ALL if keeps_state else need))
        sources = self.node.all_input_nodes
        return Packing(rows, [RowRead(x, tokens, rows) if x in self.operands else RowRead(x) for x in sources])

    def plan(self, row_sets: RowSets) -> RecurrencePlan:
        return RecurrencePlan(row_sets.tokens(self.output).space, row_sets.needs.rows_run(self.output))

    def emit(self, builder: PackedBuilder, plan: RecurrencePlan) -> fx.Node:
        facts = builder.items(builder.ask(Selection.recurrence_inputs, plan.space, plan.rows), 2)
        planned = builder.once(recurrent.plan_recurrence, *facts)
        packed = [builder.tokens_first(source, plan.space, self.dim) for source in self.operands]
        others = fx.map_arg(self.node.args[len(packed) :], builder.padded.__getitem__)
        run = builder.call(self.ragged_op, *packed, *others, planned)
        # It can't be captured, since its kernels read the plan on the host.
        builder.mark_run(run, self, plan, [planned], is_capturable=False)
        if self.final_state and builder.row_sets.needs.of[self.final_state] == ALL:
            builder.padded[self.final_state] = builder.call(operator.getitem, run, 1)
            builder.padded[self.final_state].meta["origin"] = self.final_state
        return builder.as_output(run if self.output is self.node else builder.call(operator.getitem, run, 0), self)
