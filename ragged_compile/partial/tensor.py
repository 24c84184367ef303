"""`Partial`, the tensor that a caller gets in place of an output that lacks its padding positions.

It has no memory of its own, so nothing can read it unnoticed. Ops reach it below autograd, which therefore treats it as
any other tensor, views and writes included. `dispatch` runs those ops, and this file handles only the functions that
bypass the dispatcher or must be caught before it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.ops import ctc
from ragged_compile.partial.dispatch import DraftHolder, run_op
from ragged_compile.partial.finish import read
from ragged_compile.partial.linear import packed_linear
from ragged_compile.partial.memory import Draft, Memory
from ragged_compile.partial.rules import SWAMPS

_NO_MEMORY = (
    "C++ reached for the memory of a compiled model's output, whose padding positions are computed only when torch's "
    "own ops read them. Pass it `x.as_subclass(torch.Tensor)`, or compile with pad_rows='exact'."
)


class Partial(DraftHolder):
    """A tensor whose padding positions are computed when something first reads them."""

    # The graph's own output, and the autograd node that leads from it to this tensor.
    identity: tuple[Tensor, Any] | None = None

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _compat.without_subclass_overrides():
            return run_op(op, args, kwargs or {}, wrap)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = _HANDLERS.get(function)
        meets_another_subclass = len(types) > 1 and any(kind not in (cls, Tensor) for kind in types)
        if meets_another_subclass or isinstance(function, _compat.HigherOrderOperator):
            handler = _on_whole
        elif function in _UNDER_CHECKPOINTS and _compat.has_saved_tensor_hooks():
            handler = _UNDER_CHECKPOINTS[function]
        if handler is None or _compat.is_dynamo_at_work():
            handler = _as_it_is
        return handler(function, args, kwargs or {})

    @property
    @torch.compiler.disable
    def whole(self) -> Tensor:
        """A plain tensor over the same memory, with every row in it."""
        if type(self.as_operand()) is Draft:
            read([self.memory])
        self.memory.lend()
        return self.unchecked

    @property
    def unchecked(self) -> Tensor:
        """The draft, with this tensor's autograd history, for a reader that is known to ignore the missing rows."""
        with _compat.without_subclass_overrides(), torch.enable_grad():
            if not self.requires_grad or torch.is_inference_mode_enabled():
                return self.draft.detach()
            return _Unwrap.apply(self)

    def as_subclass(self, cls: Any) -> Any:
        return self.whole.as_subclass(cls)


def wrap(draft: Tensor, memory: Memory) -> Partial:
    tensor = _compat.memoryless(Partial, draft, _NO_MEMORY)
    tensor.draft, tensor.memory = draft, memory
    return tensor


def whole(x: Any) -> Any:
    """Returns a partial tensor as a plain one with every row, and anything else unchanged."""
    return x.whole if type(x) is Partial else x


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, memory: Memory) -> Tensor:
        ctx.set_materialize_grads(False)
        return wrap(output.detach(), memory)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return whole(gradient), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Partial) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.draft.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def wrap_output(output: Tensor, dense: Tensor, memory: Memory) -> Partial:
    """Wraps a graph's output as a partial tensor with its history. `dense` is that output, or a dense copy of it."""
    if not dense.requires_grad:
        return wrap(dense, memory)
    with torch.enable_grad(), _compat.without_subclass_overrides():
        tensor = _Wrap.apply(dense, memory)
        tensor.identity = output, tensor.grad_fn
    return tensor


def _identity(x: Any) -> Any:
    """Returns the tensor whose gradient is the one that `x` would have in eager.

    For a wrapped output, that is the graph's own, since later layers of the graph read that and not the wrapper.
    """
    with _compat.without_subclass_overrides():
        return x.identity[0] if type(x) is Partial and x.identity and x.grad_fn is x.identity[1] else x


