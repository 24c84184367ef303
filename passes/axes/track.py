"""Tracks where each tensor keeps its tokens, by data flow from attention's operands and never by size.

    q: [B, H, S, D]  <- permute <-  [B, S, H, D]  <- reshape <-  [B*S, H*D]: sequence in axis 0 (inner S), column too

This is only a guess at what is worth packing. `Axes.operand_layouts` checks each node against its rule, and
an operand whose own layout disagrees is simply read padded.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from ragged_compile._compat import aten, expression
from ragged_compile.ops.layout import Layout, Place
from ragged_compile.passes import rules
from ragged_compile.passes.axes.routes import routes_in
from ragged_compile.passes.axes.shifts import Shift, shifts_of
from ragged_compile.passes.graph.mixer import Mixer
from ragged_compile.passes.graph.nodes import (
    Builder,
    argument,
    is_tensor,
    operand,
    packet,
    shape,
    symbols_in,
    tensor_of,
    value,
)
from ragged_compile.passes.rules import Op, is_a


@dataclasses.dataclass(eq=False)
class Space:
    """A grid of tokens, `sequences` by `columns`, that tensors share.

    If there is only one sequence, a layout in this space has no place for the sequence.
    """

    sequences: Any
    columns: Any
    device: torch.device
    merged_into: "Space | None" = None
    is_step: bool = False  # If so, its columns are the sequences of a decode step.

    @property
    def is_followed(self) -> bool:
        """Whether its tokens are tracked from node to node.

        A single column isn't, because one axis of size 1 can't be told from another. The exception is a decode step of
        one sequence, where any choice of axis gives the same values.
        """
        return self.columns != 1 or self.is_step

    @property
    def root(self) -> "Space":
        """The space that this one has been merged into, or else this one."""
        return self.merged_into.root if self.merged_into else self

    def layout(self, sequence_dim: int, column_dim: int) -> Layout:
        return Layout(None if self.sequences == 1 else Place(sequence_dim), Place(column_dim))

    def spans(self, layout: Layout) -> bool:
        """Returns whether a tensor with this layout has a row for each token of the space."""
        return layout.column is not None and (layout.sequence is not None or self.sequences == 1)


class Tokens(NamedTuple):
    """The space that a tensor's tokens belong to, and where the tensor keeps them."""

    space: Space
    layout: Layout


def carry(move: Any, tokens: Tokens) -> Layout | None:
    """Carries a layout across an op, by a link's `to_operand` or `to_result`. Returns None if the op mixes tokens."""
    sizes = tokens.space.sequences, tokens.space.columns
    places = [place and move(place, size) for place, size in zip(tokens.layout, sizes, strict=True)]
    if rules.MIXED in places:
        return None
    return Layout(*(None if place is rules.BROADCAST else place for place in places))


def is_whole_axis(node: fx.Node, place: Place | None, size: Any) -> bool:
    """Returns whether the factor of this size at `place` has its axis of `node` to itself."""
    return place is not None and shape(node)[place.dim] == size


