"""The mixer for attention. It replaces padded attention with a ragged op on packed tokens.

    sdpa(q, k, v, mask)   ->   ragged.run(q', k', v', *plan)      with [tokens, heads, size] operands

A query reads the keys that the masks show it, and no other row.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.ops import attention as attention_ops
from ragged_compile.ops.caches import cache_rows
from ragged_compile.ops.dropout import packed_seeds
from ragged_compile.ops.large_scores import largest_input, limit_for
from ragged_compile.ops.layout import Layout, Place, places_of
from ragged_compile.ops.row_expressions import ALL, NONE, LooksAhead, Need, reads_of, up_to
from ragged_compile.ops.select import Selection
from ragged_compile.ops.visibility import Comparison, MaskSpec
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Axes, Space, Tokens
from ragged_compile.passes.graph.mixer import Mixer, Packing, PairRead, PlanSpec, Port, RowRead, Sides
from ragged_compile.passes.graph.nodes import (
    Builder,
    ancestors,
    argument,
    descendants,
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
from ragged_compile.passes.mixers.attention_operands import find_attention
from ragged_compile.passes.mixers.attention_patterns import Operands, on_last_axis
from ragged_compile.passes.needs.partial_reads import Reader
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.needs.row_expressions import SelectInputs
from ragged_compile.passes.pack.builder import PackedBuilder
from ragged_compile.passes.pack.row_sets import RowSets

_TOKENS = 2  # This is the axis of the tokens in every operand.

# Every kind of attention gives these two reasons for staying padded.
NO_HIDDEN_KEY = Reason.NO_PADDING_MASK, "no mask hides a key of this attention"
VARYING_HEAD_SIZES = Reason.UNSUPPORTED_ATTENTION, "its head sizes vary with the batch's"


@dataclasses.dataclass(frozen=True)
class AttentionPlan(PlanSpec):
    """What an attention's plan is made from. The mask has no biases, so layers that differ in those alone share it."""

    has_mask = True

    mask: Mask
    queries: Space
    keys: Space
    # It is None unless the keys and values are read in place, as `Attention._sequence_pitch` explains.
    sequence_pitch: Any

    @staticmethod
    def _keys_read(needs: Needs, mixers: Sequence[Any]) -> Need:
        return functools.reduce(operator.or_, (mixer.keys_for(needs.of[mixer.output], needs) for mixer in mixers))

    def extra_rows(self, needs: Needs, mixers: Sequence[Mixer]) -> dict[Space, Need]:
        return {self.keys: self._keys_read(needs, mixers)} if self.sequence_pitch is None else {}

    def mask_spec(self, row_sets: RowSets, mixers: Sequence[Any]) -> MaskSpec:
        mask, inputs, ref = self.mask, row_sets.needs.inputs, row_sets.needs.inputs.ref
        answered = functools.reduce(operator.or_, (mixer.must_see_a_key(row_sets.needs) for mixer in mixers))
        return MaskSpec(
            query_space=row_sets.index(self.queries),
            key_space=row_sets.index(self.keys),
            keys=self._keys_read(row_sets.needs, mixers),
            queries=inputs.asking_queries(mask, row_sets.wide.get(self.queries, self.queries)),
            band=mask.band,
            comparisons=tuple(Comparison(op, ref(left), ref(right)) for op, left, right in mask.comparisons),
            pairs=ref(mask.pairs),
            shifts=tuple((ref(flag), ref(term)) for flag, term in mask.shifts),
            must_see_a_key=answered if mask.finite else NONE,
            fill=mask.fill,
            sequence_pitch=ref(self.sequence_pitch),
            source=source_line(mixers[0].node),
            kind=mask.describe(),
            limits_scores=any(mixer.score_limit for mixer in mixers),
            has_weak_fill=any(limit_for(mask.known_fill, value(mixer.given.query).dtype) for mixer in mixers),
        )


