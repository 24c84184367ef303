"""What each run needs to know of its graph, as plain data that can be saved."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from ragged_compile.core.autocast import ambient_state
from ragged_compile.core.rounding import tolerance_for
from ragged_compile.passes.graph.nodes import is_tensor, outputs, value
from ragged_compile.passes.lower.mutation import written_inputs
from ragged_compile.passes.needs.analysis import Analysis, Surroundings
from ragged_compile.passes.pack.work import PaddedWork, padded_work, unlowered_work


class Traits(NamedTuple):
    """The facts about a graph that hold for all its variants."""

    work: PaddedWork
    under_autocast: bool
    plain_outputs: Sequence[int]  # These are handed out as plain, whole tensors.
    partial_inputs: Sequence[int]  # This field and the next three hold positions of arguments.
    plain_inputs: Sequence[int]
    written: Sequence[int] = ()
    learned: Sequence[int] = ()
    is_random: bool = False
    communicates: bool = False  # It talks to other ranks, so no call may run twice.
    has_mixers: bool = False
    is_step: bool = False  # It is a decode step, with its sequences packed.
    tolerance: float = 0  # Its packed results may differ this much from its padded ones by rounding.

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
            is_random=analysis.is_random,
            communicates=bool(analysis.module.meta["eager_calls"]),
            has_mixers=bool(analysis.mixers),
            is_step=analysis.axes.is_step,
            tolerance=tolerance_for(dtypes, analysis.quantizes),
        )

    @staticmethod
    def of_unlowered(graph: fx.Graph, around: Surroundings) -> "Traits":
        """Returns the traits of a graph that wasn't analysed, and so always runs padded."""
        plain = sorted(around.stored | around.untraced)
        return Traits(unlowered_work(graph), bool(ambient_state()), plain, around.partial_inputs, around.plain_inputs)
