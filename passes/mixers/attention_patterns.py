"""Recognises attention that is spelled out as matmul, softmax, matmul.

    softmax((q @ k.mT * s + bias).masked_fill(m, -inf)) @ v   =>   scale s; mask (0 + bias).masked_fill(m, -inf)

The steps between the first product and the softmax are replayed on zeros, which gives an additive mask that
the mask reader takes like any other. The model's own nodes stay, in case this attention runs padded.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import fx

from ragged_compile._compat import SAFE_SOFTMAX, aten, size_hint
from ragged_compile.core.remarks import Remark
from ragged_compile.ops.dropout import drop
from ragged_compile.ops.visibility import HIDES
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    arguments,
    is_tensor,
    number,
    operand,
    packet,
    shape,
    value,
)

PRODUCTS = (aten.matmul, aten.bmm)
_LONGEST_CHAIN = 16


@dataclasses.dataclass
class Operands:
    """One attention's operands and settings.

    `node`, which is its result, and the operands are [sequences, heads, tokens, size]. `key` and `value` may have fewer
    heads.
    """

    node: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    mask: fx.Node | None = None
    scale: float = 1.0
    is_causal: bool = False
    softcap: float = 0.0
    sinks: fx.Node | None = None
    dropout: fx.Node | None = None  # This op holds the dropout's rate and its seeds.
    fill: float = float("-inf")  # This is the highest value with which the model hides a key.
    # It is set if the attention is spelled out. A query that sees no key then gives NaN, not zeros.
    softmax: fx.Node | None = None
    zeroed: tuple[fx.Node, ...] = ()  # These boolean masks mark the weights that are zeroed after the softmax.
    # This [1, 1] flag says whether a sink is so low that a hidden key's score rivals it.
    has_low_sink: fx.Node | None = None
    problem: Remark | None = None  # If set, it says why this attention can never be packed.


def _constant(item: Any) -> float | None:
    """Returns the item's value, as `number` does, but also specialises a float that Dynamo has seen change."""
    varying = value(item) if isinstance(item, fx.Node) else None
    return float(varying) if isinstance(varying, torch.SymFloat) and size_hint(varying) else number(item)


def _keeps_pairs(node: fx.Node) -> bool:
    """Returns whether the node is a cast to a float type, or a reshape between [B, H, Q, K] and [B * H, Q, K]."""
    if packet(node) is aten.reshape:
        return shape(node)[-2:] == shape(operand(node))[-2:] and {len(shape(node)), len(shape(operand(node)))} <= {3, 4}
    return node.target is aten.to.dtype and value(node).is_floating_point()


def on_last_axis(node: fx.Node) -> bool:
    dims, rank = argument(node, "dim"), len(shape(node.all_input_nodes[0]))
    return [dim % rank for dim in (dims if isinstance(dims, list) else [dims])] == [rank - 1]


def _is_row_maximum(node: Any, scores: fx.Node) -> bool:
    """Returns whether `node` is each query's highest score, which models subtract to keep the softmax stable."""
    node = operand(node) if is_tensor(node) and packet(node) is aten.detach else node
    if is_tensor(node) and rules.rule_of(node) is rules.one_of_several and not node.args[1]:
        node = operand(node)
    is_maximum = isinstance(node, fx.Node) and node.target in (aten.amax.default, aten.max.dim)
    return is_maximum and node.args[0] is scores and argument(node, "keepdim") and on_last_axis(node)


def score_operands(node: fx.Node) -> list[Any]:
    """Returns the operands through which the scores may have come to `node`."""
    op, args = packet(node), arguments(node)
    candidates: tuple[Any, ...]
    if _keeps_pairs(node) or op is aten.tanh or (op is aten.cat and len(args[0]) == 2 and on_last_axis(node)):
        return [args[0][0] if op is aten.cat else args[0]]
    if op in (aten.add, aten.mul, aten.sub, aten.div) and len(args) == 2 and not node.kwargs:
        candidates = args if op in (aten.add, aten.mul) else args[:1]
    elif op in (aten.max, aten.maximum, aten.clamp_min, aten.clamp) and len(args) == 2:
        candidates = args[:1] if (number(args[1]) or 0) <= HIDES and not node.kwargs else ()
    else:
        candidates = args[:1] if op is aten.masked_fill else args[1:] if op is aten.where else ()
    return [item for item in candidates if is_tensor(item) and shape(item) == shape(node)]


def _chain(node: fx.Node, room: int = _LONGEST_CHAIN) -> list[fx.Node] | None:
    """Returns the nodes from the product of queries and keys to `node`, or None if `room` steps don't reach one."""
    if packet(node) in (*PRODUCTS, aten.baddbmm):
        return [node]
    chains = [_chain(source, room - 1) for source in score_operands(node)] if room else []
    return next(([*chain, node] for chain in chains if chain), None)


