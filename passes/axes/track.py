"""Tracks where each tensor keeps its tokens, by data flow from attention's operands and never by size.

    q: [B, H, S, D]  <- permute <-  [B, S, H, D]  <- reshape <-  [B*S, H*D]: row in axis 0 (inner S), column in axis 0

This is only a guess at what is worth packing. `Axes.operand_layouts` checks each node against its rule, and
an operand whose own layout disagrees is simply read padded.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.ops.layout import Layout, Place
from ragged_compile.passes import rules
from ragged_compile.passes.axes.shifts import Shift, shifts_of
from ragged_compile.passes.graph.nodes import Builder, argument, is_tensor, operand, packet, shape, tensor_of, value
from ragged_compile.passes.mixers.attention import Attention
from ragged_compile.passes.mixers.gated_delta import Scan


@dataclasses.dataclass(eq=False)
class Space:
    """One [rows, columns] grid of tokens. A grid with one row has no row factor."""

    rows: Any
    columns: Any
    device: torch.device
    merged_into: "Space | None" = None

    @property
    def root(self) -> "Space":
        return self.merged_into.root if self.merged_into else self

    def layout(self, row_dim: int, column_dim: int) -> Layout:
        return Layout(None if self.rows == 1 else Place(row_dim), Place(column_dim))

    def spans(self, layout: Layout) -> bool:
        return layout.column is not None and (layout.row is not None or self.rows == 1)


class Tokens(NamedTuple):
    space: Space
    layout: Layout


def carry(move: Any, tokens: Tokens) -> Layout | None:
    sizes = tokens.space.rows, tokens.space.columns
    places = [place and move(place, size) for place, size in zip(tokens.layout, sizes, strict=True)]
    if rules.MIXED in places:
        return None
    return Layout(*(None if place is rules.BROADCAST else place for place in places))


def is_whole_axis(node: fx.Node, place: Place | None, size: Any) -> bool:
    return place is not None and shape(node)[place.dim] == size


class Axes:
    def __init__(self, build: Builder, attentions: list[Attention], scans: Iterable[Scan], data: set[fx.Node]) -> None:
        """`data` holds the nodes that depend on input values."""
        self._build, self._data = build, data
        self.can_compute, self.hint = build.can_compute, build.hint
        self._scans = {member: scan for scan in scans for member in (scan.output, *scan.operands)}
        self.links = {node: links for node in build.graph.nodes if (links := rules.links_of(node))}
        self.tokens: dict[fx.Node, Tokens] = {}
        self.windows: set[fx.Node] = set()  # slices of the columns, which start a space of their own
        self.shifts: dict[fx.Node, dict[fx.Node, Shift]] = {}
        self._pending: collections.deque[fx.Node] = collections.deque()
        self._spaces: dict[fx.Node, tuple[Space, Space]] = {}
        for attention in attentions:
            self._seed(attention)
        while self._pending:
            self._spread(self._pending.popleft())
        self._join_caches(attentions)
        self.tokens = {node: Tokens(space.root, layout) for node, (space, layout) in self.tokens.items()}
        self.spaces = list(dict.fromkeys(space.root for pair in self._spaces.values() for space in pair))
        self.spaces += dict.fromkeys(t.space for t in self.tokens.values() if t.space not in self.spaces)
        self._token_symbols = _symbols(size for space in self.spaces for size in (space.rows, space.columns))
        self.operand_layouts = {node: found for node in self.tokens if (found := self._check(node))}
        self.attention_fits = {attention.node for attention in attentions if self._check_attention(attention)}

    def attention_spaces(self, attention: Attention) -> tuple[Space, Space]:
        queries, keys = self._spaces[attention.node]
        return queries.root, keys.root

    def _seed(self, attention: Attention) -> None:
        node, device = attention.node, value(attention.node).device
        queries, keys = (Space(shape(x)[0], shape(x)[2], device) for x in (attention.query, attention.key))
        self._spaces[node] = queries, keys
        for member in (node, attention.query):
            self._label(member, Tokens(queries, queries.layout(0, 2)))
        for member in (attention.key, attention.value):
            self._label(member, Tokens(keys, keys.layout(0, 2)))

    def _join_caches(self, attentions: list[Attention]) -> None:
        """No data flows between one layer's cache and the next's. The mask that they share makes them one space."""
        first: dict[Any, Space] = {}
        for attention in attentions:
            queries, keys = self.attention_spaces(attention)
            for side, space in enumerate((keys, queries) if queries.columns == 1 else (keys,)):
                if queries is not keys and attention.mask is not None:
                    other = first.setdefault((attention.mask, side, space.rows, space.columns), space).root
                    if other is not space.root:
                        space.root.merged_into = other

    def _label(self, node: fx.Node, tokens: Tokens) -> None:
        known = self.tokens.get(node)
        if known is None:
            self.tokens[node] = tokens
            if tokens.space.columns != 1:  # an axis of size 1 can't be followed
                self._pending.append(node)
            return
        old, new = known.space.root, tokens.space.root
        # A position table that two towers share says nothing about their tokens.
        if (
            old is not new
            and node in self._data
            and (known.layout, old.rows, old.columns) == (tokens.layout, new.rows, new.columns)
        ):
            new.merged_into = old

    def _spread(self, node: fx.Node) -> None:
        tokens = self.tokens[node]
        for source, link in self.links.get(node, {}).items():
            layout = carry(link.to_operand, tokens)
            # In a batch of one row, any table over positions looks like tokens.
            if layout and tokens.space.spans(layout) and (tokens.layout.row or source in self._data):
                self._label(source, Tokens(tokens.space, layout))
        if (scan := self._scans.get(node)) and tokens.layout == tokens.space.layout(0, scan.dim):
            for member in (scan.output, *scan.operands):
                self._label(member, tokens)
        for source, shift in self._shifts(node, tokens).items():
            self.shifts.setdefault(node, {})[source] = shift
            if source in self._data:
                self._label_shifted(source, tokens, shift)
        for user in node.users if node in self._data else ():
            if node in (shifts := self._shifts(user, tokens)) and is_whole_axis(
                node, tokens.layout.column, tokens.space.columns
            ):
                self._label_shifted(user, tokens, shifts[node])
            onward = self.links.get(user, {}).get(node)
            if onward and (layout := carry(onward.to_result, tokens)):
                self._label(user, Tokens(tokens.space, layout))
            elif onward and self._is_window(user, tokens) and user not in self.windows:
                self.windows.add(user)
                assert tokens.layout.column
                space = Space(tokens.space.rows, shape(user)[tokens.layout.column.dim], tokens.space.device)
                self._label(user, Tokens(space, tokens.layout))

    def _shifts(self, node: fx.Node, tokens: Tokens) -> dict[fx.Node, Shift]:
        column = tokens.layout.column
        if column is None or column.inner != 1 or not is_tensor(node) or len(shape(node)) <= column.dim:
            return {}
        if tokens.layout.row and tokens.layout.row.dim == column.dim:
            return {}
        if self.tokens.get(node) is tokens and not is_whole_axis(node, column, tokens.space.columns):
            return {}
        shifts = shifts_of(node, tokens.layout) or {}
        return shifts if self._build.can_compute(*(shift.offset for shift in shifts.values())) else {}

    def _label_shifted(self, node: fx.Node, tokens: Tokens, shift: Shift) -> None:
        """A convolution that keeps the width keeps the tokens. Other shifts start a space of their own."""
        assert tokens.layout.column
        space, width = tokens.space, shape(node)[tokens.layout.column.dim]
        if width not in (0, 1) and self._build.can_compute(width):
            same = width == space.columns and shift.columns is None and (shift.taps > 1 or shift.offset == 0)
            self._label(node, Tokens(space if same else Space(space.rows, width, space.device), tokens.layout))

    def is_per_token(self, node: fx.Node) -> bool:
        if node not in self.links or node not in self.tokens:
            return False
        return all(carry(link.to_operand, self.tokens[node]) for link in self.links[node].values())

    def _is_window(self, node: fx.Node, source: Tokens) -> bool:
        column = source.layout.column
        if node.target is not aten.slice.Tensor or column is None:
            return False
        width = shape(node)[column.dim]
        on_columns = argument(node, "dim") % value(node).ndim == column.dim
        whole = is_whole_axis(operand(node), column, source.space.columns)
        return on_columns and whole and width != 1 and self._build.can_compute(width)

    def _check(self, node: fx.Node) -> dict[fx.Node, Layout] | None:
        """The layout in which a packed `node` would read each operand, or None if it can't be packed."""
        tokens, links = self.tokens[node], self.links.get(node)
        if links is None or tokens.space.columns == 1 or any(0 in shape(source) for source in links):
            return None
        layouts = {}
        is_pointwise = rules.rule_of(node) is rules.pointwise
        for source, link in links.items():
            layout = carry(link.to_operand, tokens)
            if layout is None or (layout.row and not layout.column and not is_pointwise):
                return None
            layouts[source] = layout
        if not any(any(layout) for layout in layouts.values()):
            return None
        if not all(self._fix_features(n, tokens.space, lay) for n, lay in [(node, tokens.layout), *layouts.items()]):
            return None
        scalars = [] if packet(node) in (aten.reshape, aten.expand) else set(node.all_input_nodes) - links.keys()
        return layouts if all(self._fix_scalar(node, scalar) for scalar in scalars) else None

    def _check_attention(self, attention: Attention) -> bool:
        features = [shape(node)[dim] for node in (attention.query, attention.key, attention.value) for dim in (1, 3)]
        queries = self.attention_spaces(attention)[0]
        return self.tokens[attention.node] == (queries, queries.layout(0, 2)) and all(map(self._specialise, features))

    def fits(self, scan: Scan) -> bool:
        return all(self._fix_features(node, *self.tokens[node]) for node in (scan.output, *scan.operands))

    def _fix_features(self, node: fx.Node, space: Space, layout: Layout) -> bool:
        """Specialises the sizes that aren't the row or the column, as pieces vary only in their token count."""
        for dim, size in enumerate(tensor_of(node).shape):
            features = expression(size)
            for place, factor in zip(layout, (space.rows, space.columns), strict=True):
                if place and place.dim == dim and features is not None:
                    features = rules.quotient(features, factor)
            if features is None or not self._specialise(features):
                return False
        return True

    def _specialise(self, expr: Any) -> bool:
        symbols = _symbols([expr])
        if symbols & self._token_symbols or not self._build.can_compute(expr):
            return False
        for symbol in symbols:
            int(value(self._build.size(symbol)))  # type: ignore[arg-type]  # Dynamo now guards on it
        return True

    def _fix_scalar(self, node: fx.Node, scalar: fx.Node) -> bool:
        """Arithmetic takes a varying scalar as a tensor; elsewhere it must be a constant."""
        if not isinstance(value(scalar), torch.SymInt | torch.SymFloat):
            return False
        return takes_scalar_as_tensor(node, scalar) or self._specialise(expression(value(scalar)))


def takes_scalar_as_tensor(node: fx.Node, scalar: fx.Node) -> bool:
    arithmetic = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
    if node.target not in arithmetic or node.args[1] is not scalar or scalar in node.kwargs.values():
        return False
    return value(operand(node)).is_floating_point()


def _symbols(sizes: Iterable[Any]) -> set[sympy.Symbol]:
    return {symbol for size in sizes for symbol in sympy.sympify(size).free_symbols}
