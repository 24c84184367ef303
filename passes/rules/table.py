"""The table of rules, which say along which axes an op treats each position independently.

A rule says which axis of each operand lines up with each axis of the result. The op is per-token for a layout
if the sequence and the column both lie in such axes. An op with no rule runs padded and needs all its rows.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import OpOverload, aten
from ragged_compile.ops.dropout import drop
from ragged_compile.ops.eager_calls import eagerly
from ragged_compile.ops.experts import expert_matmul
from ragged_compile.ops.layout import Place
from ragged_compile.passes.graph.nodes import argument, has_effects, is_tensor, operand, packet, shape, tensor_of, value
from ragged_compile.passes.rules.links import BROADCAST, MIXED, Aligned, Apart, Link, Reshaped, Tiled, broadcast
from ragged_compile.passes.rules.properties import Op, is_a

Links = list[tuple[fx.Node, Link]]
# A rule links each tensor operand to the result, or returns None for a call that it doesn't cover.
Rule = Callable[[fx.Node], Links | None]


def _rank(node: fx.Node) -> int:
    return tensor_of(node).ndim


def _tensors(node: fx.Node) -> list[fx.Node]:
    return list(filter(is_tensor, node.all_input_nodes))


def _except(node: fx.Node, mixed: Iterable[int]) -> Aligned:
    """Returns a link that lines each axis up with itself, except for the axes in `mixed`."""
    rank = _rank(node)
    mixed = {dim % max(rank, 1) for dim in mixed}
    return Aligned(tuple(MIXED if dim in mixed else dim for dim in range(rank)))


def _dims(node: fx.Node, name: str) -> list[int]:
    """Returns the axes that the argument `name` gives. If it gives none, the op works on every axis."""
    dims = argument(node, name)
    return [dims] if isinstance(dims, int) else list(dims or range(_rank(_tensors(node)[0])))


def _with_weights(node: fx.Node, source: fx.Node, mixed: int) -> Links:
    """Links `source` to all but the result's last `mixed` axes, and treats the other operands as weights."""
    weight = Aligned((BROADCAST,) * (_rank(node) - mixed) + (MIXED,) * mixed)
    others = [leaf for leaf in _compat.tree_leaves((node.args, node.kwargs)) if is_tensor(leaf)]
    others.remove(source)
    return [(source, _except(node, range(-mixed, 0))), *((other, weight) for other in others)]


def pointwise(node: fx.Node) -> Links:
    return [(source, Aligned(broadcast(shape(source), shape(node)))) for source in _tensors(node)]


def loss(node: fx.Node) -> Links | None:
    """Links the operands of an unreduced loss, whose scores have their classes in axis 1."""
    scores, target, weight = operand(node), operand(node, 1), argument(node, "weight")
    if argument(node, "reduction") != 0 or value(target).is_floating_point() or not _rank(node):
        return None
    weights: Links = [(weight, Aligned((BROADCAST,) * _rank(node)))] if weight else []
    return [(scores, Aligned((0, *range(2, _rank(scores))))), (target, _except(node, [])), *weights]


def unreduced(node: fx.Node) -> Links | None:
    """Links the operands of a loss that compares each element with its own target, unless it sums them up."""
    return pointwise(node) if argument(node, "reduction") == 0 else None


def cosine(node: fx.Node) -> Links | None:
    sources = _tensors(node)
    if len({shape(source) for source in sources}) > 1:
        return None
    kept = Aligned(tuple(dim for dim in range(_rank(node) + 1) if dim != argument(node, "dim") % (_rank(node) + 1)))
    return [(source, kept) for source in sources]


def reshape(node: fx.Node) -> Links:
    return [(operand(node), Reshaped(shape(operand(node)), shape(node)))]


def permute(node: fx.Node) -> Links:
    return [(operand(node), Aligned(tuple(dim % _rank(node) for dim in argument(node, "dims"))))]


@functools.cache
def along(name: str) -> Rule:
    """Returns the rule for ops that keep their rank, and work along the axes that their argument `name` gives."""
    return lambda node: [(source, _except(node, _dims(node, name))) for source in _tensors(node)]


