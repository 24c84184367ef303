"""The mixer for attention in a decode step. Here the *sequences* are packed: each unfinished one gets a row.

    K = cat([cache, k], 2); y = sdpa(q, K, V, mask)   ->   K = extended(cache); y' = step.run(q', k', v', K, V, plan)

The run writes the new entries itself, so no eager step lies between two layers. K is whole only after it, and so
nothing but attention, slices and the graph's results may read K.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.ops.decode import rooms
from ragged_compile.ops.decode import step as decode_step
from ragged_compile.ops.decode.plan import StepSpec
from ragged_compile.ops.large_scores import limit_for
from ragged_compile.ops.layout import Place
from ragged_compile.ops.row_expressions import Need
from ragged_compile.ops.select import Selection
from ragged_compile.ops.visibility import HIDES
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.gradients import learned_values
from ragged_compile.passes.graph.mixer import Mixer, Packing, PlanSpec, Port, RowRead
from ragged_compile.passes.graph.nodes import (
    Builder,
    ancestors,
    argument,
    arguments,
    has_effects,
    is_random,
    is_tensor,
    operand,
    shape,
    source_line,
    value,
)
from ragged_compile.passes.lower.mutation import final_writes, whole_of
from ragged_compile.passes.lower.recurrent_steps import spell_out_steps
from ragged_compile.passes.mixers.attention import Attention
from ragged_compile.passes.mixers.attention_operands import before_repeat
from ragged_compile.passes.mixers.attention_patterns import Operands
from ragged_compile.passes.mixers.gated_delta import GatedDelta
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.needs.row_expressions import SelectInputs
from ragged_compile.passes.pack.builder import PackedBuilder
from ragged_compile.passes.pack.row_sets import RowSets

_COLUMNS = 2  # This is the axis of the columns in every operand.


class Cache(NamedTuple):
    """The keys or the values that an attention reads, and how they follow from the cache that the graph was given."""

    node: fx.Node
    before: fx.Node  # This is the graph's input that `node` is made from.
    new: fx.Node | None = None  # These are the new entries. Cross-attention has none.
    column: fx.Node | None = None  # A cache of fixed size has its new entries written at this column.


def _before_views(node: fx.Node) -> fx.Node:
    """Returns the earliest node that `node` equals, looking back through views that cancel out.

    Spelled-out attention transposes and flattens its operands, and its pattern undoes that with further views.
    """
    found, sizes, part = node, shape(node), node
    own = places = [(Place(dim), size) for dim, size in enumerate(sizes) if size != 1]
    while part.target in (aten.permute.default, aten.reshape.default) and (links := rules.links_of(part)):
        part = operand(part)
        carried = [(links[part].to_operand(place, size), size) for place, size in places]
        if len(places := [(place, size) for place, size in carried if isinstance(place, Place)]) < len(own):
            break
        found = part if places == own and shape(part) == sizes else found
    return found


def _cache_of(node: fx.Node, writes: dict[Any, Any]) -> Cache | None:
    """Recognises `node` as an input cache that is left as it is, grows by a column, or has one column written.

    `writes` maps each input that the graph writes to its new contents.
    """
    column = None
    if node.op == "placeholder":
        return None if node in writes else Cache(node, node)
    if node.target is aten.cat.default and argument(node, "dim") % 4 == _COLUMNS and len(arguments(node)[0]) == 2:
        before, new = arguments(node)[0]
    elif node.target is aten.index_copy.default and argument(node, "dim") % 4 == _COLUMNS:
        before, _, column, new = arguments(node)
    elif node.target is aten.index_put.default and not argument(node, "accumulate"):
        before, (*skipped, column), new = arguments(node)[:3]
        if skipped != [None] * _COLUMNS or column is None or value(column).dtype.itemsize < 4:
            return None
    else:
        return None
    sizes = shape(node)
    is_entry = shape(new) == (*sizes[:_COLUMNS], 1, sizes[3]) and len(shape(before)) == 4
    is_input = whole_of(before).op == "placeholder" and value(before).dtype == value(new).dtype
    if column:
        fits = shape(column) == (1,) and writes.get(before) is node
    else:
        fits = whole_of(before) not in map(whole_of, writes)
    return Cache(node, before, new, column) if is_entry and is_input and fits else None


def _slices_of(node: fx.Node, used: set[fx.Node]) -> list[fx.Node] | None:
    """Returns the node and its slices along the columns, in order.

    Returns None if any other node in `used` reads them, apart from the graph's output and its write to the input.
    """
    found = [node]
    for part in found:
        for user in used.intersection(part.users):
            if user.target is aten.slice.Tensor and argument(user, "dim") % 4 == _COLUMNS:
                found.append(user)
            elif user.op != "output" and not (part is node and user.target is aten.copy_.default):
                return None
    return sorted(found)


@dataclasses.dataclass(frozen=True)
class DecodeSpec(PlanSpec):
    """What a decode step's plan is made from."""

    space: Space
    mask: fx.Node | None
    column: fx.Node | None
    blind_rows_are_zero: bool  # Whether a query that sees no key gives zeros, as it does in SDPA.
    score_limit: float

    def step_spec(self, row_sets: RowSets, mixers: Sequence[Mixer]) -> StepSpec:
        ref, source = row_sets.needs.inputs.ref, source_line(mixers[0].node)
        read = ref(self.mask), ref(self.column)
        return StepSpec(row_sets.index(self.space), *read, self.blind_rows_are_zero, source, self.score_limit)


