"""Asks Dynamo about the graph that it is compiling, and lowers that graph to ATen ops."""

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.fx.traceback
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.builder import GraphArg
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode, maybe_get_fake_mode
from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx

LazyGraphModule = _LazyGraphModule  # It generates its code only if it is run.
_UNTRACED_CALL = re.compile(r"\A[^\n]*(disable\(\)`d function|function marked as skipped)")


def tracing_fake_mode() -> FakeTensorMode:
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return mode


def is_fake_in(tensor: Tensor, mode: FakeTensorMode) -> bool:
    return maybe_get_fake_mode(tensor) is mode


def trace_pre_dispatch(
    run: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode, composites: Sequence[Any] = ()
) -> fx.GraphModule:
    """Traces a function to pre-dispatch ATen ops, on fake tensors. The ops in `composites` are decomposed."""
    fakes = [mode.from_tensor(x) if isinstance(x, Tensor) and not is_fake_in(x, mode) else x for x in inputs]
    assert mode.shape_env is not None
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), fx.traceback.preserve_node_meta():
        return make_fx(run, {op: op.decompose for op in composites}, pre_dispatch=True)(*fakes)


def without_code() -> contextlib.AbstractContextManager[None]:
    """Has the modules that torch makes in the block generate their code only if they are run. Most never are."""
    return _use_lazy_graph_module(True)


def pass_attribute(placeholder: fx.Node, example: Any, name: str) -> Tensor:
    """Gives Dynamo's graph one more input, which is an attribute of this input, and returns its example.

    It must be called from a backend.
    """
    graph, given, fake = placeholder.graph, getattr(example, name), getattr(placeholder.meta["example_value"], name)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node = graph.placeholder(f"{placeholder.name}_{name}")
    source = AttrSource(placeholder.meta["grapharg"].source, name)
    node.meta.update(grapharg=GraphArg(source, given, False, fake), example_value=fake)
    node.meta["is_state"] = is_model_state(placeholder, example)
    return given


def is_model_state(placeholder: fx.Node, example: Any) -> bool:
    """Tells whether an input of Dynamo's graph is a parameter, a module's attribute or a global."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return placeholder.meta.get("is_state") or isinstance(example, torch.nn.Parameter) or _outlives_the_call(source)


def _outlives_the_call(source: Any) -> bool:
    try:
        origin = source.guard_source.name if source else ""
    except NotImplementedError:  # The source is a temporary of Dynamo's own.
        return False
    return "MODULE" in origin or "GLOBAL" in origin


def input_source(placeholder: fx.Node) -> str:
    """Returns the expression by which Dynamo reaches an input."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return _name_of(source) or placeholder.meta.get("input_name", placeholder.name)


def _name_of(source: Any) -> str:
    try:
        return source.name if source else ""
    except NotImplementedError:  # The source is a temporary of Dynamo's own.
        return ""


class StoredValues(NamedTuple):
    """Values of a graph that Dynamo will put into an object which was there before the call."""

    nodes: set[fx.Node]
    holder: type
    source: str  # Dynamo reaches the object by this expression.
    is_undone: bool  # Each attribute that is stored ends with the value that it had before the call.


def _nodes_within(variables: Any) -> set[fx.Node]:
    """Returns the nodes of the tensors that these variables of Dynamo's hold, however deep."""
    effects, found, seen = InstructionTranslator.current_tx().output.side_effects, set(), dict[int, Any]()

    def collect(variable: Any) -> None:
        if isinstance(node := getattr(vars(variable).get("proxy"), "node", None), fx.Node):
            found.add(node)
        for attribute in effects.store_attr_mutations.get(variable, {}).values():
            VariableTracker.visit(collect, attribute, seen)

    VariableTracker.visit(collect, variables, seen)
    return found


def holds_a_tensor(variables: Sequence[Any]) -> bool:
    realized = [variable.realize() for variable in variables]
    return any(isinstance(node.meta.get("example_value"), Tensor) for node in _nodes_within(realized))