class MaskedAttention(Mixer):
    """The base of the attention mixers whose mask is read into a `Mask` at compile time."""

    kind, has_masks = "attention", True
    mask: Mask

    def visible(self, space: Space, inputs: SelectInputs) -> Need | None:
        return inputs.real_keys(self.mask, space) if inputs.axes.spaces_of(self)[1] is space else None

    def _visible_keys(self, needs: Needs) -> Need:
        return needs.inputs.visible_keys(self.mask, needs.axes.spaces_of(self)[1])

    @property
    def _makers_of_scores(self) -> list[fx.Node]:
        """The nodes through which a hidden key's row affects its score, apart from the mask itself."""
        return [*(port.node for port in self.ports() if port.is_key), *self.mask.biases]

    def _outliers(self, needs: Needs, score_limit: float) -> Need:
        """Returns the hidden keys that enter a layer or the attention with large values, such as -9999.

        Their scores are never computed, and could outweigh a finite fill. A value whose tokens aren't the keys' own
        counts as a whole. The model may also write such a value itself, by a mask.
        """
        analysis, keys, found = needs.analysis, needs.axes.spaces_of(self)[1], NONE
        makers = self._makers_of_scores if score_limit else []
        layers = ancestors(makers, lambda x: x in analysis.computed and x not in analysis.mixers)
        own_keys = set(makers).difference(self.mask.biases)  # They may come straight from an input, through no layer.
        entering = own_keys.union(*(node.all_input_nodes for node in layers)) & analysis.data - analysis.computed
        for node in (x for x in sorted(entering) if is_tensor(x) and value(x).is_floating_point()):
            own = needs.axes.tokens.get(node)
            tokens = own if own and own.space is keys else Tokens(keys, Layout(None, None))
            found |= needs.inputs.marked(node, tokens, least=largest_input(score_limit))
        for node in (x for x in sorted(layers & analysis.computed) if packet(x) in (aten.masked_fill, aten.where)):
            is_large = any(abs(number(item) or 0) >= largest_input(score_limit) for item in node.args[1:])
            for source in analysis.computed.intersection(node.all_input_nodes) if is_large else ():
                if source in needs.axes.tokens and needs.axes.tokens[source].space is keys:
                    found |= needs.inputs.outside(Reader(node, source, analysis, needs.inputs).rows_unmasked(), keys)
        return found & needs.inputs.outside(self._visible_keys(needs), keys)

    def _refuse_outliers(self, builder: PackedBuilder, score_limit: float, mask_index: int | None) -> None:
        """Makes a call run padded if it has any outliers. `reads` must have asked for them, so that `select` can."""
        row_sets, check = builder.row_sets, fx.node.has_side_effect(Selection.require_no_outliers)
        if (outliers := self._outliers(row_sets.needs, score_limit)) != NONE:
            rows = row_sets.index(row_sets.needs.axes.spaces_of(self)[1]), row_sets.kept(outliers)
            builder.once(check, builder.selection, *rows, mask_index, source_line(self.node))


