"""Support for the products that bitsandbytes, optimum-quanto and torchao call, which the passes can't see into.

Each takes one row at a time. bitsandbytes' 8-bit product is left out, since it picks outliers over the whole batch.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.integrations.targets import is_a
from ragged_compile.ops.define import define
from ragged_compile.passes import rules

_PRODUCTS = "bitsandbytes::gemm_4bit", "bitsandbytes::gemv_4bit", "quanto::qbytes_mm", *_compat.PACKED_PRODUCTS
_PEFT = "peft.utils.integrations"
SETTLING = Remark(
    Reason.COMPILING, "bitsandbytes casts its layers' biases in their first call, so this one ran eagerly"
)


def _product(A: Tensor, packed: Tensor, scales: Tensor, shape: list[int], block: int, kind: str, dtype: Any) -> Tensor:
    return torch.ops.bitsandbytes.gemm_4bit.default(A, packed, shape, scales, block, kind)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    shape, block, kind, dtype = ctx.settings
    weight = torch.ops.bitsandbytes.dequantize_4bit.default(*ctx.saved_tensors, block, kind, shape, dtype)
    return gradient @ weight.to(gradient.dtype), *[None] * 6


# Like the library's own `autograd.Function`, which would break the graph, it saves only the 4-bit weight.
_linear_4bit = define(
    "linear_4bit(Tensor A, Tensor packed, Tensor scales, int[] shape, int block, str kind, ScalarType dtype) -> Tensor",
    _product,
    lambda A, packed, scales, shape, *settings: A.new_empty(*A.shape[:-1], shape[0]),
)
torch.library.register_autograd(_linear_4bit, _backward, setup_context=_save)


def _matmul_4bit(A: Tensor, B: Tensor, quant_state: Any, out: Any = None, bias: Any = None) -> Tensor:
    """Takes the place of `bitsandbytes.matmul_4bit` in a trace, and leaves all but a usual training call to that."""
    library, state = sys.modules["bitsandbytes"], quant_state
    is_usual = out is None and not getattr(state, "packing_format_for_cpu", False) and A.shape[-1] == state.shape[1]
    if not (is_usual and torch.is_grad_enabled() and A.requires_grad):
        return library.matmul_4bit(A, B, state, out, bias)
    scales = state.absmax
    if state.nested:
        scales = (library.functional.dequantize_blockwise(scales, state.state2) + state.offset).float()
    result = _linear_4bit(A, B.view(-1, 1), scales, list(state.shape), state.blocksize, state.quant_type, state.dtype)
    return result if bias is None else result + bias


def _weight_of(module: nn.Module) -> Tensor:
    """Takes the place of PEFT's `dequantize_module_weight`, whose test of the weight's type breaks DoRA's graph."""
    if not hasattr(module, "W_q") and type(module.weight) is nn.Parameter:
        return module.weight
    return sys.modules[_PEFT].dequantize_module_weight(module)


def unsettled_layers(models: Sequence[nn.Module]) -> set[int]:
    """Returns the ids of the 4-bit layers that have yet to cast their bias in place, which Dynamo can't trace."""
    layers: list[Any] = [
        part for model in models for part in model.modules() if is_a(part, "bitsandbytes", "Linear4bit")
    ]
    return {id(layer) for layer in layers if layer.bias is not None and layer.bias.dtype != layer.compute_dtype}


def _declare(op: Any) -> None:
    rules.RULES.setdefault(op, rules.declared([_compat.schema(op).arguments[0].name], 1))
    rules.PROPERTIES[op.overloadpacket] = rules.Op.MATMUL


@functools.cache
def _substitute(original: Callable[..., Tensor], ours: Callable[..., Tensor]) -> None:
    if _compat.is_from(original, "bitsandbytes", "peft"):  # A user's patch is traced as it is.
        _compat.substitute_method(original, ours)


def notice_quantizers() -> None:
    """Teaches Dynamo and the passes the products of whichever of these libraries have been imported."""
    for namespace, name in (product.split("::") for product in _PRODUCTS):
        if op := getattr(getattr(torch.ops, namespace), name, None):
            _declare(op.default)
    if (library := sys.modules.get("bitsandbytes")) and hasattr(torch.ops.bitsandbytes, "gemm_4bit"):
        _declare(_linear_4bit)
        _substitute(library.matmul_4bit, _matmul_4bit)
    if dequantize := getattr(sys.modules.get(_PEFT), "dequantize_module_weight", None):
        _substitute(dequantize, _weight_of)
