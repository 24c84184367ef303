"""The tensor that stands for a value whose work is waiting."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ragged_compile import _compat

# What a tensor can tell without its values.
_FACTS = frozenset(
    "shape dtype device ndim requires_grad layout itemsize is_cuda is_cpu is_meta is_mps is_xpu is_nested is_sparse "  # noqa: SIM905
    "is_quantized is_leaf size dim ndimension numel nelement stride storage_offset is_contiguous is_floating_point "
    "is_complex element_size get_device is_inference __len__".split()
)


class Owner(Protocol):
    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a torch function that takes a pending tensor, or lets it wait too."""

    def settle(self, wanted: Sequence[Tensor] = ()) -> None:
        """Gives its pending tensors their values: all, or at least those `wanted`."""

    def give_up(self) -> None:
        """The same, with no compile, and for good."""


@dataclasses.dataclass
class Promise:
    owner: Owner
    source: tuple[int, int]  # a step of the owner's, and one of its results
    varies: tuple[bool, ...]  # which sizes may differ from call to call
    is_aliased: bool
    # Filled when it is settled, for `_Detour`: its value, and the tensors that that was computed from.
    outcome: list[Any] = dataclasses.field(default_factory=list)
    husk: Any = None  # see Pending.twin


def name_of(function: Any) -> str:
    """A property's own name, for its getter."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


class Pending(Tensor):
    """It has no memory, so nothing can read it unnoticed. Once settled, the very object is a plain tensor."""

    promise: Promise
    twin: Tensor  # in place of that, on the husk that settling leaves to whoever held it from C++

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = without_husks((args, kwargs or {}))
        waiting = pending_in((args, kwargs))
        if not waiting:
            return function(*args, **kwargs)
        if name_of(function) in _FACTS or _compat.is_dynamo_at_work():
            with _compat.without_subclass_overrides():
                return function(*args, **kwargs)
        return waiting[0].promise.owner.call(function, args, kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """TorchScript and C++ extensions come this way."""
        with torch.overrides.enable_reentrant_dispatch():
            settle_all((args, kwargs))
        args, kwargs = without_husks((args, kwargs or {}))
        return op(*args, **kwargs)


def pending_in(tree: Any) -> list[Pending]:
    return [leaf for leaf in _compat.tree_leaves(tree) if type(leaf) is Pending and "promise" in vars(leaf)]


def without_husks(tree: Any) -> Any:
    has_husks = any(type(leaf) is Pending and "twin" in vars(leaf) for leaf in _compat.tree_leaves(tree))
    return _compat.tree_map_only(Pending, lambda x: vars(x).get("twin", x), tree) if has_husks else tree


def settle_all(tree: Any) -> None:
    while promises := [promise for tensor in pending_in(tree) if (promise := vars(tensor).get("promise"))]:
        promises[0].owner.settle(pending_in(tree))


class _Detour(torch.autograd.Function):
    """A pending tensor's history. Only an `autograd.Function` or TorchScript takes that up before it is settled."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], outcome: list[Any], *learned: Tensor) -> Tensor:
        ctx.outcome, ctx.count = outcome, len(learned)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        value, learned = ctx.outcome
        settings = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
        return None, None, *torch.autograd.grad(value, learned[: ctx.count], gradient, **settings)


def new_pending(
    like: Tensor, shape: list[int], stride: list[int], promise: Promise, learned: Sequence[Tensor]
) -> Tensor:
    """`learned` is empty unless it has a gradient."""

    def make() -> Tensor:
        return _compat.memoryless(Pending, shape, stride, like.dtype, like.device)

    with _compat.without_subclass_overrides(), torch.enable_grad():
        tensor = _Detour.apply(make, promise.outcome, *learned) if learned else make()
    tensor.promise = promise  # type: ignore[union-attr]
    return tensor


class _ByDetour(torch.autograd.Function):
    """Once something has taken a detour, all gradients must: the first to come any other way would free the graph."""

    @staticmethod
    def forward(ctx: Any, pending: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _detoured(pending: Pending, value: Tensor) -> Tensor:
    with _compat.without_subclass_overrides():
        detour, result = pending.grad_fn, _ByDetour.apply(pending, [value])

    def require_whole(gradient: Tensor) -> None:
        if not _compat.backward_reaches(detour):
            raise RuntimeError("this tensor's gradient would miss an autograd.Function's share; run the forward again")

    result.register_hook(require_whole)
    return result


def fulfil(pending: Pending, value: Tensor, learned: list[Tensor], is_detoured: bool) -> None:
    """`value` is an object that nobody else holds. It becomes the husk. It was computed from `learned`."""
    promise = vars(pending).pop("promise")
    promise.outcome += [value.view_as(value), learned] if value.requires_grad else []
    value = _detoured(pending, value) if is_detoured and value.requires_grad else value
    if _compat.swap_tensors(pending, value) or _compat.swap_tensors(pending, value := value.view_as(value)):
        husk, value = value, pending
    else:
        husk = pending
    husk.twin, promise.husk = value, husk  # type: ignore[attr-defined]


_lent: collections.deque[Tensor] = collections.deque(maxlen=1)  # the setter of `data` holds no reference of its own


def _lend_memory(source: Tensor) -> None:
    """The setter has picked the tensor that becomes the husk, so the husk must get the memory too."""
    husk = source if type(source) is Pending else None
    if husk is not None and (promise := vars(source).get("promise")):
        settle_all(source)
        husk = promise.husk
    if husk is not None:
        _lent.append(husk)
        with _compat.without_subclass_overrides():
            husk.data = husk.twin


def _give_up(tensor: Tensor) -> None:
    for waiting in pending_in(tensor):
        waiting.promise.owner.give_up()


def install() -> None:
    _compat.trace_as_plain_tensor(Pending, _give_up)
    _compat.before_taking_data(_lend_memory)
