"""Follows, across graph breaks, the tensors that were made from positions alone.

To the graph after a break, such a mask looks like one of the call's inputs. But the keys that it hides aren't padding.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from ragged_compile import _compat
from ragged_compile.passes.graph.nodes import ancestors, outputs

_IN_PLACE_OPERATORS = ("setitem", "iadd", "isub", "imul", "iand", "ior", "ixor")
_made_from_positions: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _reads_values(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return not (name.endswith("_like") or name.startswith("new_") or name in ("size", "sym_size", "numel", "dim"))


def inputs_behind(nodes: Sequence[fx.Node], graph: fx.Graph) -> list[int]:
    """The call's tensors, by their number among the graph's arguments, whose values these nodes depend on."""
    within = ancestors(nodes, _reads_values)
    return [at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node in within and _is_given(node)]


def _is_given(node: fx.Node) -> bool:
    example = node.meta.get("val", node.meta.get("example_value"))
    return isinstance(example, Tensor) and not node.meta.get("is_state", _compat.is_model_state(node, example))


def any_positional(inputs: Sequence[list[int]], arguments: Sequence[Any]) -> bool:
    """Whether, for any of these lists of argument numbers, none of the arguments depends on the call's tensors."""
    return bool(_made_from_positions) and any(
        all(arguments[at] in _made_from_positions for at in each) for each in inputs
    )


class PositionalOutputs:
    """For a graph of Dynamo's that isn't its call's last."""

    def __init__(self, graph: fx.Graph) -> None:
        writes = [node for node in graph.nodes if node.op.startswith("call_") and _may_write(node)]
        self._inputs = [
            inputs_behind([node, *_writes_to(node, writes)], graph) if isinstance(node, fx.Node) else []
            for node in outputs(graph)
        ]

    def note(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        for inputs, result in zip(self._inputs, results, strict=True):
            if isinstance(result, Tensor) and all(arguments[at] in _made_from_positions for at in inputs):
                _made_from_positions[result] = None


def _writes_to(node: fx.Node, writes: Sequence[fx.Node]) -> list[fx.Node]:
    """Those that may change the node, or something that it is made from."""
    sources = ancestors([node], _reads_values) | {node}
    return [
        write
        for write in writes
        if not sources.isdisjoint(ancestors(write.all_input_nodes[:1], _reads_values) | {*write.all_input_nodes[:1]})
    ]


def _may_write(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return name.endswith("_") or name in _IN_PLACE_OPERATORS or "out" in node.kwargs