class Axes:
    """The space and the layout of each tensor that holds tokens, and which nodes could run packed."""

    def __init__(self, build: Builder, mixers: Iterable[Mixer], data: set[fx.Node]) -> None:
        """Tracks the tokens outwards from the mixers with masks. `data` holds the nodes that depend on input values."""
        self._build, self._data = build, data
        self.can_compute, self.hint = build.can_compute, build.hint
        mixers = [mixer for mixer in mixers if not mixer.problem]
        masked = [mixer for mixer in mixers if mixer.has_masks]
        self._ports = {port.node: (mixer, port) for mixer in mixers if not mixer.has_masks for port in mixer.ports()}
        self.links = {node: links for node in build.graph.nodes if (links := rules.links_of(node))}
        self.tokens: dict[fx.Node, Tokens] = {}
        self.windows: set[fx.Node] = set()  # These slice the columns, and so start a space of their own.
        self.shifts: dict[fx.Node, dict[fx.Node, Shift]] = {}
        self.routes = routes_in(build.graph, build.can_compute)
        self._pending: collections.deque[fx.Node] = collections.deque()
        self._spaces: dict[Mixer, tuple[Space, Space]] = {}
        for mixer in masked:
            self._seed(mixer)
        while self._pending:
            self._spread(self._pending.popleft())
        self._join_caches(masked)
        self.tokens = {node: Tokens(space.root, layout) for node, (space, layout) in self.tokens.items()}
        self.shifts = {node: self._of_whole_axes(shifts) for node, shifts in self.shifts.items()}
        self.spaces = list(dict.fromkeys(space.root for pair in self._spaces.values() for space in pair))
        self.spaces += dict.fromkeys(t.space for t in self.tokens.values() if t.space not in self.spaces)
        self.is_step = any(space.is_step for space in self.spaces)
        self._token_symbols = symbols_in(size for space in self.spaces for size in (space.sequences, space.columns))
        self.operand_layouts = {node: found for node in self.tokens if (found := self._check(node))}
        self.convolutions = set(filter(self._can_pack_convolution, self.shifts))
        self.fitting = {mixer for mixer in mixers if self._fits(mixer)}  # Their sizes allow packing.

    def spaces_of(self, mixer: Mixer) -> tuple[Space, Space]:
        """Returns the space of the mixer's output, and the space of its keys."""
        own, keys = self._spaces.get(mixer) or (self.tokens[mixer.output].space,) * 2
        return own.root, keys.root

    def _seed(self, mixer: Mixer) -> None:
        """Starts a space for the mixer's queries and one for its keys, and labels its ports with them."""
        spaces: dict[bool, Space] = {}
        for node, dim, is_key in mixer.ports():
            own = Space(shape(node)[0] if dim else 1, shape(node)[dim], value(mixer.output).device, is_step=not dim)
            space = spaces.setdefault(is_key, own)
            self._label(node, Tokens(space, space.layout(0, dim)))
        self._spaces[mixer] = spaces[False], spaces.get(True, spaces[False])

    def _join_caches(self, mixers: list[Mixer]) -> None:
        """Merges the spaces of caches that share a mask, since no data flows from one layer's cache to the next's."""
        first: dict[Any, Space] = {}
        for mixer in mixers:
            queries, keys = self.spaces_of(mixer)
            for side, space in enumerate((keys, queries) if queries.columns == 1 else (keys,)):
                if queries is not keys and mixer.mask_source is not None:
                    other = first.setdefault((mixer.mask_source, side, space.sequences, space.columns), space).root
                    if other is not space.root:
                        space.root.merged_into = other

    def _label(self, node: fx.Node, tokens: Tokens) -> None:
        """Records where a node keeps its tokens. If it is already labelled alike, the two spaces may be merged."""
        known = self.tokens.get(node)
        if known is None:
            self.tokens[node] = tokens
            if tokens.space.is_followed:
                self._pending.append(node)
            return
        old, new = known.space.root, tokens.space.root
        is_same_grid = (known.layout, old.sequences, old.columns) == (tokens.layout, new.sequences, new.columns)
        # Only input data joins two spaces. A position table that two towers share says nothing about their tokens.
        if old is not new and node in self._data and is_same_grid:
            new.merged_into = old

    def _spread(self, node: fx.Node) -> None:
        """Passes a node's label on to its operands and its users."""
        tokens = self.tokens[node]
        for source, link in self.links.get(node, {}).items():
            layout = carry(link.to_operand, tokens)
            # In a batch of one sequence, any table over positions looks like tokens.
            if layout and tokens.space.spans(layout) and (tokens.layout.sequence or source in self._data):
                self._label(source, Tokens(tokens.space, layout))
        is_slice_of_partial = node.target is aten.slice.Tensor and operand(node).meta.get("is_partial")
        if is_slice_of_partial and operand(node) not in self.tokens:
            self._label_sliced(node, tokens)
        if node in self.routes and node is self.routes[node].sink and operand(node) in self._data:
            self._label(operand(node), tokens)
        mixer, own = self._ports.get(node, (None, None))
        if mixer and own and tokens.layout == tokens.space.layout(0, own.dim):
            for port in mixer.ports():
                self._label(port.node, Tokens(tokens.space, tokens.space.layout(0, port.dim)))
        for source, shift in self._shifts(node, tokens).items():
            self.shifts.setdefault(node, {})[source] = shift
            if source in self._data:
                self._label_shifted(source, tokens, shift)
        for user in node.users if node in self._data else ():
            shifts = self._shifts(user, tokens)
            if node in shifts and is_whole_axis(node, tokens.layout.column, tokens.space.columns):
                self._label_shifted(user, tokens, shifts[node])
            onward = self.links.get(user, {}).get(node)
            if onward and (layout := carry(onward.to_result, tokens)):
                self._label(user, Tokens(tokens.space, layout))
            elif onward and self._is_window(user, tokens) and user not in self.windows:
                self.windows.add(user)
                assert tokens.layout.column
                space = Space(tokens.space.sequences, shape(user)[tokens.layout.column.dim], tokens.space.device)
                self._label(user, Tokens(space, tokens.layout))

    def _label_sliced(self, window: fx.Node, tokens: Tokens) -> None:
        """Gives a space to a partial argument that is first met as a slice, such as `x[:, 1:]` after a graph break."""
        space, (_, column) = tokens
        if column and is_whole_axis(window, column, space.columns):
            width = shape(operand(window))[column.dim]
            whole = Tokens(Space(space.sequences, width, space.device), tokens.layout)
            if self.can_compute(width) and self._is_window(window, whole):
                self.windows.add(window)
                self._label(operand(window), whole)

    def _shifts(self, node: fx.Node, tokens: Tokens) -> dict[fx.Node, Shift]:
        column = tokens.layout.column
        if column is None or column.inner != 1 or not is_tensor(node) or len(shape(node)) <= column.dim:
            return {}
        if tokens.layout.sequence and tokens.layout.sequence.dim == column.dim:
            return {}
        if self.tokens.get(node) is tokens and not is_whole_axis(node, column, tokens.space.columns):
            return {}
        shifts = shifts_of(node, tokens.layout) or {}
        by_sequence = any(shift.columns and len(shape(shift.columns)) > 1 for shift in shifts.values())
        if by_sequence and shape(node)[0] != tokens.space.sequences:
            return {}
        return shifts if self._build.can_compute(*(shift.offset for shift in shifts.values())) else {}

    def _of_whole_axes(self, shifts: dict[fx.Node, Shift]) -> dict[fx.Node, Shift]:
        """Leaves out each operand whose axis holds several blocks of its columns, as a shift counts along all of it."""
        found = {source: self.tokens[source] for source in shifts if source in self.tokens}
        in_blocks = {x for x, (space, layout) in found.items() if not is_whole_axis(x, layout.column, space.columns)}
        return {source: shift for source, shift in shifts.items() if source not in in_blocks}

    def _label_shifted(self, node: fx.Node, tokens: Tokens, shift: Shift) -> None:
        """Labels the node on the other side of a shift.

        It stays in the same space if the op keeps the tokens, as a convolution that keeps the width does. Other shifts
        start a space of their own.
        """
        assert tokens.layout.column
        space, width = tokens.space, shape(node)[tokens.layout.column.dim]
        if width not in (0, 1) and self._build.can_compute(width):
            same = width == space.columns and shift.columns is None and (shift.taps > 1 or shift.offset == 0)
            self._label(node, Tokens(space if same else Space(space.sequences, width, space.device), tokens.layout))

    def is_per_token(self, node: fx.Node) -> bool:
        """Returns whether each row of the node's result reads only that same row of its operands."""
        if node not in self.links or node not in self.tokens:
            return False
        return all(carry(link.to_operand, self.tokens[node]) for link in self.links[node].values())

    def _is_window(self, node: fx.Node, source: Tokens) -> bool:
        """Returns whether `node` is a slice of the columns of `source` that can start a space of its own."""
        column = source.layout.column
        if node.target is not aten.slice.Tensor or column is None:
            return False
        width = shape(node)[column.dim]
        on_columns = argument(node, "dim") % value(node).ndim == column.dim
        whole = is_whole_axis(operand(node), column, source.space.columns)
        space, layout = self.tokens.get(node, source)  # It may have been labelled from elsewhere.
        agrees = (space.sequences, layout) == (source.space.sequences, source.layout)
        agrees = agrees and (node not in self.tokens or space.columns == width)
        return on_columns and whole and agrees and width != 1 and self._build.can_compute(width)

    def _check(self, node: fx.Node) -> dict[fx.Node, Layout] | None:
        """Returns the layout in which a packed `node` would read each operand, or None if it can't be packed."""
        tokens, links = self.tokens[node], self.links.get(node)
        if links is None or not tokens.space.is_followed or any(0 in shape(source) for source in links):
            return None
        layouts = {}
        is_pointwise = rules.rule_of(node) is rules.pointwise
        for source, link in links.items():
            layout = carry(link.to_operand, tokens)
            if layout is None or (layout.sequence and not layout.column and not is_pointwise):
                return None
            layouts[source] = layout
        if not any(any(layout) for layout in layouts.values()):
            return None
        if not all(self._fix_features(n, tokens.space, lay) for n, lay in [(node, tokens.layout), *layouts.items()]):
            return None
        scalars = [] if packet(node) in (aten.reshape, aten.expand) else set(node.all_input_nodes) - links.keys()
        return layouts if all(self._fix_scalar(node, scalar) for scalar in scalars) else None

    def _can_pack_convolution(self, node: fx.Node) -> bool:
        if not is_a(node, Op.CONVOLUTION) or node in self.operand_layouts or operand(node) not in self.tokens:
            return False
        sides = [(each, *self.tokens[each]) for each in (node, operand(node))]
        dim = self.tokens[node].layout.column.dim  # type: ignore[union-attr]
        if len(shape(node)) > 3 and isinstance(argument(node, "padding"), str):
            return False
        whole = all(
            layout == space.layout(0, dim)
            and (shape(each)[0], shape(each)[dim]) == (space.sequences, space.columns)
            and space.columns != 1
            for each, space, layout in sides
        )
        settings = set(node.all_input_nodes).difference(node.args[:3])
        return whole and not settings and all(self._fix_features(*side) for side in sides)

    def _fits(self, mixer: Mixer) -> bool:
        """Returns whether the layouts and the sizes of the mixer's ports allow packing.

        A mixer with masks can gather an operand that lies in another space. One with none needs them all in its own.
        """
        if mixer.output not in self.tokens:
            return False
        ports, space = mixer.ports(), self.spaces_of(mixer)[0]
        for node, dim, _ in ports[:1] if mixer.has_masks else ports:
            whole_axes = (shape(node)[0] if dim else 1, shape(node)[dim]) == (space.sequences, space.columns)
            if not whole_axes or self.tokens.get(node) != (space, space.layout(0, dim)):
                return False
        features = [size for port in ports for dim, size in enumerate(shape(port.node)) if dim not in (0, port.dim)]
        return (mixer.has_masks or space.columns != 1) and all(map(self._specialise, features))

    def _fix_features(self, node: fx.Node, space: Space, layout: Layout) -> bool:
        """Specialises every size but the sequence and the column, and returns whether it could.

        A piece may vary only in its token count.
        """
        for dim, size in enumerate(tensor_of(node).shape):
            features = expression(size)
            for place, factor in zip(layout, (space.sequences, space.columns), strict=True):
                if place and place.dim == dim and features is not None:
                    features = rules.quotient(features, factor)
            if features is None or not self._specialise(features):
                return False
        return True

    def _specialise(self, expr: Any) -> bool:
        """Makes Dynamo guard on the value of a size, and returns whether it could.

        It can't if the size depends on the sequences, the columns or a tensor's values. Nor can it for any symbolic
        size in a decode step, where that may follow the cache's length.
        """
        symbols = symbols_in([expr])
        if symbols & self._token_symbols or (symbols and self.is_step) or not self._build.can_compute(expr):
            return False
        for symbol in symbols:
            # Taking its value makes Dynamo guard on it.
            int(value(self._build.size(symbol)))  # type: ignore[arg-type]
        return True

    def _fix_scalar(self, node: fx.Node, scalar: fx.Node) -> bool:
        """Returns whether a packed `node` can take this symbolic scalar, and specialises the scalar if it must.

        Arithmetic takes a varying scalar as a tensor. Anywhere else it must be a constant.
        """
        if not isinstance(value(scalar), torch.SymInt | torch.SymFloat):
            return False
        return takes_scalar_as_tensor(node, scalar) or self._specialise(expression(value(scalar)))


def takes_scalar_as_tensor(node: fx.Node, scalar: fx.Node) -> bool:
    """Returns whether `node` is floating-point arithmetic whose second operand, `scalar`, could be a tensor instead."""
    arithmetic = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
    if node.target not in arithmetic or node.args[1] is not scalar or scalar in node.kwargs.values():
        return False
    return value(operand(node)).is_floating_point()
