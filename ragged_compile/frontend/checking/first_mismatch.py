"""Finds the first node at which a packed graph differs from the padded one."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile.core.autocast import autocast_state
from ragged_compile.core.random_state import RandomState
from ragged_compile.frontend.checking.compare import differs
from ragged_compile.frontend.checking.sizes import Sizes, rows_in
from ragged_compile.frontend.variant import GraphRun
from ragged_compile.ops.layout import Layout, Place, tokens_first
from ragged_compile.ops.select import Selection
from ragged_compile.passes.graph.nodes import module_path, packet, source_line
from ragged_compile.passes.lower.mutation import written_inputs
from ragged_compile.passes.pack.rewrite import pack

_SEQUENCES_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Culprit:
    """The first node that differs, and the tokens at which it does."""

    node: str
    module: str
    source: str
    rows: list[tuple[int, int]]  # Each is a sequence and a column.

    def __str__(self) -> str:
        lines = [("in", self.module), ("at", self.source), ("rows", _rows_text(self.rows))]
        return "\n".join([f"The first node that differs is {self.node}", *(f"  {k + ':':6}{v}" for k, v in lines if v)])


def _rows_text(rows: list[tuple[int, int]]) -> str:
    by_sequence = itertools.groupby(rows, lambda pair: pair[0])
    groups = [(sequence, [column for _, column in group]) for sequence, group in by_sequence]
    told = [
        f"row {sequence} ({len(at)} column{'s' * (len(at) > 1)}, {at[0]} to {at[-1]})"
        for sequence, at in groups[:_SEQUENCES_SHOWN]
    ]
    return ", ".join(told) + f" and {len(groups) - _SEQUENCES_SHOWN} more" * (len(groups) > _SEQUENCES_SHOWN)


def _values(module: fx.GraphModule, run: GraphRun) -> dict[fx.Node, Any]:
    """Runs a graph op by op on the run's arguments, and returns the value of every node."""
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    written = written_inputs(module.graph)
    with torch.no_grad(), autocast_state({}), RandomState(run.arguments):
        interpreter.run(*(a.clone() if at in written else a for at, a in enumerate(run.arguments)))
    return interpreter.env


def _packed_layout(layout: Layout, sequences: int) -> Layout:
    """Returns the layout that a padded tensor takes once its sequences are packed into one."""
    sequence, column = layout
    assert column
    sequences_are_inner = sequence is not None and sequence.dim == column.dim and sequence.inner < column.inner
    return Layout(None, Place(column.dim, column.inner // sequences if sequences_are_inner else column.inner))


class _Search:
    """The values of the padded graph and of its packed form, on the arguments of one run."""

    def __init__(self, run: GraphRun, kernel: str, tolerance: float) -> None:
        assert run.variant.row_sets
        self._row_sets, self._needs, self._tolerance = run.variant.row_sets, run.variant.row_sets.needs, tolerance
        padded = self._needs.analysis.module
        self._size, self._expected = Sizes(padded.graph, run.arguments), _values(padded, run)
        self.actual = _values(pack(self._row_sets, kernel), run)
        self._selection = next(item for item in self.actual.values() if isinstance(item, Selection))

    def wrong_rows(self, node: fx.Node) -> list[tuple[int, int]] | None:
        """Lists the tokens at which a packed graph's node is wrong, among those that something needs.

        Returns None if the node is right or can't be compared, and an empty list if it is wrong but isn't per-token.
        """
        origin, needs, selection = node.meta.get("origin"), self._needs, self._selection
        actual, expected = self.actual[node], self._expected.get(origin)  # type: ignore[arg-type]
        if not (origin and node.op == "call_function" and isinstance(actual, Tensor) and isinstance(expected, Tensor)):
            return None
        tokens = needs.analysis.axes.tokens.get(origin)
        if tokens is None or not tokens.space.spans(tokens.layout):
            whole = origin not in needs.packed and not needs.is_over_pairs(origin)
            return [] if whole and differs(actual, expected, self._tolerance).any() else None
        space, layout = needs.inputs.index(tokens.space), self._size.layout(tokens.layout)
        shape, needed = selection.shapes[space], rows_in(needs.of[origin], space, selection)
        expected = tokens_first(expected, layout, *shape)[needed]
        if origin in needs.packed:
            row_set = self._row_sets.index(self._row_sets.tokens(origin).space)
            actual = tokens_first(actual, _packed_layout(layout, shape[0]), 1, selection.counts[row_set])[0]
            actual = actual[selection.positions(row_set)[needed]]
        elif needs.is_over_pairs(origin):
            return None
        else:
            actual = tokens_first(actual, layout, *shape)[needed]
        wrong = differs(actual, expected, self._tolerance).cpu()
        places = needed.nonzero()[wrong.flatten(1).any(1) if wrong.ndim > 1 else wrong]
        return [(sequence, column) for sequence, column in places.tolist()] or None


def first_difference(run: GraphRun, kernel: str, tolerance: float) -> Culprit | None:
    """Runs both graphs again, op by op and uncompiled, and returns the first node that differs."""
    search = _Search(run, kernel, tolerance)
    for node in search.actual:
        if (rows := search.wrong_rows(node)) is not None:
            origin = node.meta["origin"]
            mixer = run.variant.needs and run.variant.needs.analysis.mixers.get(origin)
            name = f"{origin.name} ({mixer.kind if mixer else packet(origin)})"
            return Culprit(name, module_path(origin), source_line(origin), rows)
    return None
