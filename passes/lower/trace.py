"""Lowers Dynamo's graph to pre-dispatch ATen, where `linear`, `layer_norm` and SDPA are still whole.

    y = F.linear(x, w).relu()   ->   y = aten.relu(aten.linear(x, w))

The lowering would silently drop tensor hooks and custom backwards, so a graph that holds one is refused.
Where the call has gradients, an op under `no_grad` gets detached operands.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.core.autocast import ambient_state
from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.ops import attention as attention_ops
from ragged_compile.ops.eager_calls import eagerly
from ragged_compile.passes.graph.gradients import refuse_unseen_writes
from ragged_compile.passes.graph.nodes import argument, attribute_path, checkpoint_of, example_of, packet, source_line
from ragged_compile.passes.lower import flex, untraced
from ragged_compile.passes.lower.batching import VmapRegion, vmap_regions
from ragged_compile.passes.lower.checkpoints import checkpointed
from ragged_compile.passes.lower.nn_attention import SPELLED_OUT
from ragged_compile.passes.lower.quantized import composites_for, is_quantized, is_raw_storage, refuse_closed_weights
from ragged_compile.passes.rules import Op, is_a

_ATTENTION_WORDS = re.compile("attention|softmax|transformer|ragged")
_PLAIN = (Tensor, torch.nn.Parameter)
_UPDATES_STATISTICS = {aten.batch_norm: "training", aten.instance_norm: "use_input_stats"}
_AUTOGRAD_CALLS = ("register_hook", "retain_grad", "backward", "grad", "call_hook", "trampoline_autograd_apply")
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout)
_SYNONYM_NAMES = """multiply divide subtract negative absolute fix not_equal greater greater_equal less less_equal
arctan arctanh special_expit special_erf special_log1p concat concatenate
broadcast_tensors take_along_dim l1_loss kl_div"""
# These ops are other names for one or a few usual ones, as which they are traced.
_SYNONYMS = [op for name in _SYNONYM_NAMES.split() for op in _compat.overloads_of(getattr(aten, name))]
_SYNONYMS += aten.min.other, aten.max.other
_checkpoints = itertools.count(1)


def _is_idle(dropout: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether a call of a dropout function drops nothing."""
    given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
    by_default = dropout not in (F.alpha_dropout, F.feature_alpha_dropout)
    return given.get("training", given.get("train", by_default)) is False or given.get("p") == 0


@dataclasses.dataclass
class _Lowering:
    """What the interpreters of a graph and of its checkpointed blocks share."""

    trains: bool
    regions: dict[fx.Node, VmapRegion]  # Each node of a region maps to that region.
    spellings: dict[fx.Node, Callable[..., Any]]
    repeats: _compat.RepeatedCalls = dataclasses.field(default_factory=_compat.RepeatedCalls)


