"""Makes a graph of one torch function that eager code calls on a pending tensor, so that it can wait too."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ragged_compile import _compat
from ragged_compile.core.autocast import ambient_state
from ragged_compile.core.options import Options
from ragged_compile.frontend.compiled_graph import CompiledGraph, Origin
from ragged_compile.frontend.joining import traces
from ragged_compile.frontend.joining.halves import Halves, halves_of
from ragged_compile.frontend.joining.pending import Pending, name_of
from ragged_compile.frontend.substitutes import SUBSTITUTES

_CONSTANTS = int, float, str, slice, type(None), type(...), torch.dtype, torch.device, torch.memory_format
_TENSORS = Tensor, torch.nn.Parameter, Pending
_HOMES = "torch", "torch.functional", "torch.nn.functional", *_compat.HOMES_OF_OPS
_TAKE_SIZES = "view", "reshape", "expand"
_ACT_ON_THE_OBJECT = (
    "data",
    "grad",
    _compat.BASE,
    "__deepcopy__",
    "pin_memory",
    "as_subclass",
    "requires_grad_",
    "detach_",
)
_MOST_TRACES = 16  # of one function and its constants


@dataclasses.dataclass
class _Known:
    made: list[traces.Trace] = dataclasses.field(default_factory=list)
    structure: Any = None  # of its results


@functools.lru_cache(maxsize=1024)
def _known(key: Any) -> _Known:
    return _Known()


def _role(argument: Any) -> traces.Role:
    is_state = isinstance(argument, torch.nn.Parameter)
    varies = (not is_state,) * getattr(argument, "ndim", 1)
    return traces.Role(argument.promise.varies if type(argument) is Pending else varies, is_state, "operand")


def _may_wait(function: Any, leaves: list[Any]) -> bool:
    if (getattr(function, "__module__", None) or "torch") not in _HOMES or name_of(function) in _ACT_ON_THE_OBJECT:
        return False
    bounds = [bound for leaf in leaves if isinstance(leaf, slice) for bound in (leaf.start, leaf.stop, leaf.step)]
    plain = (
        type(x) in _TENSORS and x.layout == torch.strided and not x.is_nested for x in leaves if isinstance(x, Tensor)
    )
    return all(plain) and all(
        isinstance(x, _CONSTANTS) for x in [x for x in leaves if not isinstance(x, Tensor)] + bounds
    )


def as_graph(
    function: Any, args: Any, kwargs: Any, options: Options
) -> tuple[Halves, list[Any], Callable[[Any], Any]] | None:
    """Its halves, their arguments, and what turns their results into the function's. None if it can't wait."""
    leaves, structure = _compat.tree_flatten((args, kwargs))
    if not _may_wait(function, leaves):
        return None
    takes_sizes = name_of(function) in _TAKE_SIZES
    sizes = {size for x in leaves if type(x) is Pending for size, v in zip(x.shape, x.promise.varies, strict=True) if v}
    given = [
        at for at, x in enumerate(leaves) if isinstance(x, Tensor) or (takes_sizes and type(x) is int and x in sizes)
    ]
    arguments = [leaves[at] for at in given]
    constants, roles = [None if at in given else x for at, x in enumerate(leaves)], tuple(map(_role, arguments))
    pending, kinds = [at for at, x in enumerate(arguments) if type(x) is Pending], traces.kinds_of(arguments)
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments)
    settings = trains, *ambient_state().items()
    known = _known((function, str(structure), repr(constants), tuple(given), tuple(pending), kinds, roles, settings))

    def eager_op(*own: Any) -> list[Any]:
        filled = dict(enumerate(constants)) | dict(zip(given, own, strict=True))
        own_args, own_kwargs = _compat.tree_unflatten(filled.values(), structure)
        results, known.structure = _compat.tree_flatten(SUBSTITUTES.get(function, function)(*own_args, **own_kwargs))
        if not (results and all(isinstance(result, Tensor) for result in results)):
            raise TypeError(f"{name_of(function)} gives more than tensors")
        return results

    def compile(graph: fx.Graph, nodes: list[fx.Node], examples: list[Any]) -> CompiledGraph:
        graph.output(graph.call_function(eager_op, tuple(nodes)))
        module = fx.GraphModule({}, graph)
        module.meta["records_gradients"] = trains
        with _compat.quiet_fake_errors():
            return CompiledGraph(module, examples, options, False, Origin(None, set(), must_analyse=True))

    if not (found := traces.find(known.made, arguments, kinds)):
        if len(known.made) == _MOST_TRACES:
            return None
        made, symbols = traces.trace(arguments, kinds, roles, compile)
        analysis = made.graph.analysis
        # If it fixed a size of its pending operand, each new size would compile the whole model again.
        is_general = analysis and not (made.fixes_a_size and _fixes_pending(analysis, len(symbols), pending, roles))
        cut = halves_of(analysis, [len(symbols) + at for at in pending]) if analysis and is_general else None
        # Not the graph itself: if it failed, its error holds the model's frames, and so its pending tensors.
        known.made.append(dataclasses.replace(made, graph=cut))
        found = known.made[-1], symbols
    if (halves := found[0].graph) is None:
        return None
    return halves, [*found[1], *arguments], lambda results: _compat.tree_unflatten(results, known.structure)


def _fixes_pending(analysis: Any, symbols: int, pending: list[int], roles: tuple[traces.Role, ...]) -> bool:
    examples = [node.meta["val"] for node in analysis.module.graph.find_nodes(op="placeholder")[symbols:]]
    sizes = (
        size for at in pending for size, varies in zip(examples[at].shape, roles[at].varies, strict=True) if varies
    )
    return any(isinstance(_compat.expression(size), int) for size in sizes)
