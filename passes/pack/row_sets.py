"""Decides which rows each packed node runs on, and so what `select` must find.

A space's nodes share one row set, the union of their needs, so that its layers make equal pieces. The exception
is a model's last nodes, where they need only a row per sequence or the labelled rows. Those get a narrow set.
Where a caller reads every row, the narrow set holds the real tokens instead, since only those need keys and values.
"""

import functools
import operator
from collections.abc import Iterable

from torch import fx

from ragged_compile.ops.boundary import Boundary
from ragged_compile.ops.row_expressions import ALL, NONE, Atom, Embedded, Gathered, Marked, Need, Picked
from ragged_compile.ops.select import Selector, SpaceSpec
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.mixer import Mixer, PlanSpec
from ragged_compile.passes.graph.nodes import ancestors
from ragged_compile.passes.needs.propagate import Needs
from ragged_compile.passes.rules import Op, is_a


def _is_labels(atom: Atom) -> bool:
    """Returns whether the atom is a loss's labelled rows. Only those are marked by a nonzero value, `ignore_index`."""
    return isinstance(atom, Marked) and atom.mark != 0


def _is_sparse(atom: Atom) -> bool:
    """Returns whether the atom picks out few rows: indexed ones, fixed columns, or the labelled ones."""
    return isinstance(atom, Picked | Gathered) or (isinstance(atom, Embedded) and atom.inner == ALL) or _is_labels(atom)


class RowSets:
    """The row sets of one variant, and its mixers' plans. A `Space` stands for each row set, narrow ones included.

    `specialises` is off for a graph that runs under CUDA graphs. No prefixes are then shared, and a narrow set begins
    only after the last mixer, so that every mixer keeps a plan of one size.
    """

    def __init__(self, needs: Needs, specialises: bool) -> None:
        self.needs, self.specialises = needs, specialises
        self._analysis, self._axes = needs.analysis, needs.analysis.axes
        self.members = dict.fromkeys(self._axes.spaces, NONE)  # It has the rows of each row set.
        self.wide: dict[Space, Space] = {}  # It maps each narrow set to the space that it is a part of.
        self._narrowed: dict[fx.Node, Space] = {}
        # It has the narrow set of each space in which pad rows are only queries.
        self._for_keys: dict[Space, Space] = {}
        packed = sorted(needs.packed)
        for space in self._axes.spaces:
            own = [node for node in packed if self._axes.tokens[node].space is space]
            self.members[space] = functools.reduce(operator.or_, map(needs.rows_run, own), NONE)
            if space in needs.handed_out.pad_queries:
                self._add_set_of_keys(space, own)
            elif specialises or not self._axes.is_step:
                self._add_narrow_set(space, own)
        self.plans: dict[PlanSpec, list[Mixer]] = {}
        for mixer in (self._analysis.mixers[node] for node in packed if node in self._analysis.mixers):
            self.plans.setdefault(mixer.plan(self), []).append(mixer)
        for plan, mixers in self.plans.items():
            for space, rows in plan.extra_rows(needs, mixers).items():
                self.members[space] |= rows
        self.masks = [plan for plan in self.plans if plan.has_mask]  # `select` reads them in this order.
        self.steps = {plan: spec for plan, mixers in self.plans.items() if (spec := plan.step_spec(self, mixers))}
        self._kept: dict[Need, int] = {}

    def _add_narrow_set(self, space: Space, nodes: list[fx.Node]) -> None:
        """Gives a narrow set to the nodes that need only a few rows.

        A node's operands are needed wherever it is, so no wide node reads a narrow one.
        """
        sparse = [n for n in nodes if all(any(map(_is_sparse, term)) for term in self.needs.rows_run(n).terms)]
        stays_wide = set() if self.specialises else ancestors(self._analysis.mixers)
        self._narrow(space, [node for node in sparse if node not in stays_wide], nodes)

    def _add_set_of_keys(self, space: Space, nodes: list[fx.Node]) -> None:
        """Gives a narrow set to the nodes that don't need the pad rows, if every mixer can take its keys from one."""
        padding, mixers = self.needs.handed_out.pad_queries[space], self._analysis.mixers
        real = [node for node in nodes if not padding.terms <= self.needs.rows_run(node).terms]
        allows = all(mixers[node].takes_narrow_keys and node not in real for node in self.needs.packed & mixers.keys())
        if allows and (narrow := self._narrow(space, real, nodes)):
            self._for_keys[space] = narrow

    def _narrow(self, space: Space, chosen: list[fx.Node], nodes: list[fx.Node]) -> Space | None:
        """Moves the `chosen` nodes to a new row set, unless they are all the nodes or include no matrix product."""
        if len(chosen) == len(nodes) or not any(is_a(node, Op.MATMUL) for node in chosen):
            return None
        narrow = Space(space.sequences, space.columns, space.device)
        self.members[narrow] = functools.reduce(operator.or_, map(self.needs.rows_run, chosen))
        self.wide[narrow] = space
        self._narrowed |= dict.fromkeys(chosen, narrow)
        return narrow

    def set_of_keys(self, space: Space, sources: Iterable[fx.Node]) -> Space:
        """Returns the row set from which attention takes these keys and values, which lie in `space`."""
        narrow = self._for_keys.get(space)
        return narrow if narrow and any(self._narrowed.get(source) is narrow for source in sources) else space

    def tokens(self, node: fx.Node) -> Tokens:
        """Returns the row set that the node runs on, and its layout."""
        space, layout = self._axes.tokens[node]
        return Tokens(self._narrowed.get(node, space), layout)

    def index(self, space: Space) -> int:
        return list(self.members).index(space)

    def is_tiny(self, space: Space) -> bool:
        """Returns whether the row set has about one row for each sequence, which isn't worth compiling for."""
        has_labels = any(_is_labels(atom) for term in self.members[space].terms for atom in term)
        return space in self.wide and not has_labels and space not in self._for_keys.values()

    def kept(self, need: Need) -> int:
        """Returns the number by which the graph names `need` to its `Selection`."""
        return self._kept.setdefault(need, len(self._kept))

    def may_share_prefixes(self, space: Space) -> bool:
        """Returns whether sequences that begin alike may have that beginning computed once.

        Each token's values must then follow from the gathered inputs of its own sequence, up to itself.
        """
        analysis, spaces_of = self._analysis, self._axes.spaces_of
        mixers = [mixer for mixers in self.plans.values() for mixer in mixers if space in spaces_of(mixer)]
        is_cpu_batch = space.device.type == "cpu" and space.sequences != 1
        if not (self.specialises and mixers and is_cpu_batch) or self.needs.convolved:
            return False
        repeatable = not (analysis.is_random or analysis.learned or self._for_keys)
        return repeatable and all(mixer.shares_prefixes and spaces_of(mixer) == (space, space) for mixer in mixers)

    def selector(self, boundary: Boundary) -> Selector:
        """Returns all that `select` must work out on each call."""
        ref = self.needs.inputs.ref
        masks = tuple(plan.mask_spec(self, self.plans[plan]) for plan in self.masks)
        within = {narrow: self.index(wide) for narrow, wide in self.wide.items()}
        spaces = tuple(
            SpaceSpec(ref(space.sequences), ref(space.columns), space.device, need, within.get(space))
            for space, need in self.members.items()
        )
        decodes = all(space.columns == 1 for space, need in self.members.items() if need != NONE)
        steps = tuple(self.steps.values())
        return Selector(spaces, masks, tuple(self._kept), decodes and not steps, steps, boundary)