class _Interpreter(fx.Interpreter):
    """An interpreter of Dynamo's graph, run under the tracer. It inlines checkpoints, and spells out fused ops."""

    def __init__(self, module: fx.GraphModule, lowering: _Lowering, checkpoint: int | None = None) -> None:
        super().__init__(module)
        self._lowering, self._trains, self._checkpoint = lowering, lowering.trains, checkpoint
        self._region_results: dict[fx.Node, Any] = {}

    def _run_one(self, node: fx.Node) -> Any:
        """Runs one node. A `vmap` region runs whole at its first node, and its nodes then look their results up."""
        if not (region := self._lowering.regions.get(node)):
            return super().run_node(node)
        if node is region.nodes[0]:
            given = [self.env[source] for source in region.inputs]
            with self._set_current_node(node):
                if self._trains and not torch.is_grad_enabled():
                    given = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in given]
                self._region_results = dict(zip(region.results, region.plain(*given), strict=True))
        return self._region_results.get(node)

    def run_node(self, node: fx.Node) -> Any:
        self._node = node
        regions = {"ragged_checkpoint": self._checkpoint or checkpoint_of(node), "ragged_autocast": ambient_state()}
        node.meta["custom"] = node.meta.get("custom", {}) | regions  # The nodes traced from this one inherit it.
        if torch.is_grad_enabled() or not self._trains or node.op == "output" or node in self._lowering.regions:
            return self._run_one(node)
        given = {source: self.env[source] for source in node.all_input_nodes}
        originals: dict[int, Tensor] = {}

        def detached(tensor: Tensor) -> Tensor:
            alias = tensor.detach() if tensor.requires_grad else tensor
            originals[id(alias)] = tensor
            return alias

        self.env |= _compat.tree_map_only(Tensor, detached, given)
        result = super().run_node(node)
        # A cast that changes nothing returns its very operand, gradient and all.
        result = _compat.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
        self.env |= given
        return result

    def _run_checkpoint(self, block: fx.GraphModule, *operands: Any) -> Any:
        """Runs a checkpointed block inline. With gradients on, its nodes are marked with the checkpoint's number."""
        own = next(_checkpoints) if torch.is_grad_enabled() else None
        tensors = [x for x in operands if isinstance(x, Tensor)] if own else []
        versions = list(map(_compat.version_of, tensors))
        results = _Interpreter(block, self._lowering, self._checkpoint or own).run(*operands)
        if versions != list(map(_compat.version_of, tensors)):
            detail = "a checkpointed block writes to a tensor from outside it, and would do so again in the backward"
            raise Refusal(Reason.UNSUPPORTED_GRAPH, detail, source_line(self._node))
        return results

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in _compat.INFERENCE_MODE_SWITCHES:
            return None
        if target is _compat.ENTER_AUTOCAST:  # If called while tracing, it would only be recorded, and change no type.
            return torch.autocast(args[0], args[1], args[2], cache_enabled=False).__enter__()
        if target is _compat.EXIT_AUTOCAST:
            return args[0].__exit__(None, None, None)
        # In eager, a dropout that drops nothing returns its very operand, but on fake tensors it would copy.
        if target in _DROPOUTS and _is_idle(target, args, kwargs):
            return args[0] if args else kwargs["input"]
        if target is _compat.GET_DATA:
            return args[0].detach()
        if target is checkpointed:  # Its steps are wrapped in a checkpoint again once the graph is split.
            return self._run_checkpoint(*args)
        if spelling := self._lowering.spellings.get(self._node):
            return spelling(*args)
        return self._traced(super().call_function, SPELLED_OUT.get(target, target), args, kwargs)

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._traced(super().call_method, target, args, kwargs)

    def _traced(self, run: Callable[..., Any], target: Any, args: Any, kwargs: Any) -> Any:
        afresh, is_quick = functools.partial(run, target, args, kwargs), _compat.features.QUICK_TRACING.is_on
        return self._lowering.repeats.trace(target, args, kwargs, afresh) if is_quick else afresh()


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yields the nodes of the graph, and those of its checkpointed blocks."""
    for node in module.graph.nodes:
        yield node
        if node.target is checkpointed:
            yield from _nodes(module.get_submodule(node.args[0].target))  # type: ignore[arg-type]


def may_hold_attention(module: fx.GraphModule) -> bool:
    """Returns whether Dynamo's graph may hold attention, by a cheap test of its ops' names.

    A function from outside torch, which Dynamo left whole, may hold anything.
    """
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes if node.op.startswith("call_")):
        is_foreign = node.op == "call_function" and not _compat.is_from(node.target, *untraced.OP_HOMES)
        names = f"{node.target} {getattr(node.target, '__name__', '')}"
        if is_foreign or node.op == "call_module" or _ATTENTION_WORDS.search(names):
            return True
    return False


def _records_gradients(module: fx.GraphModule) -> bool:
    examples = (example_of(node) for node in _nodes(module) if node.op != "placeholder")
    return any(isinstance(x, Tensor) and x.grad_fn is not None for x in _compat.tree_leaves(list(examples)))


def _drives_autograd(node: fx.Node) -> bool:
    """Returns whether the node controls autograd itself, as a hook, a backward or a switch of inference mode does."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if name == "requires_grad_":  # Transformers calls this on embeddings that already have a gradient.
        is_leaf = node.args[0].meta["example_value"].grad_fn is None  # type: ignore[union-attr]
        return is_leaf or not all((*node.args[1:], *node.kwargs.values()))
    return name in _AUTOGRAD_CALLS or node.target in _compat.INFERENCE_MODE_SWITCHES


