"""Names sets of rows in terms of the graph's own values, and keeps the list of those that `select` must read."""

import functools
import operator
from typing import Any

from torch import fx

from ragged_compile.ops.layout import Layout, Place
from ragged_compile.ops.row_expressions import (
    ALL,
    NONE,
    Columns,
    Embedded,
    Marked,
    Need,
    Outside,
    Ref,
    Shifted,
    Sliced,
    Written,
)
from ragged_compile.passes.axes.shifts import Shift
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.nodes import ancestors, argument, operand, shape
from ragged_compile.passes.masks.broadcast import KEY, QUERY
from ragged_compile.passes.masks.terms import Mask, Term
from ragged_compile.passes.needs.analysis import Analysis
from ragged_compile.passes.rules import Op, is_a


class SelectInputs:
    """Builds `Need`s, and lists the values that `select` must read to evaluate them.

    Those values, and all that they depend on, run before any packing. So all their rows are needed: they are *pinned*.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self.axes = analysis, analysis.axes
        self.values: dict[Any, Ref] = {}  # Each key is a node or a size expression.
        self.pinned: set[fx.Node] = set()
        # These are the mixers' keys and values, and all that they depend on.
        self.attended = ancestors(port.node for mixer in analysis.each_mixer for port in mixer.ports() if port.is_key)
        for mixer in analysis.each_mixer:
            for node in mixer.read_by_select:
                self.ref(node)

    def ref(self, item: Any) -> Any:
        """Makes a node or a size an input of `select`, and returns its `Ref`. An int or None is returned as it is."""
        if item is None or isinstance(item, int):
            return item
        if isinstance(item, fx.Node) and item not in self.pinned:
            self.pinned |= ancestors([item])
        return self.values.setdefault(item, Ref(len(self.values)))

    def index(self, space: Space) -> int:
        return self.axes.spaces.index(space)

    def bounds(self, node: fx.Node) -> Any:
        """Returns the start, end and step of a slice, in the form that `select` reads."""
        return tuple(self.ref(argument(node, name)) for name in ("start", "end", "step"))

    def marked(self, node: fx.Node, tokens: Tokens, mark: int = 0, equal: bool = False, least: float = 0.0) -> Need:
        """Returns the tokens at which some element of `node` differs from `mark`, or equals it if `equal` is set.

        Given `least`, it returns those at which some element is at least that far from zero.
        """
        return Need.of(Marked(self.index(tokens.space), self.ref(node), self.by_ref(tokens.layout), mark, equal, least))

    def outside(self, rows: Need, space: Space) -> Need:
        """Returns the rows of the space that aren't in `rows`."""
        return {ALL: NONE, NONE: ALL}.get(rows) or Need.of(Outside(self.index(space), rows))

    def by_ref(self, layout: Layout) -> Layout:
        """Returns the layout with a `Ref` in place of each symbolic size."""
        return Layout(*(place and Place(place.dim, self.ref(place.inner)) for place in layout))

    def moved(self, need: Need, result: Space, source: Space, shift: Shift) -> Need:
        """Returns the rows of an operand that `shift` moves into the rows `need` of the result."""
        if need == ALL or (shift.columns and shift.columns in self._analysis.computed):
            return ALL
        if shift.columns:
            return Need.of(Written(need, Columns(self.index(result), self.ref(shift.columns))))
        if result is source and shift == Shift():
            return need
        return Need.of(Shifted(self.index(source), self.index(result), need, self.ref(shift.offset), *shift[1:5]))

    def shown_by(self, terms: list[Term], space: Space, axis: int) -> Need:
        """Returns the tokens along `axis`, which is KEY or QUERY, that each of the terms shows in some pair."""
        need = ALL
        for term in terms:
            sizes = shape(term.node)
            layout = Layout(None if sizes[0] == 1 else Place(0), None if sizes[axis] == 1 else Place(axis))
            need &= self.marked(term.node, Tokens(space, layout), equal=not term.visible)
        return need

    def real_keys(self, mask: Mask, space: Space) -> Need:
        """Returns the keys that aren't padding: those that the mask shows, or hides by position whatever the input."""
        need = ALL
        for term in (term for term in mask.terms if term.makes_padding and term.axis != QUERY):
            probed = [self.shown_by([Term(probe, term.visible, False)], space, KEY) for probe in term.probes]
            by_position = self.outside(functools.reduce(operator.or_, probed), space) if probed else NONE
            need &= self.shown_by([term], space, KEY) | by_position
        return need

    def visible_keys(self, mask: Mask, space: Space) -> Need:
        """Returns the keys that some query may see, as far as the mask's terms tell."""
        terms = [term for term in mask.terms if term.axis == KEY]
        return self.shown_by([*terms, Term(mask.pairs, True, False)] if mask.pairs else terms, space, KEY)

    def asking_queries(self, mask: Mask, space: Space) -> Need:
        """Returns the queries that the mask's terms over queries alone don't hide."""
        return self.shown_by([term for term in mask.terms if term.axis == QUERY], space, QUERY)

    def real_rows(self, space: Space) -> Need:
        """Returns all rows but the padding positions, which input values hide from every query of every attention."""
        need = self._seen_in_cache(space)
        for node, shifts in self.axes.shifts.items():  # New tokens are seen through the cache that they join.
            cache = self.axes.tokens[node]
            for source, shift in shifts.items() if cache.space is not space and is_a(node, Op.JOIN) else ():
                lines_up = self.axes.tokens.get(source) == Tokens(space, cache.layout)
                joins = lines_up and space.sequences == cache.space.sequences
                if joins and node in self.attended and (seen := self._seen_in_cache(cache.space)) != NONE:
                    need |= self.moved(seen, cache.space, space, shift)
        return self._real_rows_of_window(space) if need == NONE else need

    def _seen_in_cache(self, space: Space) -> Need:
        """Returns the rows of the space that attention sees as keys, directly or through a slice.

        Attention may take only `cache[:, :, start:end]`. No mask hides the other columns, so they count as seen.
        """
        need = self._seen_as_keys(space)
        for window in self.axes.windows if need == NONE else ():
            cache = operand(window)
            joined = is_a(cache, Op.JOIN) and self.axes.tokens[cache].space is space
            if joined and (seen := self._seen_as_keys(self.axes.tokens[window].space)) != NONE:
                if argument(window, "step") != 1 or not self._analysis.computed.isdisjoint(window.args[1:]):
                    return ALL
                start, end, _ = self.bounds(window)
                for bounds, rows in (((0, start or 0, 1), ALL), ((start, end, 1), seen), ((end, None, 1), ALL)):
                    need |= Need.of(Embedded(self.index(space), bounds, rows))
        return need

    def _seen_as_keys(self, space: Space) -> Need:
        seen = (mixer.visible(space, self) for mixer in self._analysis.each_mixer)
        return functools.reduce(operator.or_, filter(None, seen), NONE)

    def _real_rows_of_window(self, space: Space) -> Need:
        """Returns the real rows of a space that is a slice of another's columns, and so has that one's padding."""
        windows = [window for window in self.axes.windows if self.axes.tokens[window].space is space]
        need = NONE
        for window in windows:
            whole = self.axes.tokens[operand(window)].space
            known = whole is not space and self._analysis.computed.isdisjoint(window.args[1:])
            if not known or (outer := self.real_rows(whole)) == ALL:
                return ALL
            need |= Need.of(Sliced(self.bounds(window), self.index(whole), outer))
        return need if windows else ALL
