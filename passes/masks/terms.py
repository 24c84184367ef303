"""Reads each mask by meaning, as a conjunction of small terms.

    where(keep[:, None, None, :] & (k <= q), 0, -inf)   ->   Mask(terms={keep}, band=(None, 0))

Terms over keys alone or queries alone cost O(B*S), and comparisons of positions become a band, so the dense mask is
never built. Whatever else depends on both query and key is *read by value*: it stays a dense tensor, whose contents are
inspected on each call.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile._compat import aten
from ragged_compile.ops.visibility import HIDES, Comparison
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import (
    Builder,
    ancestors,
    arguments,
    is_random,
    is_tensor,
    operand,
    packet,
    shape,
    value,
)
from ragged_compile.passes.masks.broadcast import HEAD, KEY, QUERY, MaskAxes
from ragged_compile.passes.masks.constants import cases_of, constant_of, truth_table
from ragged_compile.passes.masks.probes import probes_of
from ragged_compile.passes.rules import Op, is_a

_AND = (aten.__and__, aten.logical_and, aten.bitwise_and, aten.mul)
_OR = (aten.__or__, aten.logical_or, aten.bitwise_or)
# Each comparison `a op b` is given as inclusive bounds on a - b.
_COMPARISONS = {aten.le: (None, 0), aten.lt: (None, -1), aten.ge: (0, None), aten.gt: (1, None)}
_OPERATORS = {getattr(aten, name): name for name in ("eq", "ne", "le", "lt", "ge", "gt")}
_NEGATED = {"eq": "ne", "ne": "eq", "le": "gt", "lt": "ge", "ge": "lt", "gt": "le"}
_SWAPPED = {"eq": "eq", "le": "ge", "lt": "gt", "ge": "le", "gt": "lt"}

Band = tuple[int | None, int | None]  # These are inclusive bounds on key - query, with None for no bound.


def _side_of(node: fx.Node) -> int | None:
    """Returns KEY or QUERY if the node marks tokens of that side alone, and None if it must be read pair by pair."""
    _, heads, queries, keys = shape(node)
    if heads != 1 or (queries != 1 and keys != 1):
        return None
    return QUERY if keys == 1 else KEY


@dataclasses.dataclass(frozen=True)
class Term:
    """One condition of a mask: a (query, key) pair is visible only where `node` equals `visible`."""

    node: fx.Node
    visible: bool
    # Whether the keys that it hides count as padding. They do if it depends on input values, and if the only keys that
    # it hides by position alone are those that `probes` hide.
    makes_padding: bool
    probes: tuple[fx.Node, ...] = dataclasses.field(default=(), compare=False)  # `probes_of` builds these.

    @property
    def axis(self) -> int | None:
        """KEY or QUERY if the term marks tokens of that side alone; None if it must be read pair by pair."""
        return _side_of(self.node)


@dataclasses.dataclass(frozen=True)
class Mask:
    """What a mask means. A query sees a key only if all the terms, the band and all the comparisons allow it.

    `a & b` is the mask that applies both.
    """

    terms: frozenset[Term] = frozenset()
    band: Band = (None, None)
    comparisons: frozenset[Comparison] = frozenset()
    finite: bool = False  # Whether a query that sees no key gives something other than zeros.
    # Each is a flag and an additive term. The flag says whether the term also acts as a bias on this call.
    shifts: tuple[tuple[fx.Node, fx.Node], ...] = ()
    biases: tuple[fx.Node, ...] = ()
    known_fill: float = float("-inf")  # This is the highest value with which the graph itself hides a key.
    pairs: fx.Node | None = None  # It joins the terms that are read pair by pair. `MaskReader.read` sets it last.

    def __and__(self, other: "Mask") -> "Mask":
        lows, highs = ([e for e in edges if e is not None] for edges in zip(self.band, other.band, strict=True))
        return Mask(
            self.terms | other.terms,
            (max(lows, default=None), min(highs, default=None)),
            self.comparisons | other.comparisons,
            self.finite or other.finite,
            self.shifts + other.shifts,
            self.biases + other.biases,
            max(self.known_fill, other.known_fill),
        )

    @property
    def fill(self) -> float:
        """The highest value that may hide a key. A bias as large would show the key again."""
        return HIDES if self.shifts else self.known_fill

    @property
    def read_on_each_call(self) -> list[fx.Node]:
        """The nodes that `select` must read to know this mask on a call."""
        nodes = [node for term in self.terms for node in (term.node, *term.probes)]
        nodes += [side for each in self.comparisons for side in each[1:]]
        return nodes + [node for shift in self.shifts for node in shift] + ([self.pairs] if self.pairs else [])

    @property
    def is_positional(self) -> bool:
        """Whether positions alone may hide a key."""
        return bool(
            self.band != (None, None) or self.comparisons or any(t.probes or not t.makes_padding for t in self.terms)
        )

    @property
    def is_causal(self) -> bool:
        return self.band[1] is not None and self.band[1] <= 0

    @property
    def may_be_causal(self) -> bool:
        """Whether it may hide each query's later keys.

        A term that is read by value could be anything, unless it only multiplies the queries' marks by the keys'.
        """
        is_ordered = self.band[1] in (0, -1) or any(each.op != "eq" for each in self.comparisons)
        return is_ordered or not all(_is_outer_product(term.node) for term in self.terms)

    @property
    def is_plain_causal(self) -> bool:
        """Whether each query sees all the unpadded keys up to itself, with no other condition and no bias."""
        extras = self.comparisons or self.shifts or self.biases
        return self.band == (None, 0) and not extras and all(term.axis == KEY for term in self.terms)

    def hides_all_of(self, other: "Mask") -> bool:
        """Returns whether this mask already has every condition of `other`, and so hides all that it hides."""
        both = self & other
        return (both.terms, both.band, both.comparisons) == (self.terms, self.band, self.comparisons)

    def describe(self) -> str:
        parts = ["key padding"] * any(term.axis == KEY for term in self.terms)
        if self.band != (None, None):
            parts.append("causal" if self.band == (None, 0) else "window")
        parts += sorted({"groups" if each.op == "eq" else "ordered" for each in self.comparisons})
        return " + ".join(parts + ["read by value"] * bool(self.pairs) + ["bias"] * bool(self.biases)) or "no mask"


def _is_outer_product(node: fx.Node) -> bool:
    """Returns whether the node only combines marks on queries with marks on keys, as `q_keep & k_keep` does."""
    if 1 in shape(node)[QUERY:] or len(shape(node)) < 2:
        return True
    varying = [part for part in node.all_input_nodes if is_tensor(part) and constant_of(part) is None]
    keeps_form = packet(node) in _AND or (len(varying) == 1 and rules.rule_of(node) is rules.pointwise)
    return keeps_form and all(map(_is_outer_product, varying))


def _only_hides(mask: Mask) -> bool:
    return not (mask.biases or mask.shifts)


class MaskReader:
    """Turns the mask tensors of one graph into `Mask`s.

    `from_inputs` holds the nodes that depend on the call's tensors. `computed` holds those that can't be read when the
    plan is made: the activations, and the nodes with a gradient, which such a read would lose.
    """

    def __init__(self, build: Builder, from_inputs: set[fx.Node], computed: set[fx.Node]) -> None:
        self._build, self._axes = build, MaskAxes(build)
        self._from_inputs, self._computed = from_inputs, computed
        self._known: dict[fx.Node, Mask] = {}
        self._joined: dict[Any, fx.Node] = {}

    def read(self, node: fx.Node, own: Mask, sizes: tuple[Any, Any], reader: fx.Node) -> Mask:
        """Returns the meaning of the mask tensor `node`, joined with the mixer's `own` mask.

        `sizes` are the numbers of queries and of keys. New nodes are inserted before `reader`.
        """
        self._build.before(reader)
        if node not in self._known:
            root = self._axes.of(node)
            is_boolean = value(root).dtype == torch.bool
            self._known[node] = self._where(root, True) if is_boolean else self._additive(root)
        mask = own & self._known[node]
        return dataclasses.replace(mask, pairs=self._pairs(mask, sizes))

    def hidden_by(self, node: fx.Node) -> Mask:
        """Returns the mask that hides the pairs at which the boolean `node` is true."""
        return self._where(self._axes.of(node), False)

    def _pairs(self, mask: Mask, sizes: tuple[Any, Any]) -> fx.Node | None:
        """Joins the terms that are read pair by pair into one dense boolean node. Returns None if there are none."""
        terms = tuple(sorted((term for term in mask.terms if term.axis is None), key=lambda term: term.node))
        if terms and (terms, sizes) not in self._joined:
            call = self._build.call
            shown = [term.node if term.visible else call(aten.logical_not.default, term.node) for term in terms]
            joined = functools.reduce(functools.partial(call, aten.logical_and.default), shown)
            self._joined[terms, sizes] = call(aten.expand.default, joined, [-1, -1, *self._build.sizes(sizes)])
        return self._joined.get((terms, sizes))

    def _where(self, node: fx.Node, visible: bool) -> Mask:
        """Returns the mask that shows the pairs where the boolean `node` equals `visible`."""
        condition, values = cases_of(node) or (node, None)
        if condition is not node and values is not None:
            shown = (values == visible).expand(2).tolist()
            if all(shown):
                return Mask()
            if condition is not None and any(shown):
                return self._where(condition, shown[1])
        tensors = filter(is_tensor, arguments(node))
        operands = [item for item in tensors if shape(item) and value(item).dtype == torch.bool]
        if packet(node) in _AND + _OR and len(operands) == 2:
            first, second = (self._where(item, visible) for item in operands)
            if (packet(node) in _AND) == visible:
                return first & second
            # Either side shows a pair. Only what both sides demand is known to make padding.
            positional = first.is_positional or second.is_positional
            return Mask(first.terms & second.terms) & self._term(node, visible, not positional)
        if packet(node) is aten.where and len(operands) == 3 and constant_of(node.args[2]) is (not visible):
            return self._where(operand(node), True) & self._where(operand(node, 1), visible)
        if (table := truth_table(node)) and (mask := self._conjunction(table[0], table[1] == visible)):
            return mask
        return self._positional(node, visible) or self._comparison(node, visible) or self._term(node, visible)

    def _conjunction(self, columns: dict[fx.Node, Tensor], shown: Tensor) -> Mask | None:
        """Returns the mask for a truth table whose `shown` cases are just those in which some conditions all hold."""
        demanded = [(node, bool(cases[shown][0])) for node, cases in columns.items() if len(cases[shown].unique()) == 1]
        if not demanded or int(shown.sum()) != 2 ** (len(columns) - len(demanded)):
            return None
        return functools.reduce(Mask.__and__, (self._where(*literal) for literal in demanded))

    def _term(self, node: fx.Node, visible: bool, may_pad: bool = True) -> Mask:
        """Returns a mask that keeps `node` whole, as one term, and decides whether that term makes padding."""
        term = Term(node, visible, may_pad and self._is_from_inputs(node) and not self._is_chosen(node))
        within = ancestors([node], lambda part: rules.rule_of(part) is rules.pointwise)
        parts = {source for part in within for source in part.all_input_nodes if self._is_full_rank(source)}
        mixed = any(shape(part)[QUERY:] != (1, 1) and not self._is_from_inputs(part) for part in parts)
        if term.makes_padding and term.axis is None and mixed:  # A key that it hides may be hidden by position.
            return Mask(frozenset([Term(node, visible, False)])) & self._zero_factor(node, visible)
        probes = probes_of(node, self._from_inputs, self._build) if term.makes_padding else ()
        return Mask(frozenset([dataclasses.replace(term, probes=probes)]))

    def _is_from_inputs(self, node: fx.Node) -> bool:
        return not self._from_inputs.isdisjoint(ancestors([node]))

    def _is_chosen(self, node: fx.Node) -> bool:
        """Returns whether chance or the model's own scores decide the node, as in DropKey and top-k attention.

        A key that is hidden in that way is a real token, and not padding.
        """
        return any(is_random(x) or (x in self._computed and is_a(x, Op.MATMUL)) for x in ancestors([node]))

    def _zero_factor(self, node: fx.Node, visible: bool) -> Mask:
        """Finds the key padding within `f(keep * pattern)`: if f(0) hides a key, so does every zero of `keep`."""
        steps = []
        while len(varying := [part for part in node.all_input_nodes if constant_of(part) is None]) == 1:
            if rules.rule_of(node) is not rules.pointwise or not is_tensor(varying[0]):
                return Mask()
            steps.append(node)
            node = varying[0]
        keys = [part for part in varying if self._is_full_rank(part) and _side_of(part) == KEY]
        if packet(node) is not aten.mul or not keys:
            return Mask()
        result = torch.zeros(1, dtype=value(node).dtype, device="cpu")
        for step in reversed(steps):
            known = {part: (cases_of(part) or (None, result))[1] for part in step.all_input_nodes if part is not node}
            args, kwargs = fx.map_arg((step.args, step.kwargs), (known | {node: result}).__getitem__)
            result, node = step.target(*args, **kwargs), step  # type: ignore[operator]
        hides = bool(result.flatten()[0]) != visible
        return self._where(self._build.cast(keys[0], torch.bool), True) if hides else Mask()

    @staticmethod
    def _comparison(node: fx.Node, visible: bool) -> Mask | None:
        """Reads a comparison of the keys' integers with the queries', such as chunks, documents or cache offsets."""
        op = _OPERATORS.get(packet(node)) if len(node.args) == 2 else None
        op = op if visible or op is None else _NEGATED[op]
        sides = [item for item in arguments(node) if is_tensor(item) and len(shape(item)) == 4]
        if op in (None, "ne") or len(sides) != 2 or any(value(side).is_floating_point() for side in sides):
            return None
        for (keys, queries), oriented in ((sides, op), (sides[::-1], _SWAPPED[str(op)])):
            if _side_of(keys) == KEY and _side_of(queries) == QUERY and shape(queries)[QUERY] != 1:
                return Mask(comparisons=frozenset([Comparison(str(oriented), keys, queries)]))
        return None

    def _affine(self, item: Any) -> tuple[int, int, int] | None:
        """Returns (a, b, c) such that the item is a * key + b * query + c, or None if it has no such form."""
        if type(constant := constant_of(item)) is int:
            return 0, 0, constant
        if not is_tensor(item) or value(item).dtype not in (torch.int32, torch.int64):
            return None
        if item in self._axes.positions:
            return {KEY: (1, 0, 0), QUERY: (0, 1, 0)}.get(self._axes.positions[item])
        if packet(item) is aten.to:
            return self._affine(item.args[0])
        if packet(item) in (aten.add, aten.sub) and len(item.args) == 2 and not item.kwargs:
            return self._sum(item.args[0], item.args[1], sign=1 if packet(item) is aten.add else -1)
        return None

    def _sum(self, left: Any, right: Any, sign: int) -> tuple[int, int, int] | None:
        a, b = self._affine(left), self._affine(right)
        return (a[0] + sign * b[0], a[1] + sign * b[1], a[2] + sign * b[2]) if a and b else None

    def _positional(self, node: fx.Node, visible: bool) -> Mask | None:
        """Reads a comparison of positions that is a band, or that always holds. Returns None for anything else."""
        if packet(node) not in _COMPARISONS:
            return None
        low, high = _COMPARISONS[packet(node)]
        if not visible:
            low, high = (None if high is None else high + 1), (None if low is None else low - 1)
        left, right = node.args
        if packet(operand(node)) is aten.abs and type(limit := constant_of(right)) is int and high is not None:
            difference, low, high = self._affine(operand(node).args[0]), -limit - high, limit + high
        else:
            difference = self._sum(left, right, sign=-1)
        if difference is None:
            return None
        if min(difference[:2]) >= 0 and high is None and low is not None and difference[2] >= low:
            return Mask()  # transformers starts a bidirectional mask from `query >= 0`.
        if difference[:2] not in ((1, -1), (-1, 1)):
            return None
        sign, _, offset = difference
        first, second = (None if edge is None else sign * (edge - offset) for edge in (low, high))
        return Mask(band=(first, second) if sign == 1 else (second, first))

    def _additive(self, node: fx.Node) -> Mask:
        """Reads a mask that is added to the scores, and separates the keys that it hides from any bias."""
        if cases := cases_of(node):
            condition, values = cases
            if not values.any():
                return Mask()
            for shown in (False, True):
                if condition is not None and values[int(shown)] == 0 and values[int(not shown)] <= HIDES:
                    return self._hiding(condition, shown, values[int(not shown)].item())
            return Mask(biases=(node,))
        op, args = packet(node), arguments(node)
        if op is aten.minimum and all(map(self._is_full_rank, args)) and self._computed.isdisjoint(ancestors([node])):
            return self._lower_of(node)
        is_floor = op in (aten.clamp, aten.clamp_min) and len(args) == 2 and (constant_of(args[1]) or 0) <= HIDES
        # The clamp only keeps a sum of fills from overflowing.
        if is_floor and _only_hides(mask := self._additive(operand(node))):
            return mask & Mask(finite=True, known_fill=constant_of(args[1]))
        if op is aten.to and value(operand(node)).is_floating_point():
            mask, cast = self._additive(operand(node)), functools.partial(self._build.cast, dtype=value(node).dtype)
            shifts = tuple((flag, cast(term)) for flag, term in mask.shifts)
            return dataclasses.replace(mask, biases=tuple(map(cast, mask.biases)), shifts=shifts)
        if op in (aten.add, aten.sub) and len(args) == 2 and not node.kwargs and all(map(self._is_full_rank, args)):
            if op is aten.add:
                return self._additive(operand(node)) & self._additive(operand(node, 1))
            if self._is_bias(operand(node, 1)):
                return self._additive(operand(node)) & Mask(biases=(self._build.call(aten.neg.default, args[1]),))
        if op in (aten.where, aten.masked_fill) and len(args) == 3:
            test, if_true, if_false = args if op is aten.where else (args[1], args[2], args[0])
            for shown, kept, other in ((True, if_true, if_false), (False, if_false, if_true)):
                fill = constant_of(other)
                if fill is not None and fill <= HIDES and self._is_full_rank(test):
                    if constant_of(kept) == 0:
                        return self._hiding(test, shown, fill)
                    if self._is_full_rank(kept):
                        return self._hiding(test, shown, fill) & self._additive(kept)
        return Mask(biases=(node,)) if self._is_bias(node) else self._by_value(node)

    def _lower_of(self, node: fx.Node) -> Mask:
        """Reads the `minimum` of two additive masks. What either side hides stays hidden.

        Unless both sides hold nothing but fills and zeros, the rest is read by value.
        """
        sides = [self._additive(operand(node, at)) for at in (0, 1)]
        unbiased = (dataclasses.replace(side, shifts=()) for side in sides if not side.biases)
        hiding = functools.reduce(Mask.__and__, unbiased, Mask())
        return hiding if all(map(_only_hides, sides)) else hiding & self._by_value(node)

    @staticmethod
    def _is_full_rank(item: Any) -> bool:
        return is_tensor(item) and value(item).ndim == 4

    def _is_bias(self, node: fx.Node) -> bool:
        """Returns whether to treat an additive term as a bias, and not look in it for hidden keys.

        A bias is in `computed`, or differs between heads without being a dense mask that the caller gave. Reading such
        a term by value would need packed rows or cost too much, and it is rarely a mask.
        """
        sources = ancestors([node])
        given = all(packet(source) is not aten.arange and not source.meta.get("is_state") for source in sources)
        given = given and 1 not in shape(node)[QUERY:] and not self._from_inputs.isdisjoint(sources)
        return not self._computed.isdisjoint(sources) or (shape(node)[HEAD] != 1 and not given)

    def _hiding(self, condition: Any, shown: bool, fill: float) -> Mask:
        return self._where(condition, shown) & Mask(finite=fill != float("-inf"), known_fill=fill)

    def _by_value(self, node: fx.Node) -> Mask:
        """Reads an additive term of no known form. It hides keys where it is low enough, and may be a bias too."""
        call = self._build.call
        hidden = call(aten.le.Scalar, node, HIDES)
        # It is also a bias if some nonzero element hides nothing. Counting finds that out with no copy.
        shifted = call(aten.ne.Tensor, *(call(aten.count_nonzero.default, x) for x in (node, hidden)))
        return self._term(hidden, False) & Mask(finite=True, shifts=((shifted, node),))
