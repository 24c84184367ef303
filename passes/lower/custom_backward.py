"""Carries an `autograd.Function` or a tensor hook through the lowering whole, which would otherwise drop its backward.

While tracing, a marker op stands in its place. Afterwards that node calls the original. It has no rule, so it runs
padded and needs all its rows.
"""

import contextvars
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile.core.autocast import ambient_state
from ragged_compile.ops.custom_backward import OpaqueCall
from ragged_compile.ops.define import define
from ragged_compile.passes.graph.nodes import arguments

NAMES = ("autograd_function_apply", "register_hook")
_examples: contextvars.ContextVar[Sequence[Tensor]] = contextvars.ContextVar("ragged_opaque")


def _results(*unused: Any) -> list[Tensor]:
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in _examples.get()]


_marker = define("opaque(Tensor[] tensors, SymInt[] sizes, int number) -> Tensor[]", _results, _results)


def _is_operand(item: Any) -> bool:
    return isinstance(item, Tensor | torch.SymInt)


def is_opaque_call(node: fx.Node) -> bool:
    return isinstance(node.target, OpaqueCall)


class OpaqueCalls:
    def __init__(self) -> None:
        self._calls: list[OpaqueCall] = []

    def trace(self, node: fx.Node, args: Sequence[Any], kwargs: Any) -> Any:
        slots = [(Tensor if isinstance(item, Tensor) else torch.SymInt) if _is_operand(item) else item for item in args]
        self._calls.append(OpaqueCall(node.target.name(), tuple(slots), kwargs, ambient_state()))  # type: ignore[union-attr]
        example = node.meta["example_value"]
        _examples.set([leaf for leaf in _compat.tree_leaves(example) if isinstance(leaf, Tensor)])
        operands = ([item for item in args if isinstance(item, kind)] for kind in (Tensor, torch.SymInt))
        results = iter(_marker(*operands, len(self._calls) - 1))
        _examples.set(())
        return _compat.tree_map_only(Tensor, lambda _: next(results), example)

    def restore(self, graph: fx.Graph) -> None:
        for node in list(graph.find_nodes(op="call_function", target=_marker)):
            tensors, sizes, number = arguments(node)
            with graph.inserting_before(node):
                call = graph.call_function(self._calls[number], (tensors, sizes))
            call.meta = dict(node.meta)
            node.replace_all_uses_with(call)
            graph.erase_node(node)