def _scan(module: fx.GraphModule, inputs: Sequence[Any], lowering: _Lowering, mode: _compat.FakeTensorMode) -> None:
    """Refuses the graph if it has a node or an input that the lowering can't handle."""
    for node in _nodes(module):
        if lowering.trains and _drives_autograd(node):
            raise Refusal(Reason.GRADIENTS, f"the graph drives autograd itself, in {node.name}", source_line(node))
        known = node.target is checkpointed or node in lowering.spellings
        if isinstance(node.target, _compat.HigherOrderOperator) and not known:
            raise Refusal(Reason.UNSUPPORTED_GRAPH, f"the graph uses {node.target.name()}", source_line(node))
        if untraced.may_read_unguarded_state(node):
            detail = f"{node.name} is a function of yours that Dynamo doesn't trace, and may read values that change"
            raise Refusal(Reason.UNSUPPORTED_GRAPH, detail, source_line(node))
        if _compat.starts_transform(node.target) and node not in lowering.regions:
            raise Refusal(Reason.UNSUPPORTED_GRAPH, "the graph uses a transform of torch.func", source_line(node))
        if node.target in (attention_ops.run, attention_ops.run_into):
            raise Refusal(Reason.ALREADY_PACKED, "the graph runs an AttentionState", source_line(node))
    for tensor in (x for x in inputs if isinstance(x, Tensor) and not _compat.is_fake_in(x, mode)):
        if tensor.is_meta:
            raise Refusal(Reason.TRACED, "an input is on the meta device, so no mask can be read")
        if is_quantized(tensor):
            if lowering.trains:  # The lowering would lose the library's own backwards.
                raise Refusal(Reason.GRADIENTS, f"a {type(tensor).__name__} packs only without gradients")
        elif not (type(tensor) in _PLAIN or is_raw_storage(tensor)) or tensor.layout != torch.strided:
            raise Refusal(Reason.UNSUPPORTED_GRAPH, f"an input is a {tensor.layout} {type(tensor).__name__}")


def _refuse_hidden_state(node: fx.Node) -> None:
    """Refuses an op that reads strides, or that updates running statistics.

    Later passes may change strides, and trust each op's schema to declare every write.
    """
    flag = _UPDATES_STATISTICS.get(packet(node))
    if is_a(node, Op.READS_STRIDES) or (flag and argument(node, flag) and argument(node, "running_mean")):
        raise Refusal(Reason.UNSUPPORTED_GRAPH, f"the graph uses {packet(node)}", source_line(node))


def lower(module: fx.GraphModule, inputs: Sequence[Any], mode: _compat.FakeTensorMode) -> fx.GraphModule:
    """Traces Dynamo's graph into a new graph of pre-dispatch ATen ops, or raises a `Refusal`."""
    grad_mode, trains = torch.is_grad_enabled(), _records_gradients(module)
    graphs = dict.fromkeys(node.graph for node in _nodes(module))
    regions = {node: region for graph in graphs for region in vmap_regions(graph, mode) for node in region.nodes}
    spellings = {node: flex.spelled_out(node, mode) for node in _nodes(module) if flex.is_flex_attention(node.target)}
    lowering = _Lowering(trains, regions, spellings)
    _scan(module, inputs, lowering, mode)
    autocast = ambient_state()
    with torch.set_grad_enabled(grad_mode), _compat.keeping_autocast():
        lowered = _compat.trace_pre_dispatch(
            lambda *args: _Interpreter(module, lowering).run(*args), inputs, mode, [*_SYNONYMS, *composites_for(inputs)]
        )
        if (torch.is_grad_enabled(), ambient_state()) != (grad_mode, autocast):
            raise Refusal(Reason.UNSUPPORTED_GRAPH, "the graph leaves the gradient mode or autocast changed")

    refuse_closed_weights(lowered.graph)
    originals = module.graph.find_nodes(op="placeholder")
    for node, original, example in zip(lowered.graph.find_nodes(op="placeholder"), originals, inputs, strict=True):
        node.meta["is_state"] = _compat.is_model_state(original, example)
        node.meta["requires_grad"] = trains and isinstance(example, Tensor) and example.requires_grad
        node.meta["input_name"] = attribute_path(_compat.input_source(original))
    for node in reversed(lowered.graph.nodes):
        _refuse_hidden_state(node)
        if node.target in (_compat.SET_GRAD_ENABLED, _compat.ENTER_AUTOCAST, _compat.EXIT_AUTOCAST):
            lowered.graph.erase_node(node)
    eager_calls = lowered.graph.find_nodes(op="call_function", target=eagerly)
    lowered.meta["eager_calls"] = [node.args[1] for node in eager_calls]
    if trains:
        refuse_unseen_writes(lowered.graph)
    return lowered
