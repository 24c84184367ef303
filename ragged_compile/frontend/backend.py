"""The backend that Dynamo gives each traced graph to. It notes what surrounds the graph, and compiles it."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.options import Options, parse_options
from ragged_compile.frontend.calls import ModelCall
from ragged_compile.frontend.graph import CompiledGraph
from ragged_compile.frontend.repeats import Trace
from ragged_compile.integrations.transformers.models import is_handed_to_caller
from ragged_compile.kernels.attention.dispatch import KERNEL_NAMES
from ragged_compile.partial.tensor import Partial
from ragged_compile.passes.graph.nodes import example_of, outputs
from ragged_compile.passes.lower.quantized import expose_parts
from ragged_compile.passes.needs.analysis import Surroundings

_GUARD_IN_ATTENTION = re.compile("data-dependent.*(multi_head_attention|scaled_dot_product)", re.DOTALL)


def _may_be_masked_attention(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    if name == "scaled_dot_product_attention":
        return any([*node.args[3:4], node.kwargs.get("attn_mask")])
    return node.op != "placeholder" and name in ("softmax", "multi_head_attention_forward")


def _sizes_attention_by_values(module: fx.GraphModule) -> bool:
    """Tells whether attention's sizes come from a tensor's values, as after `x[:, : lengths.max()]`.

    Such an attention can't pack. After a graph break at the `.item()`, its sizes are ordinary ones.
    """
    examples = [example_of(node) for node in module.graph.nodes if _may_be_masked_attention(node)]
    results = (x for x in _compat.tree_leaves(examples) if isinstance(x, Tensor) and x.ndim > 2)
    broke_in_attention = bool(_GUARD_IN_ATTENTION.search(_compat.break_message(module)))
    return broke_in_attention or any(map(_compat.is_sized_by_values, results))


def _may_be_an_activation(example: Any) -> bool:
    """Guesses whether an input came from an earlier graph, where all examples are fake and their types tell nothing."""
    return isinstance(example, Tensor) and example.requires_grad and not isinstance(example, nn.Parameter)


def _surroundings(module: fx.GraphModule, inputs: Sequence[Any]) -> Surroundings:
    """Asks Dynamo about the code around the graph, and removes the nodes that only kept its inputs alive.

    It must be called from the backend, while Dynamo's trace still stands at the end of the graph.
    """
    for node in module.graph.find_nodes(op="call_function", target=_compat.takes_input):
        module.graph.erase_node(node)
    module.recompile()
    stores = _compat.stores_of(module)
    stored = {node for store in stores if not is_handed_to_caller(store) for node in store.nodes}
    untraced = _compat.given_to_untraced_code(module) if _compat.features.PARTIAL.is_on else set()
    results, given = outputs(module.graph), module.graph.find_nodes(op="placeholder")
    is_partial = _may_be_an_activation if _compat.is_bucket_of_ddp(module) else lambda x: type(x) is Partial
    partial = tuple(at for at, x in enumerate(inputs) if is_partial(x))
    return Surroundings(
        _compat.graph_break_of(module),
        frozenset(at for at, node in enumerate(results) if node in stored),
        frozenset(at for at, node in enumerate(results) if node in untraced),
        partial,
        tuple(store.source for store in stores if not store.is_undone),
        # Stored 4-D tensors may stay partial: a cache's list is stored whole, even the layers that this graph skips.
        tuple(at for at in partial if given[at] in untraced or (given[at] in stored and inputs[at].ndim < 4)),
    )


@dataclasses.dataclass(frozen=True)
class Backend:
    """A Dynamo backend with fixed options.

    Equal options make equal backends, so Dynamo reuses the graphs of any function that several models share.
    """

    options: Options
    explained: bool = False  # Its graphs keep a listing of each stage, for `explain`.
    __name__ = "ragged"

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if _sizes_attention_by_values(module):
            _compat.retrace_breaking_at_values()
        _compat.guard_hooks(module)
        around = _surroundings(module, inputs)
        with _compat.as_plain_tensors([x for x in inputs if type(x) is Partial]):
            examples = [*inputs, *expose_parts(module, inputs)]
            graph = CompiledGraph(module, examples, self.options, self.explained, around)
        if isinstance(call := running.active_call(), ModelCall):
            call.traced.append(Trace.of(module))
        return graph.run


def ragged(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one graph for `torch.compile(backend="ragged")`."""
    if (parsed := parse_options(options or {}, mode, KERNEL_NAMES)).background:
        raise ValueError("background=True needs ragged_compile.compile: torch.compile has traced before it asks us")
    return Backend(parsed)(module, inputs)