class DecodeAttention(Mixer):
    """One attention that has a single query for each sequence, and reads its keys and values from caches."""

    kind, has_masks = "attention", True
    live: fx.Node  # It marks the sequences that haven't finished. `as_decode_step` sets it.

    def __init__(self, given: Operands, keys: Cache, values: Cache) -> None:
        self.given, self.caches = given, (keys, values)
        self.node = self.output = given.node
        self.written: list[fx.Node] = []  # These are the caches that it writes to, and their slices.
        self.own_caches: list[Cache] = []  # Nothing but attention reads these, or what they are made from.

    @classmethod
    def find(cls, build: Builder) -> list[Self]:
        """Finds none. `as_decode_step` makes these mixers from the attentions that have been found."""
        return []

    @classmethod
    def of(cls, given: Operands, writes: dict[Any, Any]) -> Self | None:
        """Returns the attention as a decode step's, or None if it isn't one query for each sequence over caches."""
        if given.problem or given.is_causal or given.zeroed or given.fill > HIDES or shape(given.query)[_COLUMNS] != 1:
            return None
        key, values = (before_repeat(_before_views(node)) for node in (given.key, given.value))
        if shape(key)[:3] == shape(values)[:3]:
            given = dataclasses.replace(given, key=key, value=values)
        return cls._over_caches(given, _cache_of(given.key, writes), _cache_of(given.value, writes))

    @classmethod
    def _over_caches(cls, given: Operands, keys: Cache | None, values: Cache | None) -> Self | None:
        if not (keys and values) or keys.column is not values.column or (keys.new is None) != (values.new is None):
            return None
        features = [shape(node)[dim] for node in (given.query, given.key, given.value) for dim in (1, 3)]
        return cls(given, keys, values) if all(isinstance(size, int) for size in features) else None

    @property
    def _entries(self) -> list[fx.Node]:
        return [cache.new for cache in self.caches if cache.new]

    @property
    def read_whole(self) -> list[fx.Node]:
        """The nodes that it reads padded: the caches as they were given, and any sinks."""
        return [*(cache.before for cache in self.caches), *filter(None, [self.given.sinks])]

    @property
    def planned_from(self) -> list[fx.Node]:
        return list(filter(None, (self.given.mask, self.caches[0].column)))

    @property
    def read_directly(self) -> list[fx.Node]:
        """The nodes that it touches once it is packed. The caches with their new entries aren't among them."""
        return [*(port.node for port in self.ports()), *self.read_whole, *self.planned_from]

    @property
    def results(self) -> tuple[fx.Node, ...]:
        return self.output, *self.written

    def ports(self) -> list[Port]:
        return [Port(node, 0) for node in (self.node, self.given.query, *self._entries)]

    @property
    def read_by_select(self) -> list[fx.Node]:
        return [self.live, *self.planned_from]

    def visible(self, space: Space, inputs: SelectInputs) -> Need | None:
        is_own = inputs.axes.spaces_of(self)[0] is space
        return inputs.marked(self.live, Tokens(space, space.layout(0, 0))) if is_own else None

    def describe(self) -> str:
        return "a decode step"

    def reads(self, need: Need, needs: Needs) -> Packing:
        """Adds every live sequence to `need`, since its cache entry must be written whatever reads the output."""
        tokens = needs.axes.tokens[self.output]
        rows = need | needs.inputs.marked(self.live, tokens)
        packed = [RowRead(port.node, tokens, rows) for port in self.ports()[1:]]
        return Packing(rows, [*packed, *map(RowRead, self.read_whole)])

    @property
    def caches_read_by_mask(self) -> dict[fx.Node, list[fx.Node]]:
        def grown(cache: Cache) -> list[fx.Node]:
            return [node for node in self.written if cache.node in ancestors([node], self.written.__contains__)]

        return {cache.before: grown(cache) for cache in self.own_caches}

    def plan(self, row_sets: RowSets) -> DecodeSpec:
        space = row_sets.tokens(self.output).space
        limit = limit_for(self.given.fill, value(self.given.query).dtype)
        return DecodeSpec(space, self.given.mask, self.caches[0].column, self.given.softmax is None, limit)

    def emit(self, builder: PackedBuilder, plan: DecodeSpec) -> fx.Node:
        given, space = self.given, plan.space
        tokens, rows = Tokens(space, space.layout(0, 0)), builder.ask(Selection.rows, space)
        planned = builder.once(Selection.decode_plan, builder.selection, list(builder.row_sets.steps).index(plan), rows)
        q, k, v = (
            node and builder.in_piece(space, None, aten.select.int, builder.on(node, tokens), _COLUMNS, 0)
            for node in (given.query, *(cache.new for cache in self.caches))
        )
        self._emit_caches(builder)
        scores: dict[str, Any] = {"softcap": given.softcap} if given.softcap else {}
        scores |= {"sinks": builder.padded[given.sinks]} if given.sinks else {}
        caches = (builder.padded[cache.node] for cache in self.caches)
        run = builder.call(decode_step.run, q, k, v, *caches, planned, given.scale, builder.kernel, **scores)
        builder.mark_run(run, self, plan, [planned], is_capturable=False)
        if plan.score_limit or (given.mask and value(given.mask).is_floating_point()):
            builder.last_limited = run
        spec = builder.form(self.output, tokens).packed
        run.meta["spec"] = dataclasses.replace(spec, shape=(*spec.shape[:_COLUMNS], spec.shape[3]))
        return builder.in_piece(space, spec, aten.unsqueeze.default, run, _COLUMNS)

    def _emit_caches(self, builder: PackedBuilder) -> None:
        """Adds the caches that the run will write to, and their slices.

        Layers may share a cache, and then each writes the same entries.
        """
        padded = builder.padded
        for node, before, new, column in self.caches:
            if new and node not in padded:
                padded[node] = padded[before] if column else builder.call(rooms.extended, padded[before])
        for node in (node for node in self.written if node not in padded):
            args = fx.map_arg(node.args, lambda x: padded[x] if is_tensor(x) else builder.size(expression(value(x))))
            padded[node] = builder.call(node.target, *args)

    def flops(self, size: Callable[[Any], int], packs: bool, ran: Any) -> tuple[int, int] | None:
        return Attention(self.given).flops(size, packs, ran)