def cat(node: fx.Node) -> Links | None:
    """Links the operands of `cat`.

    Equally shaped [tokens, features] tensors, joined along axis 0, keep their tokens apart as a stack does.
    """
    parts = argument(node, "tensors")
    if _rank(node) == 2 and argument(node, "dim") in (0, -2) and len({shape(part) for part in parts}) == 1:
        return [(part, Tiled(shape(part)[0])) for part in parts]
    return along("dim")(node)


def reduction(node: fx.Node) -> Links | None:
    if len(_tensors(node)) > 1:  # This is the form `max(a, b)`.
        return pointwise(node)
    rank = _rank(operand(node))
    if _rank(node) == rank:
        return along("dim")(node)
    reduced = {dim % rank for dim in _dims(node, "dim")}
    return [(operand(node), Aligned(tuple(dim for dim in range(rank) if dim not in reduced)))]


def stack(node: fx.Node) -> Links:
    axes: list[int | Apart] = list(range(_rank(node) - 1))
    axes.insert(argument(node, "dim") % _rank(node), MIXED)
    return [(source, Aligned(tuple(axes))) for source in _tensors(node)]


def indexed(node: fx.Node) -> Links:
    """Links the operands of `gather` and `scatter`, which may be smaller than one another on any axis."""
    differs = {dim for source in _tensors(node) for dim, size in enumerate(shape(source)) if size != shape(node)[dim]}
    return [(source, _except(node, [argument(node, "dim"), *differs])) for source in _tensors(node)]


def write_one(node: fx.Node) -> Links:
    """Links the operands of `select_scatter`."""
    return [(operand(node), _except(node, [argument(node, "dim")])), (operand(node, 1), stack(node)[0][1])]


def lookup(node: fx.Node) -> Links | None:
    """Links the operands of `table[ids]`, or of `x[..., ids]` with fixed ids."""
    if not _rank(operand(node)):
        return None
    indices: Any = argument(node, "indices")
    if not indices:  # `index_select` takes an axis and one index instead.
        indices = [None] * (argument(node, "dim") % _rank(operand(node))) + [operand(node, 2)]
    *skipped, ids = indices
    if any(skipped) or not is_tensor(ids) or value(ids).dtype not in (torch.int32, torch.int64):
        return None
    before, inside, after = len(skipped), _rank(ids), _rank(operand(node)) - len(indices)
    if before + inside + after != _rank(node):
        return None
    table = (*range(before), *(BROADCAST,) * inside, *range(before + 1, before + 1 + after))
    picks = (*(BROADCAST,) * before, *range(inside), *(BROADCAST,) * after)
    return [(operand(node), Aligned(table)), (ids, Aligned(picks))]


def last_axis(node: fx.Node) -> Links:
    """Links the operand of an op that adds or consumes one last axis."""
    return [(operand(node), _same_leading_axes(node))]


def one_hot(node: fx.Node) -> Links | None:
    return last_axis(node) if argument(node, "num_classes") != -1 else None


def channels(node: fx.Node) -> Links | None:
    """Links the operands of a convolution with one tap, or of a batch norm with fixed statistics.

    The input is [N, channels, positions], and only its channels may be mixed.
    """
    if is_a(node, Op.CONVOLUTION):
        strides, paddings = (set(_compat.tree_leaves(argument(node, name))) for name in ("stride", "padding"))
        plain = strides <= {1} and paddings <= {0}
        if not plain or set(shape(operand(node, 1))[2:]) != {1} or _rank(node) != _rank(operand(node, 1)):
            return None
    elif argument(node, "training"):
        return None
    weight = Aligned(tuple(MIXED if dim == 1 else BROADCAST for dim in range(_rank(node))))
    return [(source, _except(node, [1]) if source is node.args[0] else weight) for source in _tensors(node)]


DECLARED: dict[str, tuple[list[str], int]] = {}  # It has the arguments of each use of `per_token`, by the op's name.


