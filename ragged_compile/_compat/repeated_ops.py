"""Works out each distinct op of a trace once, since a model's layers repeat the same ops on the same sizes.

Running an op on fake tensors of symbolic sizes takes a millisecond or more, and a trace does it twice: in Dynamo, and
in the lowering. An op's result follows from its operands' types and torch's modes, so a repeat only needs a copy.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from ragged_compile._compat import patches
from ragged_compile._compat.features import QUICK_TRACING
from ragged_compile._compat.tensors import storage_id

with QUICK_TRACING.needs():
    from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
    from torch.fx.experimental import proxy_tensor
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    _PRE_DISPATCH = torch._C.DispatchKeySet(torch._C.DispatchKey.PreDispatch)

_HOMES = {"torch", "torch._C._nn", "torch.nn.functional", "_operator"}  # Their functions have no state of their own.
_CONSTANTS = {type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.memory_format}
_ALIAS = torch.ops.aten.alias.default


class _Unusual(Exception):
    """An operand is of a kind that isn't described, so its op is worked out afresh."""


def _is_plain(x: Any) -> bool:
    """Tells whether `x` is an ordinary fake tensor. One that has known values could size a result by those."""
    is_fake = type(x) is FakeTensor and (x.constant is None or not x.constant.numel()) and x.layout is torch.strided
    return is_fake and not (x.is_conj() or x.is_neg() or x.is_nested) and x.fake_device.type in ("cpu", "cuda")


def _described(item: Any, tensors: list[Tensor]) -> Any:
    """Returns a key for an operand, and adds its tensors to `tensors`."""
    if (kind := type(item)) in _CONSTANTS:
        return kind, item
    if kind is float:
        return item.hex()  # This tells 0.0 from -0.0.
    if kind is SymInt:
        return item.node._expr
    if isinstance(item, tuple | list):
        return kind, *[_described(each, tensors) for each in item]
    if kind is slice:
        return slice, _described((item.start, item.stop, item.step), tensors)
    if not _is_plain(item):
        raise _Unusual
    tensors.append(item)
    sizes = [x.node._expr if type(x) is SymInt else x for x in (*item.shape, *item.stride(), item.storage_offset())]
    return item.dtype, item.fake_device, item.requires_grad, item.is_inference(), *sizes


def _modes() -> Hashable:
    """Returns the settings of torch's that can change the type or the strides of a result."""
    casts = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    attention = torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled()
    attention += (torch._C._get_cudnn_sdp_enabled(),)  # type: ignore[assignment]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), *casts, *attention


def _key_of(target: Any, args: Any, kwargs: Any) -> tuple[Hashable, list[Tensor]]:
    """Returns a key that equal calls share, and the call's tensors. The key is None for a call that has none."""
    tensors: list[Tensor] = []
    is_known = isinstance(target, str) or getattr(target, "__module__", None) in _HOMES
    if not is_known or torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return None, tensors
    try:
        with torch._C.DisableTorchFunction():
            operands = _described((*args, *kwargs.items()), tensors)
            storages = list(map(storage_id, tensors))
    except _Unusual:
        return None, tensors
    # An op with no tensor operand may follow the default device.
    return (target, operands, len(args), *map(storages.index, storages), _modes()) if tensors else None, tensors


