"""Fuses a model's head with its loss, where only that loss reads the logits.

    cross_entropy(linear(x, w).float(), y)   ->   chunked_loss(x, w, [float], y)

The fused op works on a chunk of rows at a time, so the logits are never held whole.
"""

import math
from typing import Any

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.chunked_loss import chunked_loss
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import argument, operand, provenance, remove_dead_nodes, replace

_FEWEST_CLASSES = 1024  # With fewer classes, the logits are no larger than other activations.


def _has_only(node: fx.Node, classes: int) -> bool:
    """Returns whether the node has one row of `classes` values for each token, in whatever shape."""
    spec = node.meta.get("spec")
    if spec is None:
        return True
    has_token_axis = spec.token_dim is not None and spec.shape[spec.token_dim] == 1
    return has_token_axis and max(spec.shape) == math.prod(spec.shape) == classes


def _head_of(loss: fx.Node) -> tuple[fx.Node, list[tuple[Any, ...]]] | None:
    """Returns the linear layer whose logits only this loss reads, and the pointwise ops between the two, or None."""
    node, between, classes = operand(loss), list[tuple[Any, ...]](), operand(loss).meta["spec"].shape[1]
    while len(node.users) == 1 and node.meta.get("row_set") == loss.meta["row_set"] and _has_only(node, classes):
        if node.target is aten.linear.default:
            is_shared = all(source.meta["spec"].token_dim is None for source in node.all_input_nodes[1:])
            fits = is_shared and classes >= _FEWEST_CLASSES and node.meta["spec"].shape[-1] == classes
            return (node, between[::-1]) if fits else None
        if node.all_input_nodes != [*node.args[:1]] or node.kwargs:
            break
        if node.target not in (aten.reshape.default, aten.permute.default):
            is_pointwise = "origin" in node.meta and rules.rule_of(node.meta["origin"]) is rules.pointwise
            takes_other_nodes = any(isinstance(x, fx.Node) for x in node.args[1:])
            if not is_pointwise or node.target is aten.expand.default or takes_other_nodes:
                break
            between.append((node.target, *node.args[1:]))
        node = operand(node)
    return None


def chunk_losses(graph: fx.Graph) -> None:
    for loss in graph.find_nodes(op="call_function", target=aten.cross_entropy_loss.default):
        if "row_set" not in loss.meta or not (found := _head_of(loss)):
            continue
        head, between = found
        weight = operand(head, 1)
        weight = operand(weight) if weight.target is aten.to.dtype else weight
        settings = (argument(loss, name) for name in ("weight", "ignore_index", "label_smoothing"))
        args = head.args[0], weight, argument(head, "bias"), between, loss.args[1], *settings
        with graph.inserting_before(loss):
            own = graph.call_function(chunked_loss, args)
        own.meta.update(provenance(loss), spec=loss.meta["spec"])
        replace(loss, own)
        remove_dead_nodes(graph)
