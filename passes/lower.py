"""Lowers Dynamo's graph to pre-dispatch ATen, where `linear`, `layer_norm` and SDPA are still whole.

    y = F.linear(x, w).relu()   ->   y = aten.relu(aten.linear(x, w))

The lowering would silently drop tensor hooks and custom backwards, so graphs with gradients never reach it.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile._remarks import Reason, Refusal
from ragged_compile.passes.fused import SPELLED_OUT
from ragged_compile.passes.nodes import argument, attribute_path, packet, source_line

_KNOWN_HOMES = {"torch", "_operator", "math", "builtins"}
_ATTENTION_WORDS = re.compile("attention|softmax|transformer|ragged")
_PLAIN = (Tensor, torch.nn.Parameter)
_READS_STRIDES = (aten.as_strided, aten.as_strided_, aten.as_strided_scatter, aten.as_strided_copy)
_UPDATES_STATISTICS = {aten.batch_norm: "training", aten.instance_norm: "use_input_stats"}


def _is_checkpoint(target: Any) -> bool:
    return isinstance(target, _compat.HigherOrderOperator) and target.name() == "tag_activation_checkpoint"


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in _compat.INFERENCE_MODE_SWITCHES:
            return None
        if _is_checkpoint(target):  # with no gradients, it is just its body
            return _Interpreter(args[0]).run(*args[1:])
        return super().call_function(SPELLED_OUT.get(target, target), args, kwargs)


def may_hold_attention(module: fx.GraphModule) -> bool:
    """A cheap test on Dynamo's graph. A function from outside torch, which Dynamo left whole, may hold anything."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes if node.op.startswith("call_")):
        home = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
        foreign = node.op == "call_module" or (node.op == "call_function" and home not in _KNOWN_HOMES)
        if foreign or _ATTENTION_WORDS.search(f"{node.target} {getattr(node.target, '__name__', '')}"):
            return True
    return False


def _scan(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    for node in module.graph.nodes:
        results = _compat.tree_leaves(node.meta.get("example_value"))
        if node.op != "placeholder" and any(isinstance(r, Tensor) and r.grad_fn is not None for r in results):
            raise Refusal(Reason.GRADIENTS, "the call records gradients, so it ran padded", source_line(node))
    for node in module.graph.nodes:
        if isinstance(node.target, _compat.HigherOrderOperator) and not _is_checkpoint(node.target):
            raise Refusal(Reason.UNSUPPORTED_GRAPH, f"the graph uses {node.target.name()}", source_line(node))
        if node.target is _compat.ENTER_VMAP:
            raise Refusal(Reason.UNSUPPORTED_GRAPH, "the graph uses torch.vmap", source_line(node))
        if isinstance(node.target, _compat.OpOverload) and node.target.namespace == "ragged":
            raise Refusal(Reason.ALREADY_PACKED, "the graph runs an AttentionState", source_line(node))
    for tensor in inputs:
        if isinstance(tensor, Tensor) and (type(tensor) not in _PLAIN or tensor.layout != torch.strided):
            raise Refusal(Reason.UNSUPPORTED_GRAPH, f"an input is a {tensor.layout} {type(tensor).__name__}")


def _refuse_hidden_state(node: fx.Node) -> None:
    """Later passes trust schemas to declare every write, and may change strides."""
    flag = _UPDATES_STATISTICS.get(packet(node))
    if packet(node) in _READS_STRIDES or (flag and argument(node, flag) and argument(node, "running_mean")):
        raise Refusal(Reason.UNSUPPORTED_GRAPH, f"the graph uses {packet(node)}", source_line(node))


def lower(module: fx.GraphModule, inputs: Sequence[Any], mode: _compat.FakeTensorMode) -> fx.GraphModule:
    _scan(module, inputs)
    grad_mode = torch.is_grad_enabled()
    with torch.set_grad_enabled(grad_mode):
        lowered = _compat.trace_pre_dispatch(lambda *args: _Interpreter(module).run(*args), inputs, mode)
        if torch.is_grad_enabled() != grad_mode:
            raise Refusal(Reason.UNSUPPORTED_GRAPH, "the graph leaves the gradient mode changed")

    originals = module.graph.find_nodes(op="placeholder")
    for node, original, example in zip(lowered.graph.find_nodes(op="placeholder"), originals, inputs, strict=True):
        node.meta["is_state"] = _compat.is_model_state(original, example)
        node.meta["input_name"] = attribute_path(_compat.input_source(original))
    for node in list(lowered.graph.nodes):
        _refuse_hidden_state(node)
        if node.target is _compat.SET_GRAD_ENABLED:  # nothing here has a gradient either way
            lowered.graph.erase_node(node)
    return lowered
