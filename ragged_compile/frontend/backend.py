"""The Dynamo backend."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn

from ragged_compile import _compat
from ragged_compile.core import running, stats
from ragged_compile.core.options import Options, parse_options
from ragged_compile.core.remarks import NotPackedError, Reason, Remark
from ragged_compile.core.running import Call
from ragged_compile.core.stats import Ledger
from ragged_compile.frontend.compiled_graph import CompiledGraph
from ragged_compile.frontend.value_sizes import sizes_attention_by_values
from ragged_compile.integrations.transformers import is_handed_to_caller, passes_result_through
from ragged_compile.kernels.attention.dispatch import KERNEL_NAMES
from ragged_compile.partial.tensor import Partial
from ragged_compile.passes.graph.nodes import outputs
from ragged_compile.passes.lower.quantized import expose_parts
from ragged_compile.passes.needs.analysis import Surroundings

NO_ATTENTION = Remark(Reason.NO_ATTENTION, "no attention was found, so nothing was packed")
RECOMPILE_LIMIT = Remark(Reason.RECOMPILE_LIMIT, "Dynamo's recompile limit was hit, so new kinds of call run padded")

_ledgers: weakref.WeakKeyDictionary[Any, Ledger] = weakref.WeakKeyDictionary()  # by torch.compile call


def ledger_of(context: Any) -> Ledger:
    if context is None:
        return Ledger(stats.PROCESS)
    return _ledgers.get(context) or _ledgers.setdefault(context, Ledger(stats.PROCESS))


def note_missing_attention(call: Call, options: Options, remark: Remark = NO_ATTENTION) -> None:
    if not call.saw_attention:
        if options.strict:
            raise NotPackedError(str(remark))
        call.remark(remark)


def _may_be_an_activation(example: Any) -> bool:
    """For a graph whose examples are all fake, so that their types tell nothing."""
    return isinstance(example, Tensor) and example.requires_grad and not isinstance(example, nn.Parameter)


def _surroundings(module: fx.GraphModule, inputs: Sequence[Any]) -> Surroundings:
    """While Dynamo is still at the end of the graph."""
    for node in module.graph.find_nodes(op="call_function", target=_compat.takes_input):
        module.graph.erase_node(node)
    module.recompile()
    stored = set[fx.Node]().union(
        *(store.nodes for store in _compat.stores_of(module) if not is_handed_to_caller(store))
    )
    untraced = _compat.given_to_untraced_code(module) if _compat.features.PARTIAL.is_on else set()
    results, given = outputs(module.graph), module.graph.find_nodes(op="placeholder")
    is_partial = _may_be_an_activation if _compat.is_bucket_of_ddp(module) else lambda x: type(x) is Partial
    partial = tuple(at for at, x in enumerate(inputs) if is_partial(x))
    return Surroundings(
        _compat.graph_break_of(module),
        frozenset(at for at, node in enumerate(results) if node in stored),
        frozenset(at for at, node in enumerate(results) if node in untraced),
        partial,
        # A cache's list is stored whole, with the layers that this graph doesn't touch.
        tuple(at for at in partial if given[at] in untraced or (given[at] in stored and inputs[at].ndim < 4)),
    )


@dataclasses.dataclass(frozen=True)
class Backend:
    """Equal options make equal backends, so Dynamo shares the graphs of the frames that models share."""

    options: Options
    explained: bool = False  # its graphs keep a listing of each stage
    epoch: int = 0  # A new one shares no graph with the earlier ones.
    __name__ = "ragged"

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if sizes_attention_by_values(module):
            _compat.retrace_breaking_at_values()
        _compat.guard_hooks(module)
        around = _surroundings(module, inputs)
        with _compat.as_plain_tensors([x for x in inputs if type(x) is Partial]):
            examples = [*inputs, *expose_parts(module, inputs)]
            graph = CompiledGraph(module, examples, self.options, self.explained, around)

        def run_ragged_graph(*arguments: Any) -> Any:
            caller, call = _compat.find_caller(passes_result_through), running.active_call()
            if call is not None and call.context is caller.context:
                return graph.run(arguments, caller, call)
            # Under plain torch.compile we see graphs, not calls, so each run counts as one.
            with Call(ledger_of(caller.context), caller.context) as call:
                result = graph.run(arguments, caller, call)
                if not (graph.graph_break or caller.reader or caller.resumed):
                    note_missing_attention(call, self.options)
                return result

        run_ragged_graph.compiled = graph  # type: ignore[attr-defined]
        return run_ragged_graph


@functools.cache
def _watch_recompile_limit() -> None:
    def record(context: Any) -> None:
        if context is not None and context in _ledgers:
            with Call(_ledgers[context], context) as call:
                call.remark(RECOMPILE_LIMIT)

    _compat.watch_recompile_limit(record)


def ragged(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`torch.compile(backend="ragged")`."""
    _watch_recompile_limit()
    if (parsed := parse_options(options or {}, mode, KERNEL_NAMES)).background:
        raise ValueError("background=True needs ragged_compile.compile: torch.compile has traced before it asks us")
    return Backend(parsed)(module, inputs)
