"""Stops a model from compiling again and again, where a loop or a cache of its own makes each size a new graph."""

import collections
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ragged_compile import _compat
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.passes.graph.nodes import example_of
from ragged_compile.passes.lower.trace import may_hold_attention

_MOST_SIZES = 8
KEEPS_COMPILING = Remark(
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


class Repeats:
    """The traces that one entry's frames have had."""

    def __init__(self) -> None:
        self._traced: set[types.CodeType] = set()
        self._with_attention: set[types.CodeType] = set()  # The attention may come after a break in the function.
        self._sizes: dict[Any, set[frozenset[int]]] = collections.defaultdict(set)

    def note(self, miss: _compat.Miss, kind: str, traces: Sequence[Trace]) -> None:
        self._traced.add(miss.code)
        self._sizes[id(miss.code), kind].update(trace.fixed_sizes for trace in traces)
        if any(trace.has_attention for trace in traces):
            self._with_attention.add(miss.whole_code)

    def is_pointless(self, miss: _compat.Miss) -> bool:
        """Tells whether this frame's function had no attention when it was traced, so that a graph gained nothing."""
        return miss.code in self._traced and miss.whole_code not in self._with_attention

    def has_had_enough(self, miss: _compat.Miss, kind: str) -> bool:
        """Tells whether this frame already has a graph for too many sizes of this kind of call."""
        return len(self._sizes[id(miss.code), kind]) >= _MOST_SIZES
