"""Spares a model the compiles that a changing float, a loop over a size or a second thread would cause."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from ragged_compile._compat import patches
from ragged_compile._compat.features import FEW_RECOMPILES

with FEW_RECOMPILES.needs():
    from torch._dynamo.exc import unimplemented
    from torch._dynamo.symbolic_convert import InstructionTranslator

_ATTENTION = re.compile("scaled_dot_product|flex_attention|multi_head_attention|(?<!log_)softmax")
_calling_threads: set[int] = set()


class Floats:
    """The floats that one model's traces have seen. Each is a constant until this model changes it.

    Dynamo's own record won't do, as all models of a class share it.
    """

    def __init__(self) -> None:
        # The key is a frame and a source. The value is None once the float has changed.
        self._seen: dict[Any, float | None] = {}

    @contextlib.contextmanager
    def varying(self) -> Iterator[None]:
        """Has Dynamo trace a float that has changed as a symbol, until the block ends."""
        # Dynamo would otherwise take a float for a constant before it has asked what that float is.
        without_floats = patches.LAZY_FLOATS.applied(lambda kinds: tuple(kind for kind in kinds if kind is not float))
        with without_floats, patches.FLOATS.applied(self._watching):
            yield

    def _watching(self, stock: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def wrap(builder: Any, value: Any) -> Any:
            if type(value) is float:
                builder.allow_lazy_constant = False
                code = builder.tx.output.root_tx.f_code
                key = code.co_filename, code.co_firstlineno, builder.name
                if self._seen.setdefault(key, value) != value:
                    self._seen[key] = None
                    with torch._dynamo.config.patch(specialize_float=False):
                        return builder.wrap_symfloat(value)
            return stock(builder, value)

        return wrap


def _attentions_in(graph: fx.Graph) -> int:
    return sum(bool(_ATTENTION.search(node.name)) for node in graph.nodes if node.op != "placeholder")


class FixedSizes:
    """The lines at which one model's traces have taken a size as a constant, as `range(length)` does.

    Each new length would have the whole model traced again. So where such a line comes after all the attention, as a
    CRF's loop does, the graph is broken there once a second length shows up.
    """

    def __init__(self) -> None:
        # For each line, it has the first trace's graph, the attentions before that line, and the sizes that it took.
        self._seen: dict[Any, tuple[fx.Graph, int, set[int]]] = {}

    def breaking(self) -> contextlib.AbstractContextManager[None]:
        return patches.FIXED_SIZES.applied(self._watching)

    def _watching(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def evaluate_expr(variable: Any, *args: Any, **kwargs: Any) -> Any:
            size, output = variable.sym_num, InstructionTranslator.current_tx().output
            may_break = not (output.root_tx.one_graph or output.current_tx.error_on_graph_break)
            if may_break and isinstance(size, torch.SymInt) and size.node.hint and not size.node.expr.is_number:
                line, hint = (output.current_tx.f_code, output.current_tx.lineno), int(size.node.hint)
                graph, before, sizes = self._seen.setdefault(line, (output.graph, _attentions_in(output.graph), set()))
                if graph is output.graph:
                    sizes.add(hint)
                elif hint not in sizes and 0 < before == _attentions_in(graph) and _attentions_in(output.graph):
                    why = "A graph would serve only this one size."
                    unimplemented(gb_type="a loop over a size that changes", context="", explanation=why, hints=[])
            return stock(variable, *args, **kwargs)

        return evaluate_expr


def note_calling_thread() -> None:
    """Fixes the order of Dynamo's cache, for the whole process, once a second thread calls.

    A hit moves its graph to the front. A thread that is partway through the cache then misses that graph,
    and compiles it again.
    """
    if len(_calling_threads) < 2:
        _calling_threads.add(threading.get_ident())
        if len(_calling_threads) > 1:
            with FEW_RECOMPILES.needs():
                patches.CACHE_ORDER.target()(False)