class Attention(MaskedAttention):
    """One attention of the graph, whether it is an SDPA call or is spelled out as matmul, softmax, matmul."""

    takes_narrow_keys = True

    def __init__(self, given: Operands) -> None:
        self.given, self.problem = given, given.problem
        self.node = self.output = given.node
        self.mask = Mask()

    @classmethod
    def find(cls, build: Builder) -> list[Self]:
        return [cls(given) for given in find_attention(build)]

    def ports(self) -> list[Port]:
        keys = [Port(source, _TOKENS, is_key=True) for source in (self.given.key, self.given.value)]
        return [Port(self.node, _TOKENS), Port(self.given.query, _TOKENS), *keys]

    # Masks

    def read_masks(self, reader: MaskReader) -> None:
        given = self.given
        own = Mask(
            band=(None, 0) if given.is_causal else (None, None),
            finite=bool(given.softmax and (packet(given.softmax) is aten.softmax or given.fill > -math.inf)),
            known_fill=given.fill,
        )
        sizes = shape(given.query)[_TOKENS], shape(given.key)[_TOKENS]
        self.mask = reader.read(given.mask, own, sizes, self.node) if given.mask else own
        zeroed = functools.reduce(operator.and_, map(reader.hidden_by, given.zeroed if given.mask else ()), Mask())
        if given.zeroed and not (given.mask and self.mask.hides_all_of(zeroed)):
            detail = "its weights are masked again after the softmax, by another mask"
            self.problem, self.mask = Remark(Reason.UNSUPPORTED_ATTENTION, detail, source_line(self.node)), Mask()
        elif given.zeroed and zeroed.hides_all_of(self.mask) and not (self.mask.biases or self._shows_its_weights):
            # The zeroing after the softmax makes a query that sees no key give zeros after all.
            self.mask = dataclasses.replace(self.mask, finite=False)

    @property
    def _shows_its_weights(self) -> bool:
        """Whether anything but this attention reads its weights, or the log-sum-exp of its scores."""
        after_softmax = descendants(self.node.graph, lambda node: node is self.given.softmax)
        steps = ancestors(self.node.all_input_nodes, after_softmax.__contains__)
        return len(self.intermediates) > 1 or any(len(step.users) > 1 for step in steps)

    @property
    def score_limit(self) -> float:
        """The size of score up to which the mask's fill still hides its keys. It is 0 if the fill always does."""
        return limit_for(self.mask.fill, value(self.given.query).dtype)

    def must_see_a_key(self, needs: Needs) -> Need:
        """Returns the queries that would be wrong when packed if the mask hid all their keys.

        Under a finite fill, a query that sees no key averages them all, unless a sink takes its weight.
        """
        answered, flag = needs.answered[self], self.given.has_low_sink
        if flag is None or self.mask.biases:
            return answered
        return answered & needs.inputs.marked(flag, Tokens(needs.axes.spaces_of(self)[0], Layout(None, None)))

    @property
    def mask_source(self) -> fx.Node | None:
        return self.given.mask

    @property
    def read_by_select(self) -> list[fx.Node]:
        return [*self.mask.read_on_each_call, *filter(None, [self.given.has_low_sink])]

    def visible(self, space: Space, inputs: SelectInputs) -> Need | None:
        if self.problem:
            keys = inputs.axes.tokens.get(self.given.key)
            return ALL if keys and keys.space is space else None
        return super().visible(space, inputs)

    @property
    def may_be_causal(self) -> bool:
        return self.mask.may_be_causal

    def may_narrow(self, axes: Axes) -> bool:
        """Returns whether this is self-attention that has no padding mask and may be causal.

        Under a causal mask, a row depends only on earlier ones. A mask that is read by value may turn out causal.
        """
        if self.problem or any(term.makes_padding and term.axis == KEY for term in self.mask.terms):
            return False
        queries, keys = axes.spaces_of(self)
        may_hide_later_keys = self.mask.is_causal or bool(self.mask.pairs)
        return queries is keys and 1 not in (queries.sequences, queries.columns) and may_hide_later_keys

    def keys_for(self, need: Need, needs: Needs) -> Need:
        """Returns the keys that the queries in `need` may see."""
        keys = needs.axes.spaces_of(self)[1]
        visible = self._visible_keys(needs)
        # Only a need that depends on input values is worth narrowing to. A fixed column, such as the last, spares
        # nothing.
        if not (self.may_narrow(needs.axes) and reads_of([need])):
            return visible
        earlier = up_to(need, needs.inputs.index(keys))
        if self.mask.is_causal:
            return visible & earlier
        return visible & (earlier | Need.of(LooksAhead(needs.inputs.index(keys), needs.inputs.ref(self.mask.pairs))))

    def describe(self) -> str:
        return "" if self.problem else self.mask.describe()

    # Needs

    def refusal(self, needs: Needs) -> Remark | None:
        if self.problem:
            return self.problem
        where, (queries, keys) = source_line(self.node), needs.axes.spaces_of(self)
        need = needs.of[self.output]
        if self.keys_for(need, needs) == ALL and (queries is keys or not self._has_ragged_queries(need, needs)):
            return Remark(*NO_HIDDEN_KEY, where)
        if queries.columns == 1 and not self._only_keys_are_ragged(needs):
            return Remark(Reason.ONE_COLUMN, "there is one query in a sequence", where)
        if self not in needs.axes.fitting:
            return Remark(*VARYING_HEAD_SIZES, where)
        return None

    def _has_ragged_queries(self, need: Need, needs: Needs) -> bool:
        return bool(reads_of([need])) or needs.inputs.real_rows(needs.axes.spaces_of(self)[0]) != ALL

    def _only_keys_are_ragged(self, needs: Needs) -> bool:
        """Returns whether packing pays even if every query is needed.

        It does in cross-attention or pooling over padded keys, whose projections can then pack, and in a decode step.
        """
        (queries, keys), analysis = needs.axes.spaces_of(self), needs.analysis
        ragged = self._visible_keys(needs) != ALL
        packs = self.given.key in analysis.computed and needs.can_pack(self.given.key)
        return ragged and queries is not keys and (packs or (queries.columns == 1 and not analysis.learned))

    def reads(self, need: Need, needs: Needs) -> Packing | None:
        if need == ALL and not self._only_keys_are_ragged(needs):
            return None
        given = self.given
        queries, keys = (Tokens(space, space.layout(0, _TOKENS)) for space in needs.axes.spaces_of(self))
        visible = self.keys_for(need, needs)
        self._outliers(needs, self.score_limit)
        reads: list[RowRead | PairRead] = [RowRead(given.query, queries, need)]
        reads += [RowRead(source, keys, visible) for source in (given.key, given.value)]
        reads += [PairRead(bias, self._sides(bias, need, needs)) for bias in self.mask.biases]
        return Packing(need, [*reads, RowRead(given.sinks)] if given.sinks else reads)

    def _sides(self, node: fx.Node, need: Need, needs: Needs) -> Sides:
        """Returns the queries and the keys at which `node` is read, leaving out a side along which it broadcasts.

        `node` is [B, H, Q, K] or [B * H, Q, K].
        """
        (queries, keys), sizes = needs.axes.spaces_of(self), shape(node)
        sequence = None if queries.sequences == 1 else Place(0, shape(self.given.query)[1] if len(sizes) == 3 else 1)
        sides = [(queries, QUERY, need), (keys, KEY, self.keys_for(need, needs))]
        return tuple(
            (Tokens(space, Layout(sequence, Place(axis - 4 + len(sizes)))), rows)
            for space, axis, rows in sides
            if sizes[axis - 4] == space.columns != 1 and (sequence is None or sizes[0] != 1)
        )

    @property
    def intermediates(self) -> list[fx.Node]:
        """The softmax, and any log-sum-exp of the same scores. Neither reads a hidden key's score."""
        softmax = self.given.softmax
        users = operand(softmax).users if softmax else ()
        return [n for n in users if n is softmax or (packet(n) is aten.logsumexp and on_last_axis(n))]

    def reads_for(self, intermediate: fx.Node, need: Need, needs: Needs) -> PairRead | None:
        if self.given.sinks or self.refusal(needs):  # An attention that stays padded reads all the scores.
            return None
        sides = self._sides(operand(intermediate), need, needs)
        finite_scores = needs.analysis.computed.isdisjoint(self.mask.biases)
        fits = finite_scores and sides and sides[0][0] == needs.axes.tokens[intermediate]
        return PairRead(operand(intermediate), sides) if fits else None

    # Packing

    def plan(self, row_sets: RowSets) -> AttentionPlan:
        mask, keys = dataclasses.replace(self.mask, biases=()), row_sets.needs.axes.spaces_of(self)[1]
        keys = row_sets.set_of_keys(keys, (self.given.key, self.given.value))
        return AttentionPlan(mask, row_sets.tokens(self.node).space, keys, self._sequence_pitch(row_sets.needs))

    def _sequence_pitch(self, needs: Needs) -> Any:
        """Returns how many rows lie between one sequence's keys and the next's, or None if the keys are packed.

        Keys and values that exist only padded, as a cache does, are read in place through `cache_rows`.
        """
        sources, axes = (self.given.key, self.given.value), needs.axes
        queries, keys = axes.spaces_of(self)
        if keys is queries or not needs.packed.isdisjoint(sources) or needs.analysis.learned:
            return None
        pitches = {rules.quotient(*(expression(value(source).stride(dim)) for dim in (0, 2))) for source in sources}
        pitch = pitches.pop()
        usable = not pitches and pitch is not None and axes.can_compute(pitch)
        if not usable:
            return shape(sources[0])[1] * keys.columns  # This is the pitch of a contiguous cache.
        # With a pitch below its length, the cache can't be read in place, and `cache_rows` copies it.
        return pitch if axes.hint(pitch) >= axes.hint(keys.columns) else keys.columns

    @property
    def shares_prefixes(self) -> bool:
        return self.mask.is_plain_causal

    def emit(self, builder: PackedBuilder, plan: AttentionPlan) -> fx.Node:
        given, mask, index = self.given, self.mask, builder.row_sets.masks.index(plan)
        facts, settings, key_rows = builder.items(builder.once(Selection.plan_inputs, builder.selection, index), 3)
        planned = builder.items(builder.once(attention_ops.plan, facts, settings, plan.queries.device, key_rows), 2)
        q = builder.tokens_first(given.query, plan.queries, _TOKENS)
        k, v = (
            builder.tokens_first(source, plan.keys, _TOKENS)
            if plan.sequence_pitch is None
            else builder.call(cache_rows, builder.padded[source], builder.size(plan.sequence_pitch))
            for source in (given.key, given.value)
        )
        scores: dict[str, Any] = {"softcap": given.softcap} if given.softcap else {}
        if given.sinks:
            scores["sinks"] = builder.padded[given.sinks]
        if mask.biases or mask.shifts or mask.pairs or mask.comparisons:
            biases = map(builder.padded.get, mask.biases)
            scores["bias"] = builder.once(Selection.bias, builder.selection, index, *biases)
            scores["q_places"] = builder.once(places_of, builder.ask(Selection.rows, plan.queries))
            scores["k_places"] = builder.once(Selection.key_places, builder.selection, index)
        if given.dropout:
            seeds = (builder.padded[argument(given.dropout, name)] for name in ("row_seeds", "column_seeds"))
            query_rows = builder.ask(Selection.rows, plan.queries)
            key_places = builder.once(Selection.key_places, builder.selection, index)
            scores["dropout"] = argument(given.dropout, "dropout_p" if given.dropout is self.node else "p")
            scores["seed"] = builder.call(packed_seeds, *seeds, query_rows, key_places)
        if self.score_limit:
            scores["score_limit"] = self.score_limit
            self._refuse_outliers(builder, self.score_limit, index)
        run = builder.call(attention_ops.run, q, k, v, *planned, given.scale, builder.kernel, **scores)
        builder.mark_run(run, self, plan, planned, is_capturable=True)
        result = builder.call(operator.getitem, run, 0)
        builder.last_limited = result if self.score_limit else builder.last_limited
        return builder.as_output(result, self)

    def flops(self, size: Callable[[Any], int], packs: bool, ran: Any) -> tuple[int, int] | None:
        """Counts the operations, padded and as it ran. Padded attention computes every pair, as its mask is dense."""
        given = self.given
        if given.softmax and not packs:  # Its own matrix products are counted instead.
            return None
        per_pair = 2 * size(shape(given.query)[-1] + shape(given.value)[-1])
        whole = per_pair * size(math.prod(shape(self.node)[:-1]) * shape(given.key)[-2])
        return whole, per_pair * size(shape(self.node)[1]) * ran.pairs if ran else whole
