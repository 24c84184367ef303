"""Decides which rows each packed node runs on, and so what `select` must find.

A space's nodes share one row set, the union of their needs, so that its layers make equal pieces. The exception
is a model's last nodes, where they need only a row per sequence or the labelled rows. Those get a narrow set.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

from torch import fx

from ragged_compile._compat import expression
from ragged_compile.ops.row_expressions import ALL, NONE, Atom, Embedded, Gathered, Marked, Need, Picked
from ragged_compile.ops.select import Selector, SpaceSpec
from ragged_compile.ops.visibility import Comparison, MaskSpec
from ragged_compile.passes import rules
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.nodes import packet, shape, source_line, value
from ragged_compile.passes.masks.terms import Mask
from ragged_compile.passes.mixers.attention import Attention
from ragged_compile.passes.needs.propagate import Needs


class PlanKey(NamedTuple):
    """Layers that differ only in their biases share a plan."""

    mask: Mask
    queries: Space
    keys: Space
    row_pitch: Any  # see MaskSpec


def _is_labels(atom: Atom) -> bool:
    return isinstance(atom, Marked) and atom.mark != 0


def _is_sparse(atom: Atom) -> bool:
    return isinstance(atom, Picked | Gathered) or (isinstance(atom, Embedded) and atom.inner == ALL) or _is_labels(atom)


class RowSets:
    def __init__(self, needs: Needs, specialises: bool) -> None:
        """Without `specialises` there are no narrow sets and no shared prefixes, as neither suits a CUDA graph."""
        self.needs, self.specialises = needs, specialises
        self._analysis, self._axes = needs.analysis, needs.analysis.axes
        self.members = dict.fromkeys(self._axes.spaces, NONE)
        self.wide: dict[Space, Space] = {}  # of each narrow set
        self._narrowed: dict[fx.Node, Space] = {}
        packed = sorted(needs.packed)
        for space in self._axes.spaces:
            own = [node for node in packed if self._axes.tokens[node].space is space]
            self.members[space] = functools.reduce(operator.or_, map(needs.rows_run, own), NONE)
            if specialises:
                self._add_narrow_set(space, own)
        self.plans: dict[PlanKey, list[fx.Node]] = {}
        for node in packed:
            if attention := self._analysis.attentions.get(node):
                key = self.plan_key(attention)
                if key.row_pitch is None:
                    self.members[key.keys] |= needs.inputs.visible_keys(key.mask, key.keys)
                self.plans.setdefault(key, []).append(node)
        self._kept: dict[Need, int] = {}

    def _add_narrow_set(self, space: Space, nodes: list[fx.Node]) -> None:
        """A node's operands are needed wherever it is, so no wide node reads a narrow one."""
        sparse = [n for n in nodes if all(any(map(_is_sparse, term)) for term in self.needs.rows_run(n).terms)]
        if len(sparse) < len(nodes) and any(packet(node) in rules.MATRIX_PRODUCTS for node in sparse):
            narrow = Space(space.rows, space.columns, space.device)
            self.members[narrow] = functools.reduce(operator.or_, map(self.needs.rows_run, sparse))
            self.wide[narrow] = space
            self._narrowed |= dict.fromkeys(sparse, narrow)

    def tokens(self, node: fx.Node) -> Tokens:
        space, layout = self._axes.tokens[node]
        return Tokens(self._narrowed.get(node, space), layout)

    def index(self, space: Space) -> int:
        return list(self.members).index(space)

    def is_tiny(self, space: Space) -> bool:
        """About a row per sequence, which isn't worth compiling for."""
        return space in self.wide and not any(_is_labels(atom) for term in self.members[space].terms for atom in term)

    def kept(self, need: Need) -> int:
        """The number by which the graph names `need` to its `Selection`."""
        return self._kept.setdefault(need, len(self._kept))

    def plan_key(self, attention: Attention) -> PlanKey:
        mask = dataclasses.replace(self._analysis.masks[attention.node], biases=())
        keys = self._axes.attention_spaces(attention)[1]
        return PlanKey(mask, self.tokens(attention.node).space, keys, self._row_pitch(attention, keys))

    def _row_pitch(self, attention: Attention, keys: Space) -> Any:
        """Keys and values that exist only padded, as a cache does, are read where they lie."""
        sources = attention.key, attention.value
        apart = keys is not self._axes.attention_spaces(attention)[0]
        if not apart or not self.needs.packed.isdisjoint(sources) or self._analysis.learned:
            return None
        pitches = {rules.quotient(*(expression(value(source).stride(dim)) for dim in (0, 2))) for source in sources}
        pitch = pitches.pop()
        usable = not pitches and pitch is not None and self._axes.can_compute(pitch)
        if not usable:
            return shape(sources[0])[1] * keys.columns  # that of a contiguous cache
        return pitch if self._axes.hint(pitch) >= self._axes.hint(keys.columns) else keys.columns  # or it is copied

    def may_share_prefixes(self, space: Space) -> bool:
        """Whether a token's values follow from the gathered inputs of its own row, up to itself."""
        analysis = self._analysis
        plans = [key for key in self.plans if space in (key.keys, self.wide.get(key.queries, key.queries))]
        masks = [analysis.masks[node] for key in plans for node in self.plans[key]]
        if not (self.specialises and plans and space.device.type == "cpu" and space.rows != 1):
            return False
        if (
            analysis.is_random
            or analysis.learned
            or any(scan.output in self.needs.packed for scan in analysis.scans.values())
        ):
            return False
        own = all(key.keys is space is self.wide.get(key.queries, key.queries) for key in plans)
        return own and all(mask.is_plain_causal for mask in masks)

    def selector(self) -> Selector:
        ref = self.needs.inputs.ref
        masks = tuple(self._mask_spec(key, nodes) for key, nodes in self.plans.items())
        spaces = tuple(
            SpaceSpec(ref(space.rows), ref(space.columns), space.device, need, space in self.wide)
            for space, need in self.members.items()
        )
        decodes = all(space.columns == 1 for space, need in self.members.items() if need != NONE)
        return Selector(spaces, masks, tuple(self._kept), decodes)

    def _mask_spec(self, key: PlanKey, nodes: list[fx.Node]) -> MaskSpec:
        mask, inputs, ref = key.mask, self.needs.inputs, self.needs.inputs.ref
        answered = functools.reduce(operator.or_, (self.needs.answered[node] for node in nodes))
        return MaskSpec(
            query_space=self.index(key.queries),
            key_space=self.index(key.keys),
            keys=inputs.visible_keys(mask, key.keys),
            queries=inputs.asking_queries(mask, self.wide.get(key.queries, key.queries)),
            band=mask.band,
            comparisons=tuple(Comparison(op, ref(left), ref(right)) for op, left, right in mask.comparisons),
            pairs=ref(mask.pairs),
            shifts=tuple((ref(flag), ref(term)) for flag, term in mask.shifts),
            must_see_a_key=answered if mask.finite else NONE,
            row_pitch=ref(key.row_pitch),
            source=source_line(nodes[0]),
            kind=mask.describe(),
        )
