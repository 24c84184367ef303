"""Decides which rows of a tensor that leaves the graph are computed in the call."""

import enum

from torch import fx

from ragged_compile._compat import aten
from ragged_compile.ops.row_expressions import ALL, NONE, BeforeRun, Need
from ragged_compile.passes.axes.shifts import Shift
from ragged_compile.passes.axes.track import Space, Tokens
from ragged_compile.passes.graph.mixer import Mixer
from ragged_compile.passes.graph.nodes import ancestors, is_tensor, operand, packet, shape, value
from ragged_compile.passes.needs.analysis import Analysis, moved_from
from ragged_compile.passes.needs.carried_state import is_read_unmasked_later
from ragged_compile.passes.needs.known_zeros import Zeros
from ragged_compile.passes.needs.partial_reads import Reader, has_one_number_per_token
from ragged_compile.passes.rules import Op, is_a

_DEEPEST = 12  # At most this many ops are followed from an output back to a write to the pad rows.
_SWAMPS = 1e30  # An added term this large leaves nothing of an activation, whatever is done with the sum.


class Policy(enum.StrEnum):
    """Which rows a graph's outputs get. Each gives a variant, and the first three are the values of `pad_rows`."""

    ZERO = "zero"  # Outputs get the real rows, and the caller vouches that nothing reads the others.
    EXACT = "exact"  # Outputs get every row.
    # Outputs get the real rows, and those that a usual caller reads. The others are computed if something reads them.
    AUTO = "auto"
    BARE = "bare"  # It is AUTO without the guess about the caller, for a graph that the guess kept from packing.
    MASKED = "masked"  # It is AUTO, and the caller vouches for the caches that are written in place.
    QUERIES = "queries"  # It is EXACT, but packed, so that pad rows get no keys or values.

    @property
    def is_partial(self) -> bool:
        """Whether outputs may lack rows that are computed later, if something reads them."""
        return self in (Policy.AUTO, Policy.BARE, Policy.MASKED)