class _Giving(TorchDispatchMode):
    """Makes `alias` give a tensor that is ready, which autograd then records as a view of the operand."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self._result = result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping takes longer than the op, and no frame is compiled during a trace.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._result if op is _ALIAS else op(*args, **kwargs or {})


class _Result(NamedTuple):
    """All that is known of a fake tensor that an op has made."""

    layout: tuple[Any, Any, Any]  # These are its sizes, its strides and its offset.
    device: torch.device
    base: int | None  # This is the position of the earlier tensor that it is a view of.
    blank: Tensor  # This is a meta tensor like it. Copying one takes no arithmetic on sizes, which making one would.

    @staticmethod
    def of(x: Any, earlier: list[Tensor]) -> "_Result | None":
        """Describes a result, or returns None if a repeat of its op must be worked out afresh."""
        with torch._C.DisableTorchFunction():
            if not _is_plain(x) or x.constant is not None or x.requires_grad or has_free_unbacked_symbols(x):
                return None
            if any(x is other for other in earlier):
                return None
            base = next((at for at, other in enumerate(earlier) if storage_id(other) == storage_id(x)), None)
            # A repeat is made as a view, so it would require a gradient as its base does, even after `detach`.
            if base is not None and (earlier[base].dtype != x.dtype or earlier[base].requires_grad):
                return None
            with in_kernel_invocation_manager(x.fake_mode):
                layout = x.shape, x.stride(), x.storage_offset()
                # A plain view would come to require a gradient if `x` were later written to with one.
                return _Result(layout, x.fake_device, base, torch.as_strided(x, *layout).detach())

    def over(self, memory: Any) -> Tensor:
        """Returns a new fake tensor of this layout, which shares the storage of `memory`."""
        with torch._C.DisableTorchFunction(), in_kernel_invocation_manager(memory.fake_mode):
            return FakeTensor(memory.fake_mode, torch.as_strided(memory, *self.layout), self.device)

    def again(self, earlier: list[Any]) -> Tensor:
        """Returns the result that the same op has on these tensors."""
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_PRE_DISPATCH):
            if self.base is not None:
                with _Giving(self.over(earlier[self.base])):
                    return _ALIAS(earlier[self.base])
            with torch._C._DisableTorchDispatch():
                blank = torch._lazy_clone(self.blank)
            return FakeTensor(earlier[0].fake_mode, blank, self.device)


def remembering_results() -> contextlib.AbstractContextManager[None]:
    """Has Dynamo copy the result of an op that it has met before, until the block ends."""
    known: dict[Hashable, _Result | None] = {}

    def remembering(stock: Callable[..., Any]) -> Callable[..., Any]:
        def run_node(tracer: Any, node: fx.Node, args: Any, kwargs: Any, *rest: Any) -> Any:
            key, tensors = _key_of(node.target if node.op != "call_module" else None, args, kwargs)
            key = key and (key, tensors[0].fake_mode)  # type: ignore[attr-defined]
            if result := known.get(key):
                return result.again(tensors)
            found = stock(tracer, node, args, kwargs, *rest)
            if key and key not in known:
                known[key] = _Result.of(found, tensors)
            return found

        return run_node

    return patches.FAKE_RESULTS.applied(remembering)


class _Lowered(NamedTuple):
    """The nodes that one call was lowered to, of which the last gives its result."""

    operands: list[fx.Node]
    steps: list[tuple[fx.Node, _Result]]


class RepeatedCalls:
    """The calls that one lowering has traced. It adds a repeated call's nodes to the graph without tracing it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Lowered | None] = {}

    def trace(self, target: Any, args: Any, kwargs: Any, afresh: Callable[[], Any]) -> Any:
        """Returns the call's fake result, as `afresh` does. It must run under `trace_pre_dispatch`."""
        key, tensors = _key_of(target, args, kwargs)
        tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        slots = [proxy_tensor.get_proxy_slot(x, tracer, None) for x in tensors]
        if key is None or None in slots:
            return afresh()
        operands = [slot.proxy.node for slot in slots]  # type: ignore[union-attr]
        key = key, *map(operands.index, operands)
        if lowered := self._known.get(key):
            return self._again(lowered, tracer, tensors, operands)
        before = next(iter(reversed(tracer.graph.nodes)))
        result = afresh()
        if key not in self._known:
            self._known[key] = self._recorded(tracer, before, tensors, operands, result)
        return result

    @staticmethod
    def _recorded(
        tracer: Any, node: fx.Node, tensors: list[Tensor], operands: list[fx.Node], result: Any
    ) -> _Lowered | None:
        """Describes the nodes after `node`. Those that compute sizes are left out, since a repeat can share them."""
        if _Result.of(result, tensors) is None:
            return None
        steps, own = list[tuple[fx.Node, _Result]](), list(operands)
        while (node := node.next).op != "root":
            value: Any = node.meta.get("val")
            if isinstance(value, SymInt):
                continue
            is_closed = all(x in own or isinstance(x.meta.get("val"), SymInt) for x in node.all_input_nodes)
            is_pure_op = isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.is_mutable
            if not (is_closed and is_pure_op and (described := _Result.of(value, tensors))):
                return None
            steps.append((node, described))
            own, tensors = [*own, node], [*tensors, value]
        slot = proxy_tensor.get_proxy_slot(result, tracer, None)
        return _Lowered(operands, steps) if steps and slot and slot.proxy.node is steps[-1][0] else None

    @staticmethod
    def _again(lowered: _Lowered, tracer: Any, tensors: list[Tensor], operands: list[fx.Node]) -> Tensor:
        copies = dict(zip(lowered.operands, operands, strict=True))
        for original, result in lowered.steps:
            args, kwargs = fx.map_arg((original.args, original.kwargs), lambda node: copies.get(node, node))
            name = original.target.overloadpacket.__name__  # type: ignore[union-attr]
            node = copies[original] = tracer.create_node("call_function", original.target, args, kwargs, name)
            tensors.append(result.again(tensors))
            node.meta["val"] = result.over(tensors[-1])  # It is a copy, as a later op may reshape the tensor in place.
        proxy_tensor.set_proxy_slot(tensors[-1], tracer, proxy_tensor._ProxyTensor(fx.Proxy(node, tracer), None))
        return tensors[-1]
