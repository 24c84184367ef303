"""The option `check`: compares one packed run of a graph with the model's own ops, and leaves no trace of that."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile.core import running, stats
from ragged_compile.core.random_state import RandomState
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.frontend.checking.compare import differs
from ragged_compile.frontend.checking.first_mismatch import first_difference
from ragged_compile.frontend.checking.paddings import paddings_of, with_allowed_zeros
from ragged_compile.frontend.variant import GraphRun
from ragged_compile.passes.graph.nodes import outputs, source_line
from ragged_compile.passes.lower.mutation import final_writes, whole_of


class Check:
    """The comparison of one packed run with the padded graph."""

    def __init__(self, padded: fx.GraphModule, arguments: Sequence[Any], written: Sequence[int]) -> None:
        """Saves the state before the packed run. `written` holds the positions of the arguments that are written to."""
        self._padded, self._arguments, self._written = padded, arguments, written
        self._before = self._copied(arguments)
        self._random_state = RandomState(arguments)

    def _copied(self, arguments: Sequence[Any]) -> list[Any]:
        return [given.clone() if at in self._written else given for at, given in enumerate(arguments)]

    def undo_packed_run(self) -> None:
        """Restores the random state and the written arguments, so that the call can start again padded."""
        self._random_state.restore()
        for at in self._written:  # The copy is recorded by autograd wherever the write was.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self._arguments[at].is_leaf):
                self._arguments[at].copy_(self._before[at])

    def mismatch(self, packed: GraphRun, kernel: str) -> Remark | None:
        """Compares the packed run with the model's own ops, and names the first node that differs, if any does."""
        assert packed.variant.needs and packed.outcome
        results = [*packed.outcome.outputs, *(self._arguments[at] for at in self._written)]
        run = dataclasses.replace(packed, arguments=self._before, results=results)
        lowered, tolerance, culprit = packed.variant.needs.analysis.module.graph, run.graph.traits.tolerance, None
        # The extra runs count in no statistic, and a checkpoint around the model mustn't see what they save.
        with running.Call(stats.Ledger(), explaining=True), _compat.outside_checkpoints(), RandomState(self._before):
            self._random_state.restore()
            if (wrong := self._first_wrong(run, tolerance)) is not None:
                culprit = first_difference(run, kernel, tolerance)
        if culprit:
            where = f" in {culprit.module}" * bool(culprit.module)
            return _remark(f"{culprit.node}{where}", culprit.source)
        if wrong is None:
            return None
        writes = {whole_of(part): new for part, new in final_writes(lowered).items()}
        inputs = lowered.find_nodes(op="placeholder")
        node = [*outputs(lowered), *(writes[inputs[at]] for at in self._written)][wrong]
        return _remark(f"the result {node.name} (run op by op, all before it agree)", source_line(node))

    def _first_wrong(self, run: GraphRun, tolerance: float) -> int | None:
        """Runs the padded graph, and returns the position of the first result that differs from the packed one."""
        own = self._copied(self._before)
        expected = [*self._padded(*own), *(own[at] for at in self._written)]
        with torch.no_grad():
            paddings = list(paddings_of(run))
            for at, (got, wanted) in enumerate(zip(run.results, expected, strict=True)):
                if not isinstance(wanted, Tensor):
                    got, wanted = (torch.as_tensor(0 if x is None else x, device="cpu") for x in (got, wanted))
                if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                    return at
                if differs(got, with_allowed_zeros(got, wanted, paddings)[0], tolerance).any():
                    return at
        return None


def _remark(node: str, source: str) -> Remark:
    detail = f"a check against the uncompiled model failed, so this graph now runs padded; it first differs in {node}"
    return Remark(Reason.MISMATCH, detail, source)
