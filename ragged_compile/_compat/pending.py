"""Tensors that have no values yet, and the ends of the calls that owe them."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext

from ragged_compile._compat import patches
from ragged_compile._compat.frames import is_compile_wrapper
from ragged_compile._compat.substitutes import is_our_compile

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
_library = torch.library.Library("aten", "IMPL")
_UNDECLARED_WRITES = "aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"


def memoryless(kind: type, shape: list[int], stride: list[int], dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(kind, shape, stride, dtype=dtype, device=device)


def swap_tensors(first: Tensor, second: Tensor) -> bool:
    """As `torch.utils.swap_tensors`, but each keeps its attributes. It fails on one that a profiler has seen."""
    try:
        torch._C._swap_tensor_impl(first, second)
    except RuntimeError:
        return False
    first.__class__, second.__class__ = second.__class__, first.__class__
    return True


@contextlib.contextmanager
def as_plain_tensors(tensors: Sequence[Tensor]) -> Iterator[None]:
    kinds = [type(tensor) for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.__class__ = Tensor
        yield
    finally:
        for tensor, kind in zip(tensors, kinds, strict=True):
            tensor.__class__ = kind


def trace_as_plain_tensor(kind: type, make_plain: Callable[[Any], Any]) -> None:
    """For our backend, Dynamo takes a `kind` as a plain tensor, but guards on its type. Others get it made plain."""

    def wrap(builder: Any, tensor: Tensor) -> Any:
        if not is_our_compile(builder.tx):
            make_plain(tensor)
        with as_plain_tensors([tensor]):
            return builder.wrap_tensor(tensor)

    for trace_numpy in (False, True):
        patches.TENSOR_TYPES.target()(trace_numpy)[kind] = wrap


def is_dynamo_at_work() -> bool:
    """In this thread."""
    return CompileContext.try_get() is not None


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    schema = getattr(op, "_schema", None)
    if schema is None or not (schema.is_mutable or schema.name in _UNDECLARED_WRITES):
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in schema.arguments if each.is_write or each.name.startswith("running_")]
    return [x for x in torch.utils._pytree.tree_leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]


def at_end_of_call(finish: Callable[[list[Any], Any, int], None]) -> None:
    """When the innermost torch.compile call ends, `finish` gets its result in a list, its arguments, and the number
    of other references to the result. The list is empty if it raised, and on torch 2.11 holds None.
    """
    frame: Any = sys._getframe()
    while not is_compile_wrapper(frame):
        frame = frame.f_back
    frames, handled = [frame], sys.exception()

    def cleanup() -> None:
        names = frames.pop().f_locals
        arguments, box = (names["args"], names["kwargs"]), [names.get("result")] if sys.exception() is handled else []
        finish(box, arguments, 1 + isinstance(names, dict))  # the variable, and its copy in `f_locals`

    frame.f_locals["cleanups"].insert(0, cleanup)


def dispatch_state() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Gives contexts that bring back this moment's. `torch.tensor` reads its elements with autograd switched off."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    return lambda: torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def before_taking_data(prepare: Callable[[Tensor], None]) -> None:
    """`x.data = subclass` takes its memory, and tells the subclass nothing. But it first asks this op."""

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        prepare(source)
        return patches.TAKING_DATA.target().default.decompose(target, source)

    _library.impl(patches.TAKING_DATA.names[0], is_compatible, "PythonTLSSnapshot")