class HandedOut:
    """The rows that each output gets under one policy. `labelled` is the result of `labelled_rows`."""

    def __init__(self, zeros: Zeros, policy: Policy, labelled: dict[Space, Need]) -> None:
        self._zeros, self._analysis, self._inputs, self.policy = zeros, zeros.analysis, zeros.inputs, policy
        self._axes, self._labelled = zeros.analysis.axes, labelled
        self.rows: dict[fx.Node, Need] = {}
        self.guesses = False  # Whether it has added rows that only a usual caller reads.
        self.pad_queries: dict[Space, Need] = {}  # `Policy.QUERIES` computes these rows as queries alone.
        # These ops lead from a write to the pad rows to an output. They run padded, and each reads the given rows of
        # its activations.
        self.writers: dict[fx.Node, dict[fx.Node, Need]] = {}

    def add(self, node: fx.Node, written: fx.Node | None = None) -> Need:
        """Records and returns the rows that `node` gets as an output, or as the new contents of the input `written`."""
        rows = self._rows_of(node, written)
        self.rows[node] = self.rows.get(node, NONE) | rows
        return rows

    def _rows_of(self, node: fx.Node, written: fx.Node | None) -> Need:
        analysis, tokens, policy = self._analysis, self._axes.tokens.get(node), self.policy
        if policy is Policy.EXACT or not (tokens and node in analysis.computed and is_tensor(node)):
            return ALL
        is_stored = bool(written.meta["is_state"] if written else node.meta.get("is_stored"))
        if self._axes.is_step:  # A caller says that sequences have finished only if it reads nothing of them.
            is_own = tokens.space.is_step and value(node).is_floating_point() and not (is_stored and policy.is_partial)
            return self._inputs.real_rows(tokens.space) if is_own else ALL
        if is_read_unmasked_later(node, analysis, self._inputs.attended):
            return ALL
        real = self._labelled.get(tokens.space, self._inputs.real_rows(tokens.space))
        if policy is Policy.ZERO:  # A zero among integers would pass for a real id.
            return real if value(node).is_floating_point() else ALL
        if written:
            return real if policy is Policy.MASKED and not is_stored and is_cache_entry(node, analysis) else ALL
        if real == ALL and policy is Policy.AUTO and not node.meta.get("is_plain"):
            real = self._guessed_rows(node, tokens.space)
        if real == ALL or not tokens.space.spans(tokens.layout) or node in analysis.aliases.tangled:
            return ALL
        if policy is Policy.QUERIES:
            return real | self.pad_queries.setdefault(tokens.space, self._inputs.outside(real, tokens.space))
        if node.meta.get("is_plain"):
            return ALL
        if is_cache_entry(node, analysis):
            return real
        return self._with_predictors(node, real) | self._written_rows(node, tokens)

    def _guessed_rows(self, node: fx.Node, space: Space) -> Need:
        """Guesses the real rows of a causal model that has no mask, from the ids that its embedding takes.

        Evaluation harnesses pad such a model's batches on the right, with one id. No row before those can see them.
        """
        mixers = self._mixers_before(node)
        if space.sequences == 1 or not (mixers and all(mixer.may_narrow(self._axes) for mixer in mixers)):
            return ALL
        embeddings = (x for x in sorted(ancestors([node])) if x.target is aten.embedding.default)
        ids = next((operand(x, 1) for x in embeddings if operand(x, 1).op == "placeholder"), None)
        if ids is None or shape(ids) != (space.sequences, space.columns):
            return ALL
        self.guesses = True
        return Need.of(BeforeRun(self._inputs.index(space), self._inputs.ref(ids)))

    def _with_predictors(self, node: fx.Node, real: Need) -> Need:
        """Adds the pad row before each real token, if the model may be causal.

        That row predicts the token, so a shifted loss reads it.
        """
        space, before = self._axes.tokens[node].space, self._mixers_before(node)
        is_causal = any(mixer.may_be_causal and self._axes.spaces_of(mixer)[0].columns != 1 for mixer in before)
        if self.policy is Policy.BARE or space in self._labelled or not is_causal:
            return real
        self.guesses = True
        return real | self._inputs.moved(real, space, space, Shift(-1))

    def _mixers_before(self, node: fx.Node) -> list[Mixer]:
        """Returns the packable mixers that `node` depends on, and that have as many sequences as it has."""
        before, sequences = ancestors([node]), self._axes.tokens[node].space.sequences
        mixers = (mixer for mixer in self._analysis.each_mixer if mixer.output in before and not mixer.problem)
        return [mixer for mixer in mixers if shape(mixer.output)[0] == sequences]

    # Values that the model writes at pad positions

    def _written_rows(self, node: fx.Node, tokens: Tokens) -> Need:
        """Returns the rows of an output that the model sets itself, as `masked_fill` does, and notes the `writers`."""
        writers: dict[fx.Node, dict[fx.Node, Need]] = {}
        from_layers = self._trace_writes(node, _DEEPEST, writers)
        if from_layers in (ALL, self._zeros.nonzero_rows(node)):
            return NONE
        for writer, reads in writers.items():
            known = self.writers.setdefault(writer, {})
            known |= {source: rows | known.get(source, NONE) for source, rows in reads.items()}
        return self._inputs.outside(from_layers, tokens.space)

    def _trace_writes(self, node: fx.Node, depth: int, writers: dict[fx.Node, dict[fx.Node, Need]]) -> Need:
        """Returns the rows of `node` that take a layer's work. The ops on the way are added to `writers`."""
        layouts = self._axes.operand_layouts.get(node)
        is_layer = is_a(node, Op.MATMUL | Op.LAYER) or node in self._analysis.mixers
        if is_layer or not (depth and layouts and is_tensor(node)):
            return ALL
        space, unswamped, reads, rows = self._axes.tokens[node].space, self._unswamped(node), {}, NONE
        for source in self._analysis.computed.intersection(layouts):
            if self._axes.tokens.get(source) != Tokens(space, layouts[source]) or not is_tensor(source):
                return ALL
            reads[source] = unswamped & Reader(node, source, self._analysis, self._inputs).rows_unmasked()
            rows |= reads[source] & self._trace_writes(source, depth - 1, writers)
        if rows != ALL:
            writers[node] = reads
        return rows

    def _unswamped(self, node: fx.Node) -> Need:
        """Reads `x + (1 - keep) * finfo.min`, and returns the rows in which `x` still counts."""
        analysis, space = self._analysis, self._axes.tokens[node].space
        is_sum = packet(node) in (aten.add, aten.sub) and not node.kwargs and value(node).is_floating_point()
        if not is_sum or node in analysis.learned:
            return ALL
        for term, layout in self._axes.operand_layouts[node].items():
            is_given = term in analysis.data - analysis.computed and value(term).is_floating_point()
            if is_given and space.spans(layout) and has_one_number_per_token(term, space):
                return self._inputs.outside(self._inputs.marked(term, Tokens(space, layout), least=_SWAMPS), space)
        return ALL


def is_cache_entry(node: fx.Node, analysis: Analysis) -> bool:
    """Returns whether the node holds keys or values with heads, as attention took them.

    A later call's mask hides their padding.
    """
    sources = (x for x in moved_from(node) & analysis.computed if not is_a(x, Op.MOVES) and x.op != "placeholder")
    feeds_layers = any(is_a(user, Op.MATMUL) and not is_a(user, Op.PAIRWISE) for user in node.users)
    return len(shape(node)) > 3 and not feeds_layers and analysis.attended_entries.issuperset(sources)
