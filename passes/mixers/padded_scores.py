"""The mixer for attention that no ragged kernel computes, such as talking heads.

    mix(softmax(anything.masked_fill(hidden, -inf))) @ v   =>   it reads the visible keys' scores and values alone

The scores, the softmax and the last product run padded. Knowing which rows they read lets the layers around them pack.
"""

import dataclasses
import itertools
import math
from typing import Any, Self

import torch
from torch import fx

from ragged_compile._compat import SAFE_SOFTMAX, aten
from ragged_compile.core.remarks import Remark
from ragged_compile.ops.dropout import drop
from ragged_compile.ops.large_scores import limit_for
from ragged_compile.ops.layout import Place
from ragged_compile.ops.padded_scores import hide, require_hidden, require_small
from ragged_compile.ops.row_expressions import ALL, Need
from ragged_compile.ops.select import Selection
from ragged_compile.ops.visibility import HIDES
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Tokens
from ragged_compile.passes.graph.mixer import Packing, PairRead, PlanSpec, Port, RowRead
from ragged_compile.passes.graph.nodes import (
    Builder,
    ancestors,
    argument,
    arguments,
    is_tensor,
    number,
    operand,
    packet,
    shape,
    source_line,
    value,
)
from ragged_compile.passes.masks.broadcast import KEY, QUERY
from ragged_compile.passes.masks.terms import Mask, MaskReader
from ragged_compile.passes.mixers.attention import NO_HIDDEN_KEY, VARYING_HEAD_SIZES, MaskedAttention
from ragged_compile.passes.mixers.attention_operands import standard_result
from ragged_compile.passes.mixers.attention_patterns import (
    PRODUCTS,
    Operands,
    ScoreRebuilder,
    head_count,
    on_last_axis,
    score_operands,
)
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.pack.builder import PackedBuilder
from ragged_compile.passes.pack.row_sets import RowSets
from ragged_compile.passes.rules import Op, is_a

_LONGEST = 8  # At most this many steps are followed on either side of the softmax.
_TOKENS = 2  # This is the axis of the tokens in the result and in the values.


def _keeps_zeros(node: fx.Node, source: fx.Node) -> bool:
    """Returns whether `node` is zero wherever its operand `source` is."""
    if packet(node) is aten.masked_fill:
        return number(node.args[2]) == 0
    if node.target is drop or packet(node) is aten.div:
        return source is node.args[0]
    is_product = is_a(node, Op.CONVOLUTION) or packet(node) in (aten.einsum, aten.matmul)
    return (is_product or is_a(node, Op.KEEPS_ZEROS)) and not is_a(node, Op.JOIN) and argument(node, "bias") is None


def _from_softmax(node: fx.Node, places: list[tuple[Place, Any]], room: int = _LONGEST) -> list[fx.Node] | None:
    """Returns the steps from a softmax to `node`, or None if one of them mixes tokens or turns a zero weight nonzero.

    `places` gives the place and the size of the sequences, the queries and the keys in `node`.
    """
    if len(node.users) > 1:
        return None
    if packet(node) in (aten.softmax, SAFE_SOFTMAX):
        last_two = [Place(len(shape(node)) - 2), Place(len(shape(node)) - 1)]
        outermost = Place(0, rules.quotient(shape(node)[0], places[0][1]))  # The sequences must lie outside the heads.
        lines_up = [place for place, _ in places] == [outermost, *last_two]
        return [node] if on_last_axis(node) and lines_up else None
    for source, link in (rules.links_of(node) or {}).items() if room else ():
        moved = [(link.to_operand(place, size), size) for place, size in places]
        kept = [(place, size) for place, size in moved if isinstance(place, Place)]
        if len(kept) == len(places) and _keeps_zeros(node, source) and (steps := _from_softmax(source, kept, room - 1)):
            return [*steps, node]
    return None


def _has_a_product(node: fx.Node) -> bool:
    return any(is_a(source, Op.MATMUL) for source in ancestors([node]))


