"""Stops a model from compiling again and again, where each size, or each call, needs a new graph."""

import collections
import dataclasses
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.passes.graph.nodes import example_of
from ragged_compile.passes.lower.trace import may_hold_attention

_MOST_SIZES, _MOST_IN_A_ROW = 8, 16
_EACH_CALL = Remark(
    Reason.RECOMPILE_LIMIT,
    f"each of {_MOST_IN_A_ROW} calls in a row has needed a new graph, as a Python value that the model reads keeps "
    "changing, so further such calls run eagerly",
)
_EACH_SIZE = Remark(
    Reason.RECOMPILE_LIMIT,
    f"one kind of call has been compiled for {_MOST_SIZES} different sizes, so it runs eagerly at any other",
)


class Trace(NamedTuple):
    """What matters here about one traced graph."""

    has_attention: bool
    fixed_sizes: frozenset[int]  # The sizes of its inputs, other than weights, that it takes as constants.

    @classmethod
    def of(cls, module: fx.GraphModule) -> "Trace":
        examples = (example_of(node) for node in module.graph.find_nodes(op="placeholder"))
        sizes = (n for x in examples if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) for n in x.shape)
        return cls(may_hold_attention(module), frozenset(int(size) for size in sizes if is_concrete_int(size)) - {0, 1})


@dataclasses.dataclass
class _Streak:
    """A run of calls in each of which one frame had no graph that fitted."""

    first_call: int
    last_call: int
    traced_in: set[int] = dataclasses.field(default_factory=set)

    @property
    def is_hopeless(self) -> bool:
        """Whether to give the last call no graph. One is tried each time the run doubles, in case it has settled."""
        length, tries = self.last_call - self.first_call, len(self.traced_in - {self.last_call}) - _MOST_IN_A_ROW
        return tries >= 0 and length < _MOST_IN_A_ROW << tries + 1


class Repeats:
    """The traces that one entry's frames have had."""

    def __init__(self) -> None:
        self._traced: set[types.CodeType] = set()
        self._with_attention: set[types.CodeType] = set()  # The attention may come after a break in the function.
        self._sizes: dict[Any, set[frozenset[int]]] = collections.defaultdict(set)
        self._streaks: dict[int, _Streak] = {}
        self.calls = 0  # The entry counts its calls here.

    def _streak(self, miss: _compat.Miss) -> _Streak:
        streak = self._streaks.get(id(miss.code))
        if streak is None or streak.last_call < self.calls - 1:
            streak = self._streaks[id(miss.code)] = _Streak(self.calls, self.calls)
        streak.last_call = self.calls
        return streak

    def note(self, miss: _compat.Miss, kind: str, traces: Sequence[Trace]) -> None:
        self._traced.add(miss.code)
        if not running.is_warming_up():
            self._streak(miss).traced_in.add(self.calls)
        self._sizes[id(miss.code), kind].update(trace.fixed_sizes for trace in traces)
        if any(trace.has_attention for trace in traces):
            self._with_attention.add(miss.whole_code)

    def is_pointless(self, miss: _compat.Miss) -> bool:
        """Tells whether this frame's function had no attention when it was traced, so that a graph gained nothing."""
        return miss.code in self._traced and miss.whole_code not in self._with_attention

    def why_no_more(self, miss: _compat.Miss, kind: str) -> Remark | None:
        """Returns a reason not to trace this frame again, for this kind of call."""
        if len(self._sizes[id(miss.code), kind]) >= _MOST_SIZES:
            return _EACH_SIZE
        return _EACH_CALL if self._streak(miss).is_hopeless and not running.is_warming_up() else None
