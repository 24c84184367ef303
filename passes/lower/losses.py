"""Splits a classification loss into a per-token op and a sum, so that the logits needn't be unpacked for it.

cross_entropy(x, y)   ->   cross_entropy(x, y, reduction="none").sum() / (y != ignore_index).sum()
"""

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.passes.graph.nodes import Builder, argument, operand, replace, shape, value
from ragged_compile.passes.rules import Op, is_a

UNREDUCED, _MEAN = 0, 1


def _total_weight(node: fx.Node, build: Builder) -> fx.Node:
    target, weight, call = operand(node, 1), argument(node, "weight"), build.call
    labelled = call(aten.ne.Scalar, target, argument(node, "ignore_index"))
    if weight is None:
        return call(aten.sum.default, labelled)
    weights = call(aten.index.Tensor, weight, [call(aten.where.ScalarOther, labelled, target, 0)])
    return call(aten.sum.default, call(aten.mul.Tensor, weights, labelled))


def _match_sizes(node: fx.Node, build: Builder) -> None:
    """Flattened labels keep size symbols of their own, in which the scores' tokens can't be found."""
    scores, target = shape(operand(node)), operand(node, 1)
    sizes = scores[:1] + scores[2:]
    if len(shape(target)) == len(sizes) < len(scores) and build.can_compute(*sizes):
        node.update_arg(1, build.before(node).reshape(target, sizes))


def separate_reductions(build: Builder) -> None:
    for node in [node for node in build.graph.nodes if is_a(node, Op.LOSS)]:
        _match_sizes(node, build)
        target, reduction = operand(node, 1), argument(node, "reduction")
        settings = [argument(node, name) for name in ("ignore_index", "label_smoothing")]
        by_class = value(target).dtype == torch.int64 and value(target).ndim
        if reduction == UNREDUCED or not by_class or any(isinstance(setting, fx.Node) for setting in settings):
            continue
        given = (setting for setting in settings if setting is not None)
        each = build.before(node).call(node.target, operand(node), target, argument(node, "weight"), UNREDUCED, *given)
        total = build.call(aten.sum.default, each, dtype=torch.promote_types(value(node).dtype, torch.float32))
        total = build.call(aten.div.Tensor, total, _total_weight(node, build)) if reduction == _MEAN else total
        replace(node, build.cast(total, value(node).dtype))