def _mask_of(scores: fx.Node, replay: ScoreRebuilder) -> Operands | None:
    """Reads the mask from the longest run of steps before the softmax that `replay` understands.

    The result's `node` is the scores as they are before those steps.
    """
    chain = [scores]
    while len(chain) < _LONGEST and (sources := score_operands(chain[0])):
        chain.insert(0, max(sources, key=_has_a_product))
    for first in range(len(chain) - 1):
        stand_in = replay.four_axes(scores, len(shape(scores)))
        found = Operands(chain[first], stand_in, stand_in, stand_in)
        understood = all(replay.step(found, node, before) for before, node in itertools.pairwise(chain[first:]))
        if understood and found.mask is not None and found.sinks is None:
            return found
    return None


@dataclasses.dataclass(frozen=True)
class _NoPlan(PlanSpec):
    """The plan of a mixer that calls no ragged kernel."""


class PaddedScores(MaskedAttention):
    """One attention whose scores stay padded. `steps` lead from its softmax to the weights of its last product."""

    def __init__(self, product: fx.Node, steps: list[fx.Node], found: Operands, replay: ScoreRebuilder) -> None:
        self.steps, self.given, self.mask = steps, found, Mask()
        scores, values = operand(steps[0]), operand(product, 1)
        self.scores = replay.four_axes(scores, len(shape(scores)))  # [sequences, heads, queries, keys]
        self.values = replay.four_axes(values, len(shape(values)))  # [sequences, heads, keys, size]
        sizes = (replay.batch, replay.heads, *shape(product)[-2:])
        self.node = self.output = standard_result(product, sizes, value(product).dtype, replay.build)

    @classmethod
    def find(cls, build: Builder) -> list[Self]:
        products = [n for n in build.graph.nodes if packet(n) in PRODUCTS and not n.meta.get("is_attention")]
        return [found for product in products if (found := cls._ending_in(product, build))]

    @classmethod
    def _ending_in(cls, product: fx.Node, build: Builder) -> Self | None:
        weights, values = arguments(product)
        sizes, rank = shape(weights), len(shape(weights))
        if rank not in (3, 4) or len(shape(values)) != rank or shape(values)[0] != sizes[0] or sizes[-1] == 1:
            return None
        if sizes[:-1] != shape(product)[:-1] or not build.can_compute(*sizes, *shape(values)):
            return None
        heads = sizes[1] if rank == 4 else head_count(values)
        batch = rules.quotient(math.prod(sizes[:-2]), heads)
        sequence = Place(0, heads if rank == 3 else 1)
        places = [(sequence, batch), (Place(rank - 2), sizes[-2]), (Place(rank - 1), sizes[-1])]
        steps = _from_softmax(weights, places)
        scores = shape(steps[0]) if steps else ()
        if not steps or scores not in ((batch, heads, *sizes[-2:]), (batch * heads, *sizes[-2:])):
            return None
        replay = ScoreRebuilder(build.before(product), batch, heads)
        found = _mask_of(operand(steps[0]), replay)
        return cls(product, steps, found, replay) if found else None

    def ports(self) -> list[Port]:
        return [Port(self.node, _TOKENS), Port(self.values, _TOKENS, is_key=True)]

    # Masks

    def read_masks(self, reader: MaskReader) -> None:
        assert self.given.mask
        sizes = shape(self.scores)[QUERY], shape(self.scores)[KEY]
        self.mask = reader.read(self.given.mask, Mask(), sizes, self.node)
        if self.mask.biases or self.mask.shifts:  # Only what is added to it can undo the fill of a `masked_fill`.
            self.mask = dataclasses.replace(self.mask, known_fill=max(self.mask.known_fill, self.given.fill))

    @property
    def _makers_of_scores(self) -> list[fx.Node]:
        return [*super()._makers_of_scores, self.given.node]

    def _given_biases(self, needs: Needs) -> list[fx.Node]:
        """Returns the terms that are added to one query's scores and that no layer computes, if the fill is finite."""
        if needs.axes.spaces_of(self)[0].columns != 1 or not self._score_limit:
            return []
        terms = *self.mask.biases, *(term for _, term in self.mask.shifts), self.given.node
        return [term for term in terms if term not in needs.analysis.computed]

    @property
    def may_be_causal(self) -> bool:
        """Whether it may hide later keys. The scores may hide more than the mask does, by a pattern of their own."""
        sizes = shape(self.scores)[QUERY:]
        over_pairs = ancestors([self.scores], lambda node: is_tensor(node) and shape(node)[-2:] == sizes)
        patterns = (node for node in over_pairs if packet(node) in (aten.tril, aten.triu) or not _has_a_product(node))
        return self.mask.may_be_causal or any(patterns)

    @property
    def _score_limit(self) -> float:
        return limit_for(self.mask.fill, value(self.scores).dtype)

    def describe(self) -> str:
        return f"{dataclasses.replace(self.mask, biases=()).describe()}, on padded scores"

    # Needs

    def refusal(self, needs: Needs) -> Remark | None:
        if self._visible_keys(needs) == ALL:
            return Remark(*NO_HIDDEN_KEY, source_line(self.node))
        if self not in needs.axes.fitting:
            return Remark(*VARYING_HEAD_SIZES, source_line(self.node))
        return None

    def reads(self, need: Need, needs: Needs) -> Packing | None:
        (queries, keys), visible = needs.axes.spaces_of(self), self._visible_keys(needs)
        if need == ALL and (queries is keys or not needs.can_pack(self.values)):
            return None
        self._outliers(needs, self._score_limit)
        sides = (Tokens(queries, queries.layout(0, QUERY)), need), (Tokens(keys, keys.layout(0, KEY)), visible)
        others = {source for step in self.steps[1:] for source in step.all_input_nodes}.difference(self.steps)
        others.update(self._given_biases(needs))
        padded = [
            PairRead(self.scores, sides[queries.columns == 1 :]),
            PairRead(self.values, ((Tokens(keys, keys.layout(0, _TOKENS)), visible),)),
        ]
        return Packing(need, [*padded, *map(RowRead, sorted(others))])

    # Packing

    def plan(self, row_sets: RowSets) -> PlanSpec:
        return _NoPlan()

    def emit(self, builder: PackedBuilder, plan: PlanSpec) -> fx.Node:
        """Repeats the attention on padded tensors, checks that no hidden key got any weight, and packs the result."""
        needs, tokens = builder.row_sets.needs, builder.row_sets.tokens(self.output)

        def reshaped(node: fx.Node, sizes: tuple[Any, ...]) -> fx.Node:
            return builder.call(aten.reshape.default, node, list(map(builder.size, sizes)))

        softmax, (queries, keys) = self.steps[0], needs.axes.spaces_of(self)
        scores, unread = builder.padded[self.scores], builder.ask(Selection.dropped, queries, needs.of[self.output])
        hidden = builder.ask(Selection.dropped, keys, self._visible_keys(needs))
        if queries.columns == 1:
            # One query's scores are per-token, so the hidden keys lack even their fill. They get the strongest one,
            # which equals the model's own unless the visible scores are nearly as low as that.
            biases = map(builder.padded.get, self._given_biases(needs))
            scores = builder.call(hide, scores, hidden, self.mask.fill, source_line(softmax), *biases)
            scores = builder.call(require_small, scores, unread, limit_for(HIDES, torch.float32), source_line(softmax))
        if limit := self._score_limit:
            self._refuse_outliers(builder, limit, None)
            scores = builder.call(require_small, scores, unread, limit, source_line(softmax))
        weights = builder.call(softmax.target, scores, -1, *softmax.args[2:], **softmax.kwargs)
        weights = reshaped(builder.call(require_hidden, weights, unread, hidden, source_line(softmax)), shape(softmax))
        for before, step in itertools.pairwise(self.steps):
            args, kwargs = fx.map_arg((step.args, step.kwargs), (builder.padded | {before: weights}).__getitem__)
            weights = builder.call(step.target, *args, **kwargs)
        result = builder.call(aten.matmul.default, reshaped(weights, shape(self.scores)), builder.padded[self.values])
        return builder.gather(result, tokens, builder.form(self.output, tokens))
