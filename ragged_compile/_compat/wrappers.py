"""What a tensor subclass with no memory of its own needs from Dynamo, the dispatcher and C++."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile._compat import patches
from ragged_compile._compat.features import PARTIAL
from ragged_compile._compat.substitutes import is_our_compile

with PARTIAL.needs():
    from torch._C import (
        DisableTorchFunction,
        DisableTorchFunctionSubclass,
        DispatchKey,
        DispatchKeySet,
        _EnableTorchFunction,
        _ForceDispatchKeyGuard,
        _set_throw_on_mutable_data_ptr,
        _swap_tensor_impl,
    )
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import AttrSource
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch._guards import CompileContext
    from torch.utils._mode_utils import no_dispatch
    from torch.utils._python_dispatch import _disable_current_modes

# Only CUDA builds can set the error's text, and only those after 2.11 can lift it again.
_lift_refusal = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)
_set_refusal = _lift_refusal and getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_library = torch.library.Library("aten", "IMPL")


def without_subclass_overrides() -> contextlib.AbstractContextManager[Any]:
    return DisableTorchFunctionSubclass()


def memoryless(kind: type, like: Tensor, refusal: str) -> Any:
    """Makes a tensor of the class `kind`, with the sizes and strides of `like` but no memory.

    C++ that reaches for its memory raises an error, whose text is `refusal` in the builds of torch that let us choose.
    """
    if like.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(like.is_inference()):
            return memoryless(kind, like, refusal)
    settings: Any = {"dtype": like.dtype, "device": like.device}
    wrapper: Any = Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), like.storage_offset(), **settings)
    with DisableTorchFunctionSubclass():
        if _set_refusal:
            _set_refusal(wrapper.untyped_storage()._cdata, refusal)
        else:
            _set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def give_memory(wrapper: Tensor, source: Tensor) -> None:
    """Points a memoryless wrapper at the memory of `source`, where C++ finds it from here on."""
    with DisableTorchFunctionSubclass(), no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        if _lift_refusal:
            _lift_refusal(wrapper.untyped_storage()._cdata)
        wrapper.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def swap_tensors(first: Tensor, second: Tensor) -> bool:
    """Swaps two tensors as `torch.utils.swap_tensors` does, even if autograd or a view holds either.

    Each keeps its attributes. Returns False if the swap fails, as it does on a tensor that a profiler has seen.
    """
    try:
        _swap_tensor_impl(first, second)
    except RuntimeError:
        return False
    first.__class__, second.__class__ = second.__class__, first.__class__
    return True


def without_dispatch() -> contextlib.AbstractContextManager[Any]:
    """Has ops take a subclass for a plain tensor, so it must have memory."""
    return no_dispatch()


@contextlib.contextmanager
def as_plain_tensors(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Changes each tensor's class to `Tensor` until the block ends."""
    kinds = [type(tensor) for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.__class__ = Tensor
        yield
    finally:
        for tensor, kind in reversed(list(zip(tensors, kinds, strict=True))):
            tensor.__class__ = kind


def takes_input(x: Tensor) -> None:
    """Does nothing. Its node keeps an input in Dynamo's graph, so our backend hears of it even if no op reads it."""


def trace_as_plain_tensor(kind: type, plain_attribute: str) -> None:
    """Has Dynamo trace a tensor of the class `kind` as a plain one for our backend, but guard on its type.

    Any other backend is given the tensor's `plain_attribute` in its place.
    """

    def wrap(builder: Any, tensor: Tensor) -> Any:
        if not is_our_compile(builder.tx):
            builder.install_guards(GuardBuilder.TYPE_MATCH)
            plain = getattr(tensor, plain_attribute)
            return type(builder)(builder.tx, AttrSource(builder.source, plain_attribute))(plain)
        with as_plain_tensors([tensor]):
            variable = builder.wrap_tensor(tensor)
        node = variable.as_proxy().node
        node.graph.call_function(takes_input, (node,))
        return variable

    for trace_numpy in (False, True):
        patches.TENSOR_TYPES.target()(trace_numpy)[kind] = wrap


def is_dynamo_at_work() -> bool:
    """Tells whether Dynamo is compiling in this thread."""
    return CompileContext.try_get() is not None


@functools.cache
def _keys_of_a_new_thread() -> tuple[Any, Any]:
    """Returns the dispatch keys that a new thread includes, and those that it excludes."""
    autocasts = (DispatchKeySet(key) for name, key in DispatchKey.__members__.items() if name.startswith("Autocast"))
    included = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
    return included, functools.reduce(lambda first, second: first | second, autocasts)


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


@contextlib.contextmanager
def ordinary_dispatch(with_overrides: bool = False) -> Iterator[None]:
    """Runs ops as a new thread would, even inside `__torch_dispatch__`, where autograd and autocast are bypassed."""
    with (
        _disable_current_modes(),
        temporarily_clear_interpreter_stack(),
        _without_function_modes(),
        torch.inference_mode(False),
        _ForceDispatchKeyGuard(*_keys_of_a_new_thread()),
        _EnableTorchFunction() if with_overrides else DisableTorchFunction(),
    ):
        yield


def decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op that only calls others, as autograd would outside inference mode. Others give NotImplemented."""
    if not _only_calls_others(op):
        return NotImplemented
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def _only_calls_others(op: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not any(map(has_kernel, own))


def before_taking_data(prepare: Callable[[Tensor], None]) -> None:
    """Has `prepare(y)` called before each `x.data = y`.

    That assignment takes the memory of `y` and tells a subclass nothing. But it first asks the op that is hooked here.
    """

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        prepare(source)
        with DisableTorchFunction():
            return patches.TAKING_DATA.target().default.decompose(target, source)

    _library.impl(patches.TAKING_DATA.names[0], is_compatible, "PythonTLSSnapshot")


def is_weight(tensor: Tensor) -> bool:
    """Tells whether a tensor is a parameter, or a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)
