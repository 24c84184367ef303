"""Makes tracing quicker where layers repeat."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ragged_compile._compat import patches
from ragged_compile._compat.features import QUICK_TRACING
from ragged_compile._compat.tensors import OpOverload, storage_id

with QUICK_TRACING.needs():
    from torch._subclasses.fake_impls import fast_detach
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.fx.experimental import proxy_tensor
    from torch.utils._python_dispatch import _disable_current_modes


def _remembering(stock: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    known: dict[Any, Any] = {}

    def method(left: Any, right: Any) -> Any:
        if proxy_tensor.get_proxy_mode() or type(right) is not type(left):  # a tracer must see each one
            return stock(left, right)
        key = left.expr, right.expr, left.pytype, right.pytype, left.shape_env  # after the latest equalities
        return known[key] if key in known else known.setdefault(key, stock(left, right))

    return method


def remembering_size_arithmetic() -> contextlib.AbstractContextManager[None]:
    """Each new fake tensor works its strides and contiguity out in sympy, and each layer's are the same."""
    return patches.SIZE_ARITHMETIC.applied(_remembering)


def _described(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.dtype, item.device, *map(_described, (*item.shape, *item.stride(), item.storage_offset()))
    return type(item), item.node.expr if isinstance(item, torch.SymInt) else repr(item)


class _Lowered(NamedTuple):
    node: fx.Node
    operands: list[fx.Node]  # of that node, in the order of the call's own
    result: Any  # described
    views: int | None  # which operand shares its memory


class RepeatedOps:
    """Lowers each distinct op once. A repeat gets a copy of that node, with the value that Dynamo worked out for it.

    It is for calls without gradients: the values that it gives have no history.
    """

    def __init__(self, mode: Any) -> None:
        self._mode, self._known = mode, dict[Any, _Lowered | None]()

    def run(self, node: fx.Node, given: Any, setting: Any, lower: Callable[[], Any]) -> Any:
        """`given` are the node's args and kwargs, and `setting` is all else that its lowering depends on."""
        example, (leaves, structure) = node.meta.get("example_value"), torch.utils._pytree.tree_flatten(given)
        is_plain = all(
            type(x) in (FakeTensor, torch.SymInt, int, float, bool, str, torch.dtype, type(None)) for x in leaves
        )
        if node.op not in ("call_function", "call_method") or type(example) is not FakeTensor or not is_plain:
            return lower()
        tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        varying = [x for x in leaves if isinstance(x, Tensor | torch.SymInt)]
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            key = node.target, setting, str(structure), *map(_described, leaves)
            known = self._known.get(key)
            if known and (operands := _nodes_of(varying, tracer)) and self._fits(known, example, varying):
                copy = dict(zip(known.operands, operands, strict=True))
                args, kwargs = fx.map_arg((known.node.args, known.node.kwargs), copy.__getitem__)
                proxy = tracer.proxy(
                    tracer.create_node(
                        "call_function", known.node.target, args, kwargs, str(known.node.target).split(".")[1]
                    )
                )
                return proxy_tensor.track_tensor_tree(
                    fast_detach(self._mode, example), proxy, constant=None, tracer=tracer
                )
        last, result = next(iter(reversed(tracer.graph.nodes))), lower()
        if key not in self._known:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                self._known[key] = _as_one_op(result, varying, last, tracer)
        return result

    @staticmethod
    def _fits(known: _Lowered, example: Tensor, varying: Sequence[Any]) -> bool:
        shares = known.views is None or storage_id(example) == storage_id(varying[known.views])
        return shares and not example.requires_grad and _described(example) == known.result


def _nodes_of(values: Sequence[Any], tracer: Any) -> list[fx.Node] | None:
    """None unless each has a node of its own, and is no constant."""
    slots: Any = [proxy_tensor.get_proxy_slot(value, tracer, None) for value in values]
    if any(slot is None or getattr(slot, "constant", None) is not None for slot in slots):
        return None
    nodes = [
        (slot.proxy if isinstance(value, Tensor) else slot.force()).node
        for value, slot in zip(values, slots, strict=True)
    ]
    return nodes if len(set(nodes)) == len(nodes) else None


def _as_one_op(result: Any, varying: Sequence[Any], last: fx.Node, tracer: Any) -> _Lowered | None:
    node = next(iter(reversed(tracer.graph.nodes)))
    if node.prev is not last or not isinstance(node.target, OpOverload) or node.target._schema.is_mutable:
        return None
    operands = (
        _nodes_of(varying, tracer) if type(result) is FakeTensor and _nodes_of([result], tracer) == [node] else None
    )
    if not operands or set(operands) != set(node.all_input_nodes) or any(result is x for x in varying):
        return None
    shared = (at for at, x in enumerate(varying) if isinstance(x, Tensor) and storage_id(x) == storage_id(result))
    return _Lowered(node, operands, _described(result), next(shared, None))
