"""Decides which rows of a tensor that leaves the graph must hold the padded model's values.

Under `pad_rows="zero"` those are the real rows. Under `"auto"` they are also the padding positions that an
output's usual use reads, so that zeros never change its answer.
"""

import functools
import math
import operator

import torch
from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.row_expressions import ALL, NONE, Need
from ragged_compile.ops.visibility import HIDES
from ragged_compile.passes import rules
from ragged_compile.passes.axes.shifts import Shift
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.mixer import Mixer
from ragged_compile.passes.graph.nodes import ancestors, is_tensor, packet, shape, value
from ragged_compile.passes.needs.carried_state import is_read_unmasked_later
from ragged_compile.passes.needs.known_zeros import Zeros
from ragged_compile.passes.needs.partial_reads import Reader
from ragged_compile.passes.rules import Op, is_a

_DEEPEST = 12  # ops between a write to the pad rows and the output
_SWAMPS = 1e30  # an added term this large leaves nothing of an activation, whatever is done with the sum


class HandedOut:
    def __init__(self, zeros: Zeros, pad_rows: str, labelled: dict[Space, Need]) -> None:
        """`labelled` is from `labelled_rows`."""
        self._zeros, self._analysis, self._inputs, self._pad_rows = zeros, zeros.analysis, zeros.inputs, pad_rows
        self._axes, self._labelled = zeros.analysis.axes, labelled
        self.rows: dict[fx.Node, Need] = {}
        self.kept: dict[fx.Node, str] = {}  # the tensors of which "auto" keeps more than "zero" would, and why
        # The ops from a write to the pad rows on. They run padded, and read these rows of each activation.
        self.writers: dict[fx.Node, dict[fx.Node, Need]] = {}
        keys = (port.node for mixer in self._analysis.each_mixer for port in mixer.ports() if port.is_key)
        self._cached = {x for node in keys for x in _moved_from(node) if x in self._analysis.computed}

    def add(self, node: fx.Node, is_stored: bool) -> Need:
        """`is_stored`: the model keeps it, in a buffer or an attribute."""
        rows = self._rows_of(node, is_stored)
        self.rows[node] = self.rows.get(node, NONE) | rows
        return rows

    def _rows_of(self, node: fx.Node, is_stored: bool) -> Need:
        """Integers are left exact: a zero there would pass for a real id. So is state that a later call reads."""
        analysis, tokens = self._analysis, self._axes.tokens.get(node)
        is_float = node in analysis.computed and is_tensor(node) and value(node).is_floating_point()
        if self._pad_rows == "exact" or not (tokens and is_float):
            return ALL
        if self._axes.is_step:  # only a caller that reads nothing of them says that sequences have finished
            is_own = tokens.space.is_step and not (is_stored and self._pad_rows != "zero")
            return self._inputs.real_rows(tokens.space) if is_own else ALL
        if is_read_unmasked_later(node, analysis, self._inputs.attended):
            return ALL
        if tokens.space in self._labelled:
            if self._pad_rows == "zero":
                return self._labelled[tokens.space]
            self.kept[node] = "an output has rows after the last label, which no mask hides"
        real = self._inputs.real_rows(tokens.space)
        if self._pad_rows == "zero" or real == ALL or self._is_cache_entry(node):
            return real
        if why := "the model stores a tensor for a later call" if is_stored else self._why_no_vectors(node, tokens):
            self.kept[node] = why
            return ALL
        if (written := self._written_rows(node, tokens)) != NONE:
            self.kept[node] = "the model writes an output's padding positions"
        if any(
            mixer.may_be_causal and self._axes.spaces_of(mixer)[0].columns != 1 for mixer in self._mixers_before(node)
        ):
            self.kept.setdefault(node, "the pad row before a real token predicts that token")
            real |= self._inputs.moved(real, tokens.space, tokens.space, Shift(-1))
        return real | written

    def _mixers_before(self, node: fx.Node) -> list[Mixer]:
        """Those over sequences like the node's."""
        before, rows = ancestors([node]), self._axes.tokens[node].space.rows
        return [
            m for m in self._analysis.each_mixer if m.output in before and not m.problem and shape(m.output)[0] == rows
        ]

    def _is_cache_entry(self, node: fx.Node) -> bool:
        """Keys or values as attention took them. The next call's mask hides their pad rows again."""
        sources = [
            source for source in _moved_from(node) if not is_a(source, Op.MOVES) and source in self._analysis.computed
        ]
        feeds_layers = any(is_a(user, Op.MATMUL) and not is_a(user, Op.PAIRWISE) for user in node.users)
        # Hidden states that serve as keys, as in pooling, have no heads and come from no projection.
        is_projected = len(shape(node)) > 3 or all(is_a(source, Op.MATMUL) for source in sources)
        return self._cached.issuperset(sources) and is_projected and not feeds_layers

    def _may_be_scrambled(self, tokens: Tokens) -> bool:
        """In a square batch, `x.view(S, B, -1).transpose(0, 1)` looks like a plain change to time-major order."""
        if tokens.space.rows != tokens.space.columns or not _is_time_major(tokens):
            return False
        given = (own for node, own in self._axes.tokens.items() if node.op == "placeholder")
        return not any(own.space is tokens.space and _is_time_major(own) for own in given)

    def _why_no_vectors(self, node: fx.Node, tokens: Tokens) -> str | None:
        space, (row, column) = tokens
        if column is None or not space.spans(tokens.layout):
            return None
        if self._may_be_scrambled(tokens):
            return "the batch is square, so an output's sequences can't be told from its columns"
        shares_axis = row is not None and row.dim == column.dim
        if shape(node)[column.dim] != space.columns * (space.rows if shares_axis else 1):
            return "an output has its tokens and its features in one axis"
        return "an output has one number per token" if _has_one_number_per_token(node, tokens) else None

    # Values that the model writes at pad positions

    def _written_rows(self, node: fx.Node, tokens: Tokens) -> Need:
        writers: dict[fx.Node, dict[fx.Node, Need]] = {}
        from_layers, marked = self._trace_writes(node, _DEEPEST, True, writers)
        if marked == NONE and from_layers in (ALL, self._zeros.nonzero_rows(node)):
            return NONE
        for writer, reads in writers.items():
            known = self.writers.setdefault(writer, {})
            known |= {source: rows | known.get(source, NONE) for source, rows in reads.items()}
        return self._inputs.outside(from_layers, tokens.space) | marked

    def _trace_writes(
        self, node: fx.Node, depth: int, is_direct: bool, writers: dict[fx.Node, dict[fx.Node, Need]]
    ) -> tuple[Need, Need]:
        """The rows of `node` that take a layer's work, and those to which a mask's large term was added.

        `is_direct`: nothing but views and casts lies between the node and the output.
        """
        layouts = self._axes.operand_layouts.get(node)
        if (
            not (depth and layouts and is_tensor(node))
            or is_a(node, Op.MATMUL | Op.LAYER)
            or node in self._analysis.mixers
        ):
            return ALL, NONE
        space, reads, from_layers = self._axes.tokens[node].space, {}, []
        unswamped, marked = self._added_mask(node, is_direct)
        for source in self._analysis.computed.intersection(layouts):
            if self._axes.tokens.get(source) != Tokens(space, layouts[source]) or not is_tensor(source):
                return ALL, NONE
            reads[source] = unswamped & Reader(node, source, self._analysis, self._inputs).rows_unmasked()
            inner, inner_marked = self._trace_writes(source, depth - 1, is_direct and is_a(node, Op.MOVES), writers)
            from_layers.append(reads[source] & inner)
            marked |= inner_marked
        rows = functools.reduce(operator.or_, from_layers, NONE)
        if rows != ALL or marked != NONE:
            writers[node] = reads
        return rows, marked

    def _added_mask(self, node: fx.Node, is_direct: bool) -> tuple[Need, Need]:
        """For `x + (1 - keep) * -1e9`: the rows in which `x` still counts, and those that the term marks."""
        if packet(node) not in (aten.add, aten.sub) or node.kwargs or not value(node).is_floating_point():
            return ALL, NONE
        analysis, space = self._analysis, self._axes.tokens[node].space
        for term, layout in self._axes.operand_layouts[node].items():
            tokens, is_given = Tokens(space, layout), term in analysis.data - analysis.computed - analysis.learned
            if (
                is_given
                and value(term).dtype != torch.bool
                and space.spans(layout)
                and _has_one_number_per_token(term, tokens)
            ):
                least = min(_SWAMPS, max(-HIDES, 16 / torch.finfo(value(node).dtype).eps)) if is_direct else _SWAMPS
                swamped = NONE if node in analysis.learned else self._inputs.marked(term, tokens, least=least)
                return self._inputs.outside(swamped, space), self._inputs.marked(term, tokens, least=-HIDES)
        return ALL, NONE


def _moved_from(node: fx.Node) -> set[fx.Node]:
    """The node, and those whose elements it holds."""
    moves = ancestors([node], lambda part: is_a(part, Op.MOVES))
    return {node}.union(*(part.all_input_nodes for part in moves))


def _is_time_major(tokens: Tokens) -> bool:
    row, column = tokens.layout
    if row is None or column is None:
        return False
    return row.inner == 1 if row.dim == column.dim else column.dim < row.dim


def _has_one_number_per_token(node: fx.Node, tokens: Tokens) -> bool:
    return rules.quotient(math.prod(shape(node)), tokens.space.rows * tokens.space.columns) == 1
