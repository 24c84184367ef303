"""Splits a classification loss into a per-token op and a sum, so that the logits needn't be unpacked for it.

cross_entropy(x, y)   ->   cross_entropy(x, y, reduction="none").sum() / (y != ignore_index).sum()
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.passes.graph.nodes import Builder, argument, operand, remove_dead_nodes, replace, shape, value
from ragged_compile.passes.rules import Op, is_a

UNREDUCED, _MEAN = 0, 1  # These are ATen's codes for the `reduction` argument.


def _total_weight(node: fx.Node, build: Builder) -> fx.Node:
    """Builds the divisor of a mean loss: the count of the labels that aren't ignored, or the sum of their weights."""
    target, weight, call = operand(node, 1), argument(node, "weight"), build.call
    labelled = call(aten.ne.Scalar, target, argument(node, "ignore_index"))
    if weight is None:
        return call(aten.sum.default, labelled)
    weights = call(aten.index.Tensor, weight, [call(aten.where.ScalarOther, labelled, target, 0)])
    return call(aten.sum.default, call(aten.mul.Tensor, weights, labelled))


def _match_sizes(node: fx.Node, build: Builder) -> None:
    """Reshapes the labels to the sizes of the scores.

    Flattened labels keep size symbols of their own, in which the scores' tokens can't be found.
    """
    scores, target = shape(operand(node)), operand(node, 1)
    sizes = scores[:1] + scores[2:]
    if len(shape(target)) == len(sizes) < len(scores) and build.can_compute(*sizes):
        node.update_arg(1, build.before(node).reshape(target, sizes))


def _uncast(node: fx.Node) -> fx.Node:
    return operand(node) if node.target is aten.to.dtype and value(node).is_floating_point() else node


def _chunk_of(node: Any) -> tuple[fx.Node, tuple[Any, ...]] | None:
    """Returns the whole tensor and the bounds, if `node` is a run of that tensor's rows, perhaps cast."""
    node = _uncast(node)
    # Look through the reshape that `_match_sizes` puts on the labels.
    if node.target is aten.reshape.default and len(shape(node)) == len(shape(operand(node))) == 1:
        node = operand(node)
    if node.target is not aten.slice.Tensor or argument(node, "dim") != 0 or argument(node, "step") != 1:
        return None
    bounds = (argument(node, name) for name in ("start", "end"))
    return operand(node), tuple(expression(value(bound)) if isinstance(bound, fx.Node) else bound for bound in bounds)


def _are_equal(first: Sequence[Any], second: Sequence[Any], build: Builder) -> bool:
    """Returns whether two lists of sizes are equal. The labels have their own size symbols, so this may add a guard."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a != b]
    return all(None not in (a, b) and build.holds(a, b) and build.holds(b, a) for a, b in pairs)


def _join_chunks(build: Builder) -> None:
    """Replaces the losses of consecutive chunks with slices of one loss over all the tokens.

    Chunks of flattened tokens cut through sequences, so the result is cut instead of the operands.
    """
    chunks = collections.defaultdict(list)
    for node in build.graph.nodes:
        if is_a(node, Op.LOSS) and argument(node, "reduction") == UNREDUCED and not node.kwargs and shape(node):
            if value(operand(node, 1)).is_floating_point():
                continue
            scores, labels = map(_chunk_of, node.args[:2])
            ends = [(*side[1], shape(side[0])[0]) for side in (scores, labels) if side]
            if scores and labels and _are_equal(ends[0], ends[1], build.before(node)):
                key = node.target, scores[0], labels[0], value(operand(node)).dtype, node.args[2:]
                chunks[key].append((node, scores[1][0] or 0))
    for (op, all_scores, all_labels, dtype, settings), found in chunks.items():
        rows, (nodes, starts) = shape(all_scores)[0], zip(*found, strict=True)
        edges = list(itertools.accumulate((shape(node)[0] for node in nodes), initial=0))
        if _are_equal(edges, [*starts, rows], build.before(nodes[0])):
            all_labels = build.reshape(all_labels, (rows, *shape(all_labels)[1:]))
            whole = build.call(op, build.cast(all_scores, dtype), all_labels, *settings)
            for node in nodes:
                replace(node, build.before(node).call(aten.slice.Tensor, whole, *_uncast(operand(node)).args[1:]))


def _shift_before_the_head(loss: fx.Node, build: Builder) -> None:
    """Rewrites `head(x)[:, :-1]` as `head(x[:, :-1])`, so that the logits needn't be unpacked for the slice."""
    node, cut = operand(loss), None
    passed: list[fx.Node] = []  # These are the casts on the way from the slice back to the head.
    while len(node.users) == 1 and node.target is not aten.linear.default:
        is_first_slice = node.target is aten.slice.Tensor and cut is None
        if is_first_slice and argument(node, "dim") % len(shape(node)) < len(shape(node)) - 1:
            cut = node
        elif node.target is aten.to.dtype:
            passed += [node] * (cut is not None)
        elif cut or not is_a(node, Op.WHOLE_VIEW | Op.RELAYOUT):
            return
        node = operand(node)
    bias = argument(node, "bias") if node.target is aten.linear.default else None
    if cut and len(node.users) == 1 and len(shape(operand(node, 1))) == 2 and (bias is None or len(shape(bias)) == 1):
        logits = build.before(cut).call(aten.slice.Tensor, node.args[0], *cut.args[1:], **cut.kwargs)
        for step in (node, *reversed(passed)):
            logits = build.before(cut, like=step).call(step.target, logits, *step.args[1:], **step.kwargs)
        replace(cut, logits)
        remove_dead_nodes(build.graph)


def separate_reductions(build: Builder) -> None:
    for node in [node for node in build.graph.nodes if is_a(node, Op.LOSS)]:
        _shift_before_the_head(node, build)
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
    _join_chunks(build)
