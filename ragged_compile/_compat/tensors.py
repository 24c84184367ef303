"""The private names of torch's operators, tensors and symbolic sizes."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

aten = torch.ops.aten
OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled
INFERENCE_MODE_SWITCHES = (
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
UNSAFE_VIEW = aten._unsafe_view.default
SAFE_SOFTMAX = aten._safe_softmax  # It gives zeros, not NaN, where every score is -inf.
TO_COPY = aten._to_copy.default
INT_MM = aten._int_mm.default
OUT_DTYPE = torch.ops.higher_order.out_dtype  # `out_dtype(op, dtype, *operands)` runs an op with a wider result.
# Each of these multiplies the rows of its first argument by quantised weights.
PACKED_PRODUCTS = "aten::_weight_int4pack_mm", "aten::_weight_int4pack_mm_for_cpu", "aten::_weight_int8pack_mm"
GROUPED_MM = "aten::_grouped_mm"
FUSED_ATTENTION = torch._native_multi_head_attention
FUSED_ENCODER_LAYER = torch._transformer_encoder_layer_fwd
ALIGNMENT_TEST = torch._nested_tensor_from_mask_left_aligned
# These functions of sizes take no branch, so they can be traced.
_TRACEABLE = ("FloorDiv", "CleanDiv", "Mod", "PythonMod", "Max", "Min")
_VERSION = operator.attrgetter("_version")
_ALIASES = "ragged_aliases"
cpu_flash_attention = aten._scaled_dot_product_flash_attention_for_cpu.default


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def overloads_of(op: Any) -> list[Any]:
    """Returns the overloads of a `torch.library.custom_op` or of anything under `torch.ops`. Others have none."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def expression(value: Any) -> Any:
    """Returns a size or a scalar as a Python number, or as a sympy expression if it can vary. It adds no guard."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    expr = value.node.expr
    if aliases := vars(value.node.shape_env).get(_ALIASES):
        expr = expr.xreplace(aliases)
    if expr.free_symbols:
        return _divided_out(expr)
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](expr)


def write_as(size: torch.SymInt, simpler: int | torch.SymInt) -> None:
    """Has `expression` give `simpler` for `size`. Dynamo guards on their equality, but can't always solve it."""
    if size == simpler:
        vars(size.node.shape_env).setdefault(_ALIASES, {})[size.node.expr] = sympy.sympify(expression(simpler))


@functools.lru_cache(maxsize=4096)
def _divided_out(expr: sympy.Expr) -> Any:
    """Cancels exact divisions, since a reshape's -1 leaves sizes such as `s**2 // s`."""

    def divide(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
        exact = sympy.cancel(dividend / divisor)
        return exact if exact.as_numer_denom()[1] == 1 else FloorDiv(dividend, divisor)

    simpler = expr.replace(FloorDiv, divide) if expr.has(FloorDiv) else expr
    return simpler if simpler.free_symbols else expr


def size_hint(size: int | torch.SymInt | torch.SymFloat) -> int:
    """Returns the size that the example inputs had, or 0 if it depends on a tensor's values."""
    return size if isinstance(size, int) else size.node.hint or 0


def is_contiguous(fake: Tensor) -> bool:
    """Tells whether a fake tensor is known to be contiguous, without adding a guard."""
    return torch._prims_common.is_contiguous_or_false(fake)


def version_of(tensor: Tensor) -> int:
    """Returns a counter that rises with each write in place that autograd sees. It is 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:  # An inference tensor has no version.
        return list(map(version_of, tensors))


def inner_tensors(wrapper: Any) -> dict[str, Tensor]:
    """Returns the tensors that a tensor subclass is made of, by attribute."""
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def storage_id(tensor: Tensor) -> int:
    """Returns a number that is equal for tensors which share a storage."""
    return tensor.untyped_storage()._cdata


def build_expression(expr: sympy.Expr, symbols: Mapping[sympy.Symbol, fx.Node], graph: fx.Graph) -> fx.Node:
    """Inserts nodes that compute `expr`."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(symbols[symbol], tracer) for symbol in expr.free_symbols}
    if all(type(part).__name__ in _TRACEABLE for part in expr.atoms(sympy.Function)):
        return sympy_interp(PythonReferenceAnalysis, proxies, expr).node

    order = list(proxies)
    return graph.call_function(evaluate_size, (size_source(expr, order), *(symbols[symbol] for symbol in order)))


def size_source(expr: sympy.Expr, symbols: Sequence[sympy.Symbol]) -> str:
    """Returns the source of a lambda that computes `expr` from these symbols."""
    return f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expr)}"


@functools.cache
def _size_function(source: str) -> Any:
    return eval(source, {"math": math, "torch": torch})


def evaluate_size(source: str, *sizes: Any) -> Any:
    """Calls a lambda from `size_source`. Unlike nodes of a graph, it can branch."""
    return _size_function(source)(*sizes)


@contextlib.contextmanager
def without_guards(mode: FakeTensorMode) -> Iterator[None]:
    """Runs the block's ops on fake tensors, and keeps them from adding guards on sizes."""
    assert mode.shape_env is not None
    with mode, mode.shape_env.suppress_guards(), mode.shape_env.ignore_fresh_unbacked_symbols():  # noqa: SIM117
        with enable_python_dispatcher():  # On torch 2.11, C++ composites such as matmul reject symbolic sizes.
            yield


def borrow_memory(tensor: Tensor) -> Tensor:
    """Returns a view of a tensor's memory that doesn't keep it allocated."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, with_gelu: bool) -> Tensor:
    activation: Any = ("gelu", [], "none") if with_gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, *activation)


def is_sized_by_values(fake: Tensor) -> bool:
    """Tells whether one of a fake tensor's sizes depends on a tensor's values."""
    return any(isinstance(size, torch.SymInt) and free_unbacked_symbols(size.node.expr) for size in fake.shape)


def guards_on(mode: FakeTensorMode, symbols: set[Any]) -> list[Any]:
    """Returns the conditions that the trace has so far put on these size symbols alone."""
    assert mode.shape_env is not None
    return [guard.expr for guard in mode.shape_env.guards if guard.expr.free_symbols <= symbols]