def head_count(query: fx.Node) -> Any:
    """Guesses H in a [B * H, Q, D] tensor, from the shapes that it was made from.

    Any split is correct, but only the true one lets the layers around the attention pack.
    """
    batch_heads, tokens, size = shape(query)
    while query.op == "call_function" and is_tensor(query.args[0]) and rules.rule_of(query):
        if math.prod(shape(operand(query))) != batch_heads * tokens * size:
            break
        query = operand(query)
        sizes = shape(query)
        heads = sizes[1] if len(sizes) == 4 and sizes[2:] == (tokens, size) else None
        heads = sizes[2] if len(sizes) == 4 and heads is None and sizes[3] == size else heads
        heads = rules.quotient(sizes[-1], size) if len(sizes) == 3 and sizes[-1] != size else heads
        if isinstance(heads, int) and rules.quotient(batch_heads, heads) is not None:
            return heads
    return 1


class ScoreRebuilder:
    """Folds the steps between the product of queries and keys and the softmax into `Operands`, one at a time."""

    def __init__(self, build: Builder, batch: Any, heads: Any) -> None:
        self.build, self.batch, self.heads = build, batch, heads
        # Whether each query's highest score was subtracted. Only a softmax over those scores alone undoes that.
        self._is_shifted = False

    def four_axes(self, node: fx.Node, rank: int) -> fx.Node:
        """Reshapes an operand of an op whose result has `rank` axes, so that it broadcasts over [B, H, ...]."""
        sizes = (1,) * (rank - len(shape(node))) + shape(node)
        if rank == 3:
            sizes = ((1, 1) if sizes[0] == 1 else (self.batch, self.heads)) + sizes[1:]
        return self.build.reshape(node, sizes)

    def _add(self, found: Operands, term: fx.Node) -> None:
        found.mask = term if found.mask is None else self.build.call(aten.add.Tensor, found.mask, term)

    def _multiply(self, found: Operands, factor: float) -> None:
        found.scale, found.softcap = found.scale * factor, found.softcap * factor
        if found.mask is not None and factor != 1:
            found.mask = self.build.call(aten.mul.Tensor, found.mask, factor)

    def first(self, found: Operands, product: fx.Node) -> None:
        """Folds in the product itself, which brings a scale and a bias if it is a `baddbmm`."""
        if packet(product) is aten.baddbmm:
            if beta := argument(product, "beta"):
                self._add(found, self.four_axes(operand(product), 3))
                self._multiply(found, beta)
            found.scale = float(argument(product, "alpha"))

    def step(self, found: Operands, node: fx.Node, scores: fx.Node) -> bool:
        """Folds `node`, which reads `scores`, into `found`. Returns False if the step can't be expressed there."""
        op, call, rank = packet(node), self.build.call, len(shape(node))
        other: Any = next((item for item in arguments(node)[op is aten.where :] if item is not scores), None)
        if _keeps_pairs(node):
            return True
        # `score_operands` admits only a floor so low that it merely keeps the hidden keys' scores finite.
        if op in (aten.max, aten.maximum, aten.clamp_min, aten.clamp):
            found.fill = max(found.fill, number(other) or 0)
            return True
        if op is aten.sub and _is_row_maximum(other, scores):
            self._is_shifted = True
            return True
        if found.sinks is not None or (self._is_shifted and op in (aten.cat, aten.tanh)):
            return False
        if op is aten.cat:
            return self._sinks(found, arguments(node)[0][1])
        if op is aten.tanh:
            capped, found.softcap = found.softcap, 1.0
            return found.mask is None and not capped
        if op in (aten.mul, aten.div):
            # A tensor factor is folded into the queries, where it could overflow as it doesn't in wider scores.
            if number(other) is None and value(found.query).dtype == torch.float16 != value(node).dtype:
                return False
            return self._scale(found, other, op is aten.div, rank)
        if op in (aten.add, aten.sub):
            if is_tensor(other):
                term = self.build.cast(self.four_axes(other, rank), value(node).dtype)
                self._add(found, term if op is aten.add else call(aten.neg.default, term))
            return is_tensor(other) or other == 0
        fill = number(arguments(node)[2] if op is aten.masked_fill else other)
        if fill is None or fill > HIDES or -math.inf < fill < torch.finfo(value(node).dtype).min:
            return False  # A fill that the scores' type can't hold is an error in eager.
        found.fill = max(found.fill, fill)
        hidden = self.four_axes(operand(node, int(op is aten.masked_fill)), rank)
        hidden = call(aten.logical_not.default, hidden) if op is aten.where and node.args[1] is scores else hidden
        zero = call(aten.full.default, [1] * 4, 0, dtype=value(node).dtype, device=value(node).device)
        found.mask = call(aten.where.ScalarSelf, hidden, float("-inf"), found.mask or zero)
        return True

    def _scale(self, found: Operands, factor: Any, divides: bool, rank: int) -> bool:
        """Folds a constant factor into the scale, or a tensor one into the queries. Returns whether it could."""
        if (constant := _constant(factor)) is not None:
            constant = 1 / constant if divides and constant else constant
            self._multiply(found, constant)
            found.fill *= constant
            return constant > 0 and found.fill <= HIDES
        if not is_tensor(factor) or found.mask is not None or found.softcap or found.fill > float("-inf"):
            return False
        factor = self.four_axes(factor, rank)  # It may be a learned temperature for each head.
        if shape(factor)[3] != 1:
            return False
        scaled = self.build.call(aten.div.Tensor if divides else aten.mul.Tensor, found.query, factor)
        found.query = self.build.cast(scaled, value(found.query).dtype)
        return True

    def _sinks(self, found: Operands, column: fx.Node) -> bool:
        """Takes a column that is appended to the scores as attention sinks, if it has one value for each head."""
        column = operand(column) if packet(column) is aten.expand else column
        if (1, *shape(column))[-4:] != (1, self.heads, 1, 1):
            return False
        found.sinks = self.build.reshape(column, [self.heads])
        return True


