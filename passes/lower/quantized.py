"""Opens up quantised weights, such as torchao's, so that the passes see plain ops on plain tensors.

    linear(x, w)   ->   _int_mm(round(x / amax(x)).to(int8), w.qdata.t()).float() * scales

Whether that packs then follows from the usual rules: a scale for each token does, and one for the whole batch doesn't.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.core.remarks import Reason, Refusal
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    arguments,
    is_tensor,
    operand,
    packet,
    remove_dead_nodes,
    replace,
    shape,
    source_line,
    value,
)

_COMPOSITES = ("choose_qparams_affine", "quantize_affine", "dequantize_affine")


def is_quantized(item: object) -> bool:
    """Tells whether a tensor is a wrapper around plain ones, some of which hold its values in a byte or less each."""
    if not (isinstance(item, Tensor) and hasattr(item, "__tensor_flatten__")):
        return False
    home = type(item).__module__.partition(".")[0]
    parts = () if home in ("torch", "ragged_compile") else (getattr(item, x) for x in _compat.inner_tensors(item))
    return home == "torchao" or any(part.element_size() == 1 for part in parts)


def is_raw_storage(item: Tensor) -> bool:
    """Tells whether a parameter's class only labels a block of bytes, as bitsandbytes' does, and changes no op."""
    is_ordinary = type(item).__torch_dispatch__ is Tensor.__torch_dispatch__
    return isinstance(item, torch.nn.Parameter) and item.dtype == torch.uint8 and is_ordinary


def expose_parts(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Makes Dynamo pass the tensors inside each quantised input as inputs too, and returns them.

    They are what the library's own code reads.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    wrappers = [(node, item) for node, item in zip(placeholders, inputs, strict=True) if is_quantized(item)]
    parts = [
        _compat.pass_attribute(node, item, name) for node, item in wrappers for name in _compat.inner_tensors(item)
    ]
    if parts:
        module.recompile()
    return parts


def composites_for(inputs: Sequence[Any]) -> list[Any]:
    """Returns torchao's composite ops, which the lowering traces through, if any input is one of its tensors."""
    has_torchaos = any(type(item).__module__.startswith("torchao.") for item in inputs)
    return [getattr(torch.ops.torchao, name).default for name in _COMPOSITES] if has_torchaos else []


def refuse_closed_weights(graph: fx.Graph) -> None:
    """Refuses the graph if an op still takes a quantised tensor itself, rather than the tensors inside it."""
    for node in graph.find_nodes(op="placeholder"):
        for user in node.users if is_quantized(value(node)) else ():
            detail = f"{packet(user)} takes a {type(value(node)).__name__}, which can't be seen into"
            raise Refusal(Reason.UNSUPPORTED_GRAPH, detail, source_line(user))


def has_quantized_weights(graph: fx.Graph) -> bool:
    """Returns whether any of the model's weights has a type that quantised weights are stored in.

    Such weights can't be frozen: a write to torchao's tensor, as by `load_state_dict`, leaves no mark on the tensors
    inside it.
    """
    state = (value(node) for node in graph.find_nodes(op="placeholder") if node.meta["is_state"] and is_tensor(node))
    dtypes = (tensor.dtype for tensor in state if tensor.ndim > 1)
    return any(dtype == torch.int32 or (dtype.itemsize == 1 and dtype != torch.bool) for dtype in dtypes)


def _is_zero(node: Any) -> bool:
    while isinstance(node, fx.Node) and node.target in (aten.to.dtype, aten.reshape.default):
        node = node.args[0]
    return isinstance(node, fx.Node) and node.target is aten.full.default and bool(node.args[1] == 0)


def _without_zeros(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites `maximum` or `minimum` with a tensor of zeros as `clamp`, and drops zeros added to a rounded value.

    A symmetric scale is found with such tensors, which would otherwise be made padded and then gathered.
    """
    x = node.args[0]
    if not (isinstance(x, fx.Node) and _is_zero(node.args[1]) and value(x).is_floating_point()):
        return None
    if (shape(x), value(x).dtype) != (shape(node), value(node).dtype):
        return None
    if node.target is aten.add.Tensor:
        return x if x.target is aten.round.default and all(user.op != "output" for user in node.users) else None
    return build.respell(node, aten.clamp.default, x, *((0,) if packet(node) is aten.maximum else (None, 0)))


def _operands(node: Any, op: Any, *rest: Any) -> Any:
    """Returns `x` if the node is `op(x, *rest)`, and None if it is anything else."""
    is_it = isinstance(node, fx.Node) and node.target is op and node.args[1:] == rest and not node.kwargs
    return node.args[0] if is_it else None


def _signed_product(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites `_int_mm(x + 128, w) - 128 * w.sum(0)` as `_int_mm(x, w)`.

    The shifted form is how torchao writes it for VNNI, but the C++ kernels do that shift themselves.
    """
    product, total = node.args[0], _operands(node.args[1], aten.mul.Tensor, 128)
    is_product = getattr(product, "target", None) is _compat.INT_MM
    if not is_product or getattr(total, "target", None) is not aten.sum.dim_IntList:
        return None
    assert isinstance(product, fx.Node)
    shifted = _operands(product.args[0], aten.to.dtype, torch.uint8)
    x = _operands(_operands(shifted, aten.add.Tensor, 128), aten.to.dtype, torch.int32)
    sums_weight = total.args[0] is product.args[1] and list(argument(total, "dim") or ()) == [0]
    fits = x and value(x).dtype == torch.int8 and value(total).dtype == value(node).dtype and not node.kwargs
    return build.respell(node, _compat.INT_MM, x, operand(product, 1)) if fits and sums_weight else None


def _integer_product(node: fx.Node, build: Builder) -> fx.Node | None:
    """Rewrites `out_dtype(mm, int32, x, w)`, which is torchao's int8 product on a GPU, as `_int_mm(x, w)`."""
    op, dtype, *operands = arguments(node)
    if op is not aten.mm.default or dtype != torch.int32 or any(value(x).dtype != torch.int8 for x in operands):
        return None
    if all(isinstance(size, int) and size % 8 == 0 for size in shape(operands[1])):
        return build.respell(node, _compat.INT_MM, *operands)
    # CUDA's kernel refuses other sizes, such as a classifier's two labels. Doubles hold these sums exactly.
    return build.cast(build.call(op, *(build.cast(x, torch.float64) for x in operands)), dtype)


_REWRITES = {aten.sub.Tensor: _signed_product}
_REWRITES |= dict.fromkeys((aten.add.Tensor, aten.maximum.default, aten.minimum.default), _without_zeros)


def simplify_quantization(build: Builder) -> None:
    """Removes needless work from torchao's int8 matrix products, if the graph has any."""
    for node in build.graph.find_nodes(op="call_function", target=_compat.OUT_DTYPE):
        if product := _integer_product(node, build.before(node)):
            replace(node, product)
    if not build.graph.find_nodes(op="call_function", target=_compat.INT_MM):
        return
    for node in list(build.graph.nodes):
        if node.target in _REWRITES and (simpler := _REWRITES[node.target](node, build.before(node))):
            replace(node, simpler)
    remove_dead_nodes(build.graph)