def _is_already(live: Any, name: str, variable: Any) -> bool:
    value = vars(variable.unwrap()).get("value", variable) if variable.is_realized() else variable.peek_value()
    return value is inspect.getattr_static(live, name, ...)


def stores_of(graph: fx.GraphModule) -> list[StoredValues]:
    """Finds the graph's values that are stored in objects which outlive the call.

    It works only while the graph is being compiled. A list or a dict that the caller passed in doesn't count.
    """
    effects, stores = InstructionTranslator.current_tx().output.side_effects, []
    for holder in effects._get_modified_vars():
        if isinstance(holder.mutation_type, AttributeMutationNew | ValueMutationNew):  # This very call made it.
            continue
        source, attributes = holder.source, effects.store_attr_mutations.get(holder)
        root = _chain_of(source)[-1]
        is_argument = not _outlives_the_call(source) and not getattr(root, "is_derefed_cell_contents", False)
        # A UserDict, such as a tokenizer's batch, keeps its items in `data`.
        in_attribute = any(isinstance(link, AttrSource) and link.member != "data" for link in _chain_of(source))
        if attributes or not is_argument or in_attribute:
            nodes = _nodes_within([*attributes.values()] if attributes else holder)
            live = vars(holder).get("value")
            is_undone = attributes and all(_is_already(live, name, x) for name, x in attributes.items())
            stores.append(StoredValues(nodes, type(live), _name_of(source), bool(is_undone)))
    return stores


def given_to_untraced_code(graph: fx.GraphModule) -> set[fx.Node]:
    """Returns the nodes that are passed to the disabled function or C extension at whose call the graph ends.

    It works only while the graph is being compiled. If that call lies in a deeper function, Dynamo goes on with that
    function, whose own graph then ends there.
    """
    reason = getattr(graph, "compile_subgraph_reason", None)
    if not (reason and reason.graph_break and len(reason.user_stack) == 1 and _UNTRACED_CALL.search(reason.reason)):
        return set()
    return _nodes_within(list(InstructionTranslator.current_tx().stack))


def _chain_of(source: Any) -> list[Any]:
    """Lists a source and its bases, down to the root."""
    return [source, *_chain_of(source.base)] if hasattr(source, "base") else [source]


def guard_hooks(graph: fx.GraphModule) -> None:
    """Adds guards so that Dynamo notices a new hook on a module that had none when it was traced.

    These guards are a good part of a GPU call's host time, so those that can't matter are left out.
    """
    guards = TracingContext.get().guards_context.dynamo_guards
    may_train = torch.is_grad_enabled() or any(node.target is torch._C._set_grad_enabled for node in graph.graph.nodes)
    empty = {guard.name: guard for guard in guards if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT}
    for name, guard in empty.items():
        guards.inner.discard(guard)
        is_implied = name.endswith("_with_kwargs") and name.removesuffix("_with_kwargs") in empty
        if not is_implied and (may_train or "_backward_" not in name.rpartition(".")[2]):
            guards.add(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def graph_break_of(graph: fx.GraphModule) -> tuple[str, str] | None:
    """Returns the cause and the source line of the graph break that ended this graph, if one did."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None:
        return "an unknown cause", ""
    if not reason.graph_break:
        return None
    frame = reason.user_stack[-1] if reason.user_stack else None
    return reason.reason.strip().splitlines()[0], f"{frame.filename}:{frame.lineno}" if frame else ""


def is_bucket_of_ddp(graph: fx.GraphModule) -> bool:
    """Tells whether this is one of the parts into which Dynamo cuts a graph under DistributedDataParallel."""
    return break_message(graph).startswith("DDPOptimizer")


def break_message(graph: fx.GraphModule) -> str:
    """Returns Dynamo's whole message about the graph break that ended this graph."""
    return getattr(getattr(graph, "compile_subgraph_reason", None), "reason", "")