class _Weights(NamedTuple):
    """A softmax, and what happens to its result before that multiplies the values."""

    softmax: fx.Node
    drops_a_column: bool  # Whether the last column is sliced off, as a sink's is.
    dropout: fx.Node | None
    zeroings: list[fx.Node]  # These are the `masked_fill`s with zero that follow the softmax.
    dtypes: set[torch.dtype]  # The weights pass through these.


def _weights(product: fx.Node) -> _Weights | None:
    """Traces the first operand of `product` back to a softmax. Returns None at a step that it doesn't know."""
    node, dropped, dropout, unshared, zeroings = operand(product), False, None, True, []
    dtypes = {value(node).dtype}
    while packet(node) not in (aten.softmax, SAFE_SOFTMAX):
        unshared &= len(node.users) == 1
        if node.target is drop and unshared and not dropout:
            dropout = node
        elif packet(node) is aten.slice and not dropped and on_last_axis(node) and not argument(node, "start"):
            if shape(operand(node))[-1] != shape(node)[-1] + 1:
                return None
            dropped = True
        elif packet(node) is aten.masked_fill and number(node.args[2]) == 0 and shape(node) == shape(operand(node)):
            zeroings.append(node)
        elif not _keeps_pairs(node):
            return None
        node = operand(node)
        dtypes.add(value(node).dtype)
    is_known = on_last_axis(node) and not (dropped and zeroings)
    return _Weights(node, dropped, dropout, zeroings, dtypes) if is_known else None


def spelled_attention(product: fx.Node, build: Builder) -> Operands | None:
    """Returns the attention that ends in this matrix product, if there is one."""
    weights = _weights(product) if packet(product) in PRODUCTS else None
    chain = _chain(operand(weights.softmax)) if weights else None
    if not (weights and chain) or any(isinstance(argument(chain[0], name), fx.Node) for name in ("alpha", "beta")):
        return None
    query, keys = arguments(chain[0])[-2:]
    values = operand(product, 1)
    # A kernel rounds no more coarsely than its operands do, so it can't follow a cast to any other narrow type.
    usual = {torch.float32, torch.float64, value(query).dtype, value(values).dtype}
    if not usual.issuperset([*weights.dtypes, *(value(node).dtype for node in chain)]):
        return None
    if torch.promote_types(value(query).dtype, value(values).dtype) != value(query).dtype:  # They would be narrowed.
        return None
    shapes = [shape(node) for node in (query, keys, values, product, *chain)]
    if any(len(sizes) not in (3, 4) or not build.can_compute(*sizes) for sizes in shapes):
        return None
    if len(shapes[0]) != len(shapes[1]) or len(shapes[2]) != len(shapes[3]) or shapes[3][-2] != shapes[0][-2]:
        return None
    leading = {shape(node)[:2] for node in (product, *chain) if len(shape(node)) == 4}
    if not leading:
        heads = head_count(query)
        leading = {(rules.quotient(shape(chain[0])[0], heads), heads)}
    if len(leading) > 1 or math.prod(shapes[3][:-2]) != math.prod(shape(chain[0])[:-2]):
        return None

    replay = ScoreRebuilder(build.before(product), *leading.pop())
    keys = build.call(aten.permute.default, keys, [*range(len(shapes[1]) - 2), -1, -2])
    query, keys, values = (replay.four_axes(node, len(shape(node))) for node in (query, keys, values))
    if shape(query)[:2] != (replay.batch, replay.heads):  # The sequences may share learned queries.
        query = build.call(aten.expand.default, query, build.sizes((replay.batch, replay.heads, *shape(query)[2:])))
    values = build.cast(values, value(query).dtype)
    found = Operands(product, query, keys, values, softmax=weights.softmax, dropout=weights.dropout)
    found.zeroed = tuple(replay.four_axes(operand(node, 1), len(shape(node))) for node in weights.zeroings)
    replay.first(found, chain[0])
    understood = all(replay.step(found, node, scores) for scores, node in itertools.pairwise(chain))
    return found if understood and (found.sinks is not None) == weights.drops_a_column else None
