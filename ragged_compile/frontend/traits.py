"""What each run needs to know of its graph, as plain data that can be saved."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import sympy
from torch import fx

from ragged_compile import _compat
from ragged_compile.core.autocast import ambient_state
from ragged_compile.core.rounding import tolerance_for
from ragged_compile.kernels import cuda
from ragged_compile.passes.axes.track import Space
from ragged_compile.passes.graph.nodes import is_tensor, outputs, value
from ragged_compile.passes.lower.mutation import written_inputs
from ragged_compile.passes.needs.analysis import Analysis, Surroundings
from ragged_compile.passes.pack.work import PaddedWork, padded_work, unlowered_work

_MOST_TOKENS = 1 << 20


def _most_tokens(space: Space) -> int:
    """Returns a bound on the tokens that the trace's guards allow in a space. It is less than four times too high.

    It tries sizes that are powers of two. If the guards allow none of those, nothing is known.
    """
    sizes = sympy.sympify(space.sequences), sympy.sympify(space.columns)
    if not cuda.of(space.device) or not all(size.is_Atom for size in sizes):
        return _MOST_TOKENS
    symbols = [size for size in dict.fromkeys(sizes) if size.is_Symbol]
    guards = _compat.guards_on(_compat.tracing_fake_mode(), set(symbols))
    trials = itertools.product([sympy.Integer(1 << power) for power in range(1, 21)], repeat=len(symbols))
    for trial in sorted(trials, key=math.prod, reverse=True):
        given = dict(zip(symbols, trial, strict=True))
        if math.prod(trial) <= _MOST_TOKENS and all(guard.xreplace(given) == sympy.true for guard in guards):
            return int(sympy.Mul(*sizes).xreplace(given)) << len(symbols)
    return _MOST_TOKENS


class Traits(NamedTuple):
    """The facts about a graph that hold for all its variants."""

    work: PaddedWork
    under_autocast: bool
    plain_outputs: Sequence[int]  # These are handed out as plain, whole tensors.
    partial_inputs: Sequence[int]  # This field and the next three hold positions of arguments.
    plain_inputs: Sequence[int]
    written: Sequence[int] = ()
    learned: Sequence[int] = ()
    changed: Sequence[str] | None = None  # It is `Surroundings.changed`, for a graph that was analysed.
    is_random: bool = False
    communicates: bool = False  # It talks to other ranks, so no call may run twice.
    has_mixers: bool = False
    is_step: bool = False  # It is a decode step, with its sequences packed.
    tolerance: float = 0  # Its packed results may differ this much from its padded ones by rounding.
    most_tokens: int = _MOST_TOKENS  # Its guards let no call with more tokens than this come to it.

    @property
    def trains(self) -> bool:
        return bool(self.learned)

    @staticmethod
    def of(analysis: Analysis, around: Surroundings) -> "Traits":
        graph = analysis.module.graph
        written, inputs = written_inputs(graph), graph.find_nodes(op="placeholder")
        dtypes = {value(node).dtype for node in analysis.computed if is_tensor(node)} | {*ambient_state().values()}
        return Traits(
            work=padded_work(analysis),
            under_autocast=bool(ambient_state()),
            plain_outputs=[at for at, x in enumerate(outputs(graph)) if is_tensor(x) and x.meta.get("is_plain")],
            partial_inputs=around.partial_inputs,
            plain_inputs=[at for at in around.partial_inputs if at in around.plain_inputs or at in written],
            written=written,
            learned=[at for at, node in enumerate(inputs) if node in analysis.learned],
            changed=around.changed,
            is_random=analysis.is_random,
            communicates=bool(analysis.module.meta["eager_calls"]),
            has_mixers=bool(analysis.mixers),
            is_step=analysis.axes.is_step,
            tolerance=tolerance_for(dtypes, analysis.quantizes),
            most_tokens=max(map(_most_tokens, analysis.axes.spaces), default=_MOST_TOKENS),
        )

    @staticmethod
    def of_unlowered(graph: fx.Graph, around: Surroundings) -> "Traits":
        """Returns the traits of a graph that wasn't analysed, and so always runs padded."""
        plain = sorted(around.stored | around.untraced)
        return Traits(unlowered_work(graph), bool(ambient_state()), plain, around.partial_inputs, around.plain_inputs)