def declared(names: list[str], feature_dims: int) -> Rule:
    """Returns the rule for an op whose arguments `names` hold tokens in all but their last `feature_dims` axes."""

    def rule(node: fx.Node) -> Links | None:
        holders = [leaf for name in names for leaf in _compat.tree_leaves(argument(node, name)) if is_tensor(leaf)]
        leading = shape(holders[0])[: max(0, _rank(holders[0]) - feature_dims)] if holders else ()
        results = [tuple(map(_compat.expression, result.shape)) for result in _compat.tree_leaves(value(node))]
        if not leading or any(sizes[: len(leading)] != leading for sizes in results):
            return None
        features = (MIXED,) * (_rank(node) - len(leading))
        own = {source: broadcast(shape(source)[: len(leading)], leading) for source in holders}
        return [(s, Aligned(own.get(s, (BROADCAST,) * len(leading)) + features)) for s in _tensors(node)]

    return rule


def pad(node: fx.Node) -> Links | None:
    if argument(node, "mode") != "constant":
        return None
    padded = [-1 - side // 2 for side, width in enumerate(argument(node, "pad")) if width != 0]
    return [(operand(node), _except(node, padded))]


def norm(node: fx.Node) -> Links:
    return _with_weights(node, operand(node), len(argument(node, "normalized_shape")))


def linear(node: fx.Node) -> Links | None:
    if _rank(operand(node, 1)) != 2:
        return None
    links, bias = _with_weights(node, operand(node), 1), argument(node, "bias")
    return [*links[:2], (bias, Aligned(broadcast(shape(bias), shape(node))))] if bias and _rank(bias) > 1 else links


def embedding(node: fx.Node) -> Links | None:
    """Links the operands of an embedding, unless its gradient is sparse or is scaled by frequency.

    Scaling by frequency counts the padding too, and Inductor has no sparse gradient.
    """
    if argument(node, "scale_grad_by_freq") or argument(node, "sparse"):
        return None
    return _with_weights(node, operand(node, 1), 1)


def matmul(node: fx.Node) -> Links | None:
    *bias, left, right = (operand(node, position) for position in range(len(node.args)))
    if _rank(left) > 1 and _rank(right) == 1:
        return _with_weights(node, left, 0)
    if min(_rank(left), _rank(right)) < 2:
        return None
    batch = shape(node)[:-2]
    return [
        (left, Aligned((*broadcast(shape(left)[:-2], batch), _rank(left) - 2, BROADCAST))),
        (right, Aligned((*broadcast(shape(right)[:-2], batch), BROADCAST, _rank(right) - 1))),
        *((term, Aligned(broadcast(shape(term), shape(node)))) for term in bias),
    ]


def einsum(node: fx.Node) -> Links | None:
    equation: Any = node.args[0]
    sources: Any = node.args[1]
    if "->" not in equation:
        return None

    def letters(text: str, rank: int) -> list[Any]:
        before, dots, after = text.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    operands, result = equation.replace(" ", "").split("->")
    links: Links = []
    for text, source in zip(operands.split(","), sources, strict=True):
        own = letters(text, _rank(source))
        if len(set(own)) < len(own):
            return None
        axes = [
            own.index(letter) if letter in own and shape(source)[own.index(letter)] == size else BROADCAST
            for letter, size in zip(letters(result, _rank(node)), shape(node), strict=True)
        ]
        links.append((source, Aligned(tuple(axes))))
    return links


def _same_leading_axes(node: fx.Node) -> Aligned:
    return Aligned(tuple(dim if dim < _rank(operand(node)) else MIXED for dim in range(_rank(node))))


def one_of_several(node: fx.Node) -> Links | None:
    """Links one result of an op such as `topk`, whose results all have the same token axes."""
    return [(operand(node), _same_leading_axes(node))] if links_of(operand(node)) else None


# These ops are pointwise, but torch doesn't tag them so, because they are composite.
_UNTAGGED = (
    *(aten.to.dtype, aten.detach, aten.contiguous, aten.expand, aten.__and__, aten.__or__, aten.__xor__, aten.where),
    *(aten.masked_fill, aten.rsub, aten.gelu, aten.leaky_relu, aten.hardswish, aten.log_sigmoid, aten.relu6),
    *(aten.softplus, aten.elu, aten.mish, aten.hardtanh, aten.hardsigmoid, aten.floor_divide),
)
_FAMILIES: list[tuple[Rule, tuple[Any, ...]]] = [
    (pointwise, _UNTAGGED),
    (pointwise, (drop,)),
    (loss, (aten.cross_entropy_loss, aten.nll_loss_nd)),
    (unreduced, (aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss)),
    (unreduced, (aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits)),
    (cosine, (aten.cosine_similarity,)),
    (reshape, (aten.reshape,)),
    (permute, (aten.permute,)),
    (along("dim"), (aten.slice, aten.slice_scatter, aten.glu, aten.topk, aten.sort)),
    (cat, (aten.cat,)),
    (along("dim"), (aten.softmax, _compat.SAFE_SOFTMAX, aten.log_softmax, aten.cumsum)),
    (along("dim"), (aten.cumprod, aten.logcumsumexp, aten.cummax, aten.cummin)),
    (along("dims"), (aten.flip, aten.roll)),
    (reduction, (aten.select, aten.sum, aten.mean, aten.var, aten.std, aten.logsumexp, aten.linalg_vector_norm)),
    (reduction, (aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin, aten.any, aten.all)),
    (reduction, (aten.prod, aten.nansum, aten.median, aten.kthvalue)),
    (stack, (aten.stack,)),
    (indexed, (aten.gather, aten.scatter, aten.scatter_add)),
    (write_one, (aten.select_scatter,)),
    (lookup, (aten.index.Tensor, aten.index_select)),
    (last_axis, (aten.view_as_complex, aten.view_as_real)),
    (one_hot, (aten.one_hot,)),
    (channels, (aten.conv1d, aten.conv2d, aten.batch_norm)),
    (declared(["rows", "experts"], 1), (expert_matmul,)),
    (declared(["x"], 1), (eagerly,)),
    (pad, (aten.pad,)),
    (norm, (aten.layer_norm, aten.rms_norm)),
    (linear, (aten.linear,)),
    (embedding, (aten.embedding,)),
    (matmul, (aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, _compat.INT_MM.overloadpacket)),
    (einsum, (aten.einsum,)),
    (one_of_several, (operator.getitem,)),
]
RULES: dict[Any, Rule] = {op: rule for rule, ops in _FAMILIES for op in ops}


def rule_of(node: fx.Node) -> Rule | None:
    """Returns the node's rule, or None if it has none. An op that torch tags as pointwise needs no entry in `RULES`."""
    if node.op != "call_function" or has_effects(node) or not isinstance(tensor_of(node), torch.Tensor):
        return None
    if node.target is aten.where.default:  # With one operand, `where` means `nonzero`.
        return None
    rule = RULES.get(node.target) or RULES.get(packet(node))
    tagged = isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags
    return rule or (pointwise if tagged else None)


def links_of(node: fx.Node) -> dict[fx.Node, Link] | None:
    """Returns how each tensor operand lines up with the node's result, or None if that is unknown."""
    rule = rule_of(node)
    if rule is None or 0 in shape(node):
        return None
    if is_a(node, Op.DIVIDES) and not value(node).is_floating_point() and is_tensor(node.args[1]):
        return None  # A zero divisor in a row that nothing needs would raise.
    links: dict[fx.Node, Link] = {}
    for source, link in rule(node) or ():
        if links.setdefault(source, link) != link:
            return None
    return links or None


def varies_along(node: fx.Node, dim: int) -> bool:
    """Returns False only if the node is known to repeat itself along the axis `dim`, as an expanded tensor does."""

    def varies(part: fx.Node, place: Any, depth: int) -> bool:
        sees_through = depth and (is_a(part, Op.WHOLE_VIEW) or rule_of(part) is pointwise)
        if not (sees_through and (links := links_of(part))):
            return part.target is not aten.full.default
        places = {source: link.to_operand(place, shape(node)[dim]) for source, link in links.items()}
        return any(
            at is MIXED or (at is not BROADCAST and varies(source, at, depth - 1)) for source, at in places.items()
        )

    return shape(node)[dim] != 1 and varies(node, Place(dim % _rank(node)), 8)