def make_plain(x: Any) -> None:
    """Finishes a partial tensor, and turns that very object into a plain tensor.

    Where that can't be done, the object stays a `Partial`, but gets the draft's memory so that C++ can reach it.
    """
    if type(x) is not Partial:
        return
    read([x.memory])
    with _compat.without_subclass_overrides(), torch.inference_mode(x.draft.is_inference()), torch.enable_grad():
        if x.requires_grad and x.is_leaf:  # Its gradient and its hooks belong to this very tensor.
            return _compat.give_memory(x, x.draft)
        plain = _identity(x)
        if plain is x or _compat.storage_id(plain) != _compat.storage_id(x.draft):
            plain = x.view_as(x)
        else:
            # A hook makes `rejoin` send the later layers' gradient through this tensor, in case someone asks for it.
            plain.register_hook(lambda gradient: None)
    # Autograd and views may still hold the wrapper, which lives on under the other Python object.
    if _compat.swap_tensors(x, plain):
        vars(plain).update(draft=vars(x).pop("draft"), memory=vars(x).pop("memory"))
        vars(x).pop("identity", None)
    else:
        _compat.give_memory(x, x.draft)


# Handlers of the functions that bypass the dispatcher, or must be caught before it


def _as_it_is(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _compat.without_subclass_overrides():
        return function(*args, **kwargs)


def _on_whole(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = _compat.tree_map_only(Partial, whole, (args, kwargs))
    return function(*args, **kwargs)


def _on_all_memory(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Handles a function that reaches past the view to the whole storage, as pickling does."""
    read([args[0].memory])
    with _compat.without_subclass_overrides():
        is_leaf = args[0].requires_grad and args[0].is_leaf
    plain = args[0].draft.detach().requires_grad_() if is_leaf else args[0].whole
    vars(plain).update({name: x for name, x in vars(args[0]).items() if name not in ("draft", "memory", "identity")})
    if function is Tensor.__deepcopy__:
        plain.grad = args[0].grad if is_leaf else None
        # The memo knows `plain` by its id, so it must stay alive or that id could be reused.
        args[1].setdefault(id(args[1]), []).append(plain)
        # A plain view of its real rows may have had the memory copied already, while that still lacked the others.
        if (copied := args[1].get("torch", {}).get(_compat.storage_id(plain))) is not None:
            copied.copy_(plain.untyped_storage())
    return function(plain, *args[1:], **kwargs)


def _on_plain(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Handles a function that changes a tensor's shape or its memory in place, by making the tensor plain first."""
    for x in _compat.tree_leaves((args, kwargs)):
        make_plain(x)
    if not (unswapped := [x for x in _compat.tree_leaves((args, kwargs)) if type(x) is Partial]):
        return function(*args, **kwargs)
    with _compat.without_subclass_overrides(), _compat.without_dispatch():
        result = function(*args, **kwargs)
        for x in unswapped:
            empty = torch.empty(0, dtype=x.dtype, device=x.device)  # Setting its data may have changed both.
            x.draft = empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return result


def _on_identity(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Handles a function of autograd's, by applying it to the graph's own outputs in place of their wrappers."""
    args, kwargs = _compat.tree_map_only(Partial, _identity, (args, kwargs))
    return _as_it_is(function, args, kwargs)


def _dropout(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs dropout on a GPU as a product with a mask, which a recipe can hold as an operand.

    The GPU's fused op draws its mask as it runs, so a recipe couldn't repeat it.
    """
    x, *settings = args
    if x.is_cpu or not kwargs.get("training", True) or kwargs.get("inplace"):
        return _as_it_is(function, args, kwargs)
    return x * function(torch.ones_like(x), *settings, **kwargs)


def _linear(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _compat.without_subclass_overrides():
        result = packed_linear(wrap, *args, **kwargs)
        return function(*args, **kwargs) if result is None else result


def _ctc_loss(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    log_probs, *others = args  # torch passes all but its settings by position.
    return _on_whole(function, (ctc.frames_read(log_probs, torch.as_tensor(others[1])), *others), kwargs)


def _split(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Finishes the indices of `tensor_split`, whose C++ reads them straight from memory."""
    indices, kwargs = _compat.tree_map_only(Partial, whole, (args[1:], kwargs))
    return _as_it_is(function, (*args[:1], *indices), kwargs)


def _hides(mask: Any, keys: Draft) -> bool:
    """Tells whether an attention mask gives no weight to any missing key."""
    if type(mask) is not Tensor or mask.requires_grad or mask.ndim < 2 or keys.tensor.ndim < 3:
        return False
    shown = mask if mask.dtype == torch.bool else mask > -SWAMPS
    is_blind = ~shown.any(-1, keepdim=True) & (mask.isfinite() if mask.is_floating_point() else False)
    shown = (shown | is_blind).any(-2).cpu()  # Under a finite fill, a query that sees no key averages them all.
    missing = keys.missing.any(-1)
    # The mask and the keys have different numbers of heads, as in grouped-query attention.
    if missing.shape[-2] > 1 and shown.ndim > 1 and shown.shape[-2] not in (1, missing.shape[-2]):
        missing = missing.any(-2, keepdim=True)
    return not (shown & missing).any()


def _attention(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs attention on the drafts of the keys and values, if its mask hides their missing rows.

    It is caught above the dispatcher, since each device has its own fused ops for it, with their own backwards.
    """
    given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
    mask = given.get("attn_mask")
    for name in "key", "value":
        if type(x := given[name]) is Partial and type(draft := x.as_operand()) is Draft and _hides(mask, draft):
            x.memory.clean()
            given[name] = x.unchecked
    first = [given.pop(name) for name in ("query", "key", "value", "attn_mask")[: len(args)]]
    return _as_it_is(function, (*first, *args[4:]), given)


def _methods(names: str) -> list[Any]:
    return [getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name)]


_HANDLERS: dict[Any, Callable[[Any, Any, Any], Any]] = {
    **dict.fromkeys(_methods("numpy tolist __array__ __dlpack__ __format__ __repr__ apply_ map_"), _on_whole),
    **dict.fromkeys(_methods("data_ptr const_data_ptr untyped_storage storage is_shared"), _on_all_memory),
    **dict.fromkeys(_methods("__reduce_ex__ __deepcopy__"), _on_all_memory),
    Tensor.__cuda_array_interface__.__get__: _on_whole,
    **dict.fromkeys(_methods("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ as_strided_"), _on_plain),
    **dict.fromkeys(_methods("resize_ resize_as_ set_ share_memory_"), _on_plain),
    Tensor.data.__set__: _on_plain,  # type: ignore[attr-defined]
    **dict.fromkeys(_methods("register_hook retain_grad backward"), _on_identity),
    **dict.fromkeys((torch.autograd.grad, torch.autograd.backward), _on_identity),
    **dict.fromkeys((Tensor.grad.__get__, Tensor.grad.__set__, Tensor.retains_grad.__get__), _on_identity),  # type: ignore[union-attr, attr-defined]
    # An `nn.TransformerEncoder` calls this first, and then skips its padding only if it has a plain tensor.
    _compat.ALIGNMENT_TEST: _on_plain,
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _split),
    F.linear: _linear,
    F.ctc_loss: _ctc_loss,
    F.dropout: _dropout,
    F.scaled_dot_product_attention: _attention,
}
# A checkpoint's second run may find the tensor finished, and must save the same tensors as its first. So under a
# checkpoint, these functions give up their usual handlers, which save other tensors than torch's own ops do.
_UNDER_CHECKPOINTS = {F.linear: _as_it_is, F.dropout: _as_it_is, F.ctc_loss: _on_whole}


def _give_memory(source: Tensor) -> None:
    if type(source) is Partial:
        read([source.memory])
        _compat.give_memory(source, source.draft)


@torch.compiler.disable
def _export(stock: Callable[..., Any], x: Tensor, **settings: Any) -> Any:
    return stock(whole(x), **settings)


@functools.cache
def let_torch_take_partials() -> None:
    """Patches the places where torch takes a tensor unseen: Dynamo's inputs, `x.data = y` and `to_dlpack`."""
    _compat.trace_as_plain_tensor(Partial, "whole")
    _compat.before_taking_data(_give_memory)
    _compat.patches.EXPORTING.install(lambda stock: functools.partial(_export, stock))