def _used_nodes(graph: fx.Graph, steps: Sequence[DecodeAttention]) -> set[fx.Node]:
    """Returns the nodes that are still used once each attention reads only what its mixer says."""
    sources = {step.node: step.read_directly for step in steps}
    used, pending = set(), [node for node in graph.nodes if node.op != "placeholder" and has_effects(node)]
    while pending:
        if (node := pending.pop()) not in used:
            used.add(node)
            pending += sources.get(node, node.all_input_nodes)
    return used


def _claim_caches(graph: fx.Graph, steps: Sequence[DecodeAttention]) -> bool:
    """Returns whether the attentions can write their caches themselves, with no other reader seeing a difference.

    It also fills in each one's `written` and `own_caches`.
    """
    used, attentions = _used_nodes(graph, steps), {step.node for step in steps}
    if not attentions <= used or not attentions.isdisjoint(ancestors(x for step in steps for x in step.planned_from)):
        return False
    for step in steps:
        for cache in (cache for cache in step.caches if cache.new):
            readers = used.intersection(cache.before.users) - {cache.node}
            is_read_before = cache.column and any(reader.target is not aten.copy_.default for reader in readers)
            if is_read_before or (slices := _slices_of(cache.node, used - attentions)) is None:
                return False
            step.written += slices
        read_directly = set(step.read_directly)
        if any(cache.node in read_directly for other in steps for cache in other.caches if cache.new):
            return False
    read_otherwise = {
        x for step in steps for x in (*(port.node for port in step.ports()), *step.planned_from, step.given.sinks)
    }
    for step in steps:
        for cache in step.caches:
            readers = used.intersection(cache.before.users) - attentions - {cache.node}
            if cache.before.op == "placeholder" and not (cache.column or readers or cache.before in read_otherwise):
                step.own_caches.append(cache)
    return True


def as_decode_step(build: Builder, mixers: list[Mixer]) -> list[Mixer]:
    """Returns the mixers as a decode step's, if each attention has one query for each sequence, over a cache.

    Otherwise it returns them as they are.
    """
    graph, writes = build.graph, final_writes(build.graph)
    found = [DecodeAttention.of(mixer.given, writes) for mixer in mixers if isinstance(mixer, Attention)]
    steps = [step for step in found if step]
    others = [mixer for mixer in mixers if not isinstance(mixer, Attention)]
    if not steps or len(steps) < len(found) or learned_values(graph) or any(map(is_random, graph.nodes)):
        return mixers
    if not all(isinstance(mixer, GatedDelta) and shape(operand(mixer.node))[1] == 1 for mixer in others):
        return mixers
    if not _claim_caches(graph, steps):
        return mixers
    build.before(next(node for node in graph.nodes if node.op != "placeholder"), like=steps[0].node)
    live = functools.cache(lambda count: build.call(decode_step.live_sequences, build.size(count)))
    for step in steps:
        step.live = live(shape(step.node)[0])
        for node in step.written:
            # `rooms.extended` may return a view of a larger buffer, which must not be copied to make it contiguous.
            node.meta.pop("contiguous_output", None)
    spell_out_steps(build)
    return [*steps]
