"""Removes nodes that change nothing, and merges equal ones, so that layers share masks and tables.

    k = cat([empty, k[:, :]], -2).contiguous()   ->   k

The graph is free of mutation at this point, so a copy matters in only two cases. It may keep an output, or a value that
is written to an input, from sharing memory. Or a later op may rely on its layout.
"""

from typing import Any

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    has_effects,
    is_foreign,
    is_random,
    is_tensor,
    operand,
    outputs,
    packet,
    remove_dead_nodes,
    replace,
    shape,
    value,
)
from ragged_compile.passes.lower.memory_order import sees_layout
from ragged_compile.passes.rules import Op, is_a


def _drop_empty_parts(node: fx.Node) -> None:
    """Removes the empty operands of a `cat`. A fresh KV cache, for one, concatenates onto `torch.tensor([])`."""
    parts: Any = node.args[0]
    kept = [part for part in parts if 0 not in shape(part)]
    if kept and all(value(part).dtype == value(node).dtype for part in kept):
        node.update_arg(0, kept)


def _unchanged_operand(node: fx.Node) -> fx.Node | None:
    """Returns the operand of a view or a copy if the result equals it, and otherwise None."""
    if packet(node) is aten.cat:
        parts: Any = node.args[0]
        return parts[0] if len(parts) == 1 else None
    if packet(node) is aten.permute and list(argument(node, "dims")) != list(range(len(shape(node)))):
        return None
    if packet(node) is aten.pad and any(node.args[1]):  # type: ignore[arg-type]
        return None
    return operand(node) if shape(node) == shape(operand(node)) else None


def _is_seen(node: fx.Node) -> bool:
    """Returns whether a user of the node, directly or through views, may depend on how it lies in memory."""
    return any(sees_layout(user) or (is_a(user, Op.VIEW | Op.COPY) and _is_seen(user)) for user in node.users)


def _identity(node: fx.Node) -> Any:
    """Returns a key that is equal for nodes that call the same op on the same arguments."""
    # `repr` tells 1 from 1.0 and True, and 0.0 from -0.0.
    leaves = fx.node.map_aggregate((node.args, node.kwargs), lambda a: a if isinstance(a, fx.Node) else repr(a))
    return node.target, repr(leaves), tuple(node.all_input_nodes)


def _fold_scalar_constant(node: fx.Node, build: Builder) -> fx.Node:
    """Rewrites `torch.tensor(0.0)` as `full([], 0.0)`, whose value the mask reader can see."""
    constant = getattr(build.graph.owning_module, str(operand(node).target), None)
    constant = getattr(constant, "constant", constant)  # A fake tensor keeps a small literal's value there.
    if type(constant) is not torch.Tensor or constant.ndim:
        return node
    build.before(node)
    folded = build.call(aten.full.default, [], constant.item(), dtype=constant.dtype, device=constant.device)
    replace(node, folded)
    return folded


def simplify(build: Builder, trains: bool) -> None:
    graph = build.graph
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = [operand(node, 1) for node in writes]
    overwritten = {_compat.storage_id(value(operand(node))) for node in writes}
    handed_out = {_compat.storage_id(value(node)) for node in outputs(graph) + written if is_tensor(node)}
    seen: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or has_effects(node) or is_random(node):
            continue
        results = [leaf for leaf in _compat.tree_leaves(value(node)) if isinstance(leaf, torch.Tensor)]
        escapes = any(_compat.storage_id(result) in handed_out for result in results)
        if node.target is aten.lift_fresh_copy.default:
            node = _fold_scalar_constant(node, build)
        if packet(node) is aten.reshape and packet(operand(node)) is aten.reshape and not escapes:
            node.update_arg(0, operand(node).args[0])
        if packet(node) is aten.cat:
            _drop_empty_parts(node)
        same = _unchanged_operand(node) if is_a(node, Op.VIEW | Op.COPY) else None
        if trains and same is not None and is_a(node, Op.COPY):  # A backward may need what is overwritten.
            same = None if packet(node) is aten.detach or _compat.storage_id(value(same)) in overwritten else same
        if same is not None and not (is_a(node, Op.COPY) and (escapes or _is_seen(node))):
            replace(node, same)
        elif same is not None and packet(node) is aten.cat:
            replace(node, build.before(node).call(aten.clone.default, same, memory_format=torch.contiguous_format))
        elif not escapes and not is_foreign(node) and seen.setdefault(_identity(node), node) is not node:
            replace(node, seen[_identity(node)])
    remove_dead_nodes(graph)
