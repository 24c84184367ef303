"""Translates a piece into a `RowProgram`.

    layer_norm(linear(x, w, b) + x, ...)   ->   PRODUCT, ADD, NORMALIZE, MULTIPLY_ADD

Values are held in fp32, and rounded to bf16 wherever eager's would be.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.kernels.cpu.instructions import TYPES, RowProgram
from ragged_compile.passes.graph.nodes import operand
from ragged_compile.passes.native.assembler import TOKENS, Assembler, BufferView, Unsupported, require
from ragged_compile.passes.native.spellings import ARITHMETIC, MOVES, PRODUCTS
from ragged_compile.program import Spec

_FLOATS = (torch.float32, torch.bfloat16)


def spec_of(node: fx.Node) -> Spec | None:
    """Returns the node's `Spec`. The views into and out of a mixer have none, so it is derived for them."""
    if node.meta.get("spec") or "row_set" not in node.meta or node.target not in MOVES:
        return node.meta.get("spec")
    if not (source := spec_of(operand(node))):
        return None
    sizes = node.target(torch.empty(source.sizes(TOKENS), device="meta"), *node.args[1:]).shape  # type: ignore[operator]
    dim = next(dim for dim, size in enumerate(sizes) if size % TOKENS == 0)
    per_token = tuple(size // TOKENS if at == dim else size for at, size in enumerate(sizes))
    return Spec(per_token, dim, source.dtype, source.device)


def _cast(new: Assembler, x: BufferView, dtype: torch.dtype) -> BufferView:
    """Notes a narrowing cast as owed, to be made when the value is read. A widening one changes no value."""
    if x.owed not in (None, dtype):
        x = new.floats(x)
    narrows = dtype.itemsize < x.buffer.dtype.itemsize
    return x._replace(owed=dtype) if narrows else x


def _translated(new: Assembler, node: fx.Node, values: Mapping[fx.Node, Any]) -> BufferView:
    """Adds the instructions for one node, given the `values` of its operands, and returns its result."""
    spec, op = spec_of(node), node.target
    if spec is None or not set(node.kwargs).isdisjoint(("self", "input", "other", "tensors")):
        raise Unsupported
    args: Any = fx.map_arg(node.args, values.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
    if op is _compat.INT_MM:  # The kernel turns its sums into floats at once.
        require(all(user.target is aten.to.dtype and user.args[1] in _FLOATS for user in node.users))
        require(getattr(spec_of(operand(node)), "dtype", None) == torch.int8)
        return PRODUCTS[op](torch.int8, new, *args)
    require(spec.dtype in TYPES)
    if op is aten.to.dtype:
        result = _cast(new, args[0], spec.dtype)
    elif op in MOVES:
        result = MOVES[op](new, *args, **kwargs)
    else:
        require(spec.dtype in _FLOATS and (op in PRODUCTS or op in ARITHMETIC))
        if op in PRODUCTS:
            result = PRODUCTS[op](spec.dtype, new, *args, **kwargs)
        else:
            result = ARITHMETIC[op](new, *args, **kwargs)
        result = new.rounded(result) if spec.dtype == torch.bfloat16 else result
    require(list(result.view.shape) == spec.sizes(TOKENS) and 0 not in spec.shape)
    require(spec.token_dim is None or spec.shape[spec.token_dim] == 1)
    return result


def is_translatable(node: fx.Node) -> bool:
    """Returns whether the C++ kernels can run the node, by translating it alone."""
    specs = {source: spec_of(source) for source in node.all_input_nodes}
    if node.target is aten.to.dtype and operand(node).target is _compat.INT_MM:
        return is_translatable(operand(node))
    new = Assembler()
    try:
        require(all(specs.values()))
        _translated(new, node, {source: new.input(spec) for source, spec in specs.items() if spec})
    except Unsupported:
        return False
    return True


def translate(piece: fx.Graph, results: tuple[fx.Node, ...]) -> RowProgram | None:
    """Returns the program that computes the piece's `results`, or None if the C++ kernels can't run the piece."""
    new, values = Assembler(), {}
    try:
        for node in piece.nodes:
            if node.op == "placeholder":
                values[node] = new.input(node.meta["spec"])
            elif node.op == "call_function":
                values[node] = _translated(new, node, values)
        return new.finish([(values[node], getattr(spec_of(node), "dtype", torch.bool)) for node in results])
    except Unsupported:
        return None
