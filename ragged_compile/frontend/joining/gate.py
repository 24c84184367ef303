"""Decides, each time that one of Dynamo's graphs is called, whether it runs or waits."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from torch import fx

from ragged_compile import _compat
from ragged_compile.core.options import Options
from ragged_compile.core.running import Call
from ragged_compile.frontend.compiled_graph import CompiledGraph, Origin
from ragged_compile.frontend.joining.backlog import Backlog, can_wait_here
from ragged_compile.frontend.joining.halves import Halves, halves_of
from ragged_compile.frontend.joining.pending import Pending, settle_all, without_husks
from ragged_compile.integrations.callers import weights_may_be_freed
from ragged_compile.integrations.transformers import is_handed_to_caller, passes_result_through

# An extension may take a tensor's address, and the others take its history, with no word to it.
_UNSEEN_READERS = re.compile("does not know how to trace the builtin|backwards? hook|autograd.Function")


class Gate:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options, explained: bool) -> None:
        self._options, self._explained, self._is_new = options, explained, True
        self._pending = [at for at, given in enumerate(inputs) if type(given) is Pending]
        stores = (store for store in _compat.stores_of(module) if not is_handed_to_caller(store))
        stored = {at for store in stores for at in store.outputs}
        origin = Origin(_compat.graph_break_of(module), stored, must_analyse=bool(self._pending))
        with _compat.as_plain_tensors([inputs[at] for at in self._pending]):
            self.graph = CompiledGraph(module, inputs, options, explained, origin)

    @functools.cached_property
    def _halves(self) -> Halves | None:
        if not (analysis := self.graph.analysis) or _UNSEEN_READERS.search(_compat.break_message(self.graph.padded)):
            return None
        with _compat.compiling():
            return halves_of(analysis, self._pending)

    def _may_wait(self, arguments: Sequence[Any], caller: _compat.Caller, call: Call) -> bool:
        if self._pending:
            owned = all(type(arguments[at]) is Pending for at in self._pending)
            if not (owned and call.backlog and call.backlog.owns_all(arguments)):
                return False
        elif not (caller.context and self.graph.gains_by_waiting) or (not call.backlog and weights_may_be_freed()):
            return False
        return bool(
            self._halves
            and not self._halves.part.is_given_up
            and can_wait_here()
            and not _compat.catches_errors(passes_result_through)
        )

    def run(self, arguments: Sequence[Any], caller: _compat.Caller, call: Call) -> Any:
        graph, is_new, self._is_new = self.graph, self._is_new, False
        if not (self._pending or graph.graph_break or caller.reader):
            return graph.run(arguments, caller, call)
        call.last_break = graph.graph_break or call.last_break
        arguments = without_husks(arguments) if self._pending else arguments
        if not self._may_wait(arguments, caller, call):
            settle_all(arguments)
            return graph.run(arguments, caller, call)
        call.saw_attention = True
        call.backlog = call.backlog or Backlog(call, self._options, self._explained)
        call.backlog.has_compiled |= is_new
        results = call.backlog.add(self._halves, arguments)
        graph.note_masks(arguments, results)
        return results
