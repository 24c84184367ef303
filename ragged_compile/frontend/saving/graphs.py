"""A compiled graph as data that can be pickled, and the graph that runs from that data."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from ragged_compile import _compat
from ragged_compile.core.options import Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.frontend.graph import ALL_ROWS_NEEDED, CompiledGraph
from ragged_compile.frontend.saving import setting
from ragged_compile.frontend.traits import Traits
from ragged_compile.frontend.variant import Variant
from ragged_compile.integrations import depyf
from ragged_compile.ops.eager_calls import eagerly
from ragged_compile.ops.offloaded import fetch_weight
from ragged_compile.passes.lower.untraced import OP_HOMES
from ragged_compile.passes.needs.outputs import Policy
from ragged_compile.program import Program
from ragged_compile.runtime.runner import Runner

_OTHER_ROWS = Remark(Reason.NOT_SAVED, "the saved program wasn't made for a caller that reads these rows")
_TRACED_NEXT = Remark(Reason.COMPILING, "the cached graph wasn't made for a caller that reads these rows")


@dataclasses.dataclass(frozen=True)
class _Source:
    """Dynamo's graph as Python source, which runs when a call must go padded."""

    text: str
    names: dict[str, Any]
    attributes: dict[str, Any]

    @staticmethod
    def of(module: fx.GraphModule) -> "_Source":
        attributes = {}
        for node in module.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                part = getattr(module, node.target)
                attributes[node.target] = _Source.of(part) if isinstance(part, fx.GraphModule) else part
            if node.target is fetch_weight:
                raise _compat.Unportable("its weights are offloaded")
            if node.target is eagerly:
                raise _compat.Unportable("it is sharded")
            # No guard covers the code that such a function runs.
            if node.op == "call_function" and not _compat.is_from(node.target, *OP_HOMES, "ragged_compile"):
                raise _compat.Unportable(f"the graph calls {node.name}, which Dynamo didn't trace")
        for node in module.graph.nodes:
            node.type = None  # Annotations in the source would need their classes.
        code = module.graph.python_code("self")
        used = {name: value for name, value in code.globals.items() if name in code.src}
        return _Source(code.src, used, attributes)

    @functools.cached_property
    def _forward(self) -> Callable[..., Any]:
        names = dict(self.names)
        exec(compile(self.text, "<saved graph>", "exec"), names)
        return types.MethodType(names["forward"], types.SimpleNamespace(**self.attributes))

    def __call__(self, *arguments: Any) -> Any:
        return self._forward(*arguments)


@dataclasses.dataclass(frozen=True)
class SavedGraph:
    """What is saved of a `CompiledGraph`: its padded form, its traits, and each variant with its program."""

    padded: _Source
    traits: Traits
    # The key is None for a graph that always runs padded.
    variants: dict[tuple[Policy, bool] | None, tuple[Variant, Program | None]]

    @staticmethod
    def of(graph: CompiledGraph) -> "SavedGraph":
        if graph.graph_break:
            raise _compat.Unportable(f"the graph breaks ({graph.graph_break[0]})")
        variants = {}
        for key, variant in graph.likely_variants().items():
            if variant.error:
                raise _compat.Unportable(str(variant.refusal))
            bare = dataclasses.replace(variant, needs=None, runner=None, row_sets=None, parts=None)
            variants[key] = bare, variant.runner.program if variant.runner else None
        return SavedGraph(_Source.of(graph.padded), graph.traits, variants)


def _libraries_of_ops(module: fx.GraphModule) -> set[str]:
    """Returns the namespaces of the graph's custom ops."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    ops = (op for graph in graphs for node in graph.nodes for op in _compat.overloads_of(node.target))
    return {op.namespace for op in ops} - {"aten", "prims", "ragged", "profiler"}


class Stored(NamedTuple):
    """A saved frame, with its pickled `SavedGraph`."""

    frame: _compat.SavedFrame
    graph: bytes
    packages: frozenset[str]  # It is valid only with the versions that these had.
    seconds: float  # It took this long to trace.
    file: str = ""  # It is set for a frame that was found in the cache.

    @staticmethod
    def of(frame: _compat.CompiledFrame, graph: CompiledGraph, seconds: float) -> "Stored":
        pickled, saved = _compat.dumps(SavedGraph.of(graph), {}), frame.saved()
        return Stored(saved, pickled, saved.packages | _libraries_of_ops(graph.padded), seconds)

    def for_the_cache(self, graph: CompiledGraph) -> "Stored":
        """Returns itself, or raises `Unportable` if a later process couldn't tell that it has gone stale."""
        if graph.has_given_up:
            raise _compat.Unportable("it was found to run padded in this process")
        # The graph holds the sizes that an op's fake gave, and only a version could show that the fake has changed.
        if unknown := sorted(_libraries_of_ops(graph.padded) - setting.software(self.packages).keys()):
            raise _compat.Unportable(f"it has a custom op of {unknown[0]}, which has no version")
        return self


class LoadedGraph(CompiledGraph):
    """A graph that runs from a `SavedGraph`. It has no analysis, so it has only the variants that were saved."""

    def __init__(self, saved: SavedGraph, options: Options, on_lack: Callable[[], None] | None = None) -> None:
        """`on_lack` is called when a variant is needed that wasn't saved. It has later calls go to a new trace."""
        self._on_lack = on_lack
        self.padded, self.traits, self._options, self._saved = saved.padded, saved.traits, options, saved.variants  # type: ignore[assignment]
        self.graph_break, self.analysis, self._checks_left, self._variants = None, None, 0, {}
        self._policy, self._has_run_packed = Policy(options.pad_rows), False
        self._padded_for_good = saved.variants[None][0] if None in saved.variants else None

    def _build(self, policy: Policy, ends_in_padding: bool) -> Variant:
        unsaved = Variant(refusal=ALL_ROWS_NEEDED if policy is Policy.EXACT else _OTHER_ROWS)
        if self._on_lack and (policy, ends_in_padding) not in self._saved:
            self._on_lack()
            return Variant(refusal=_TRACED_NEXT)
        variant, program = self._saved.get((policy, ends_in_padding), (unsaved, None))
        runner = Runner(program, self._options, depyf.dump, sum(variant.work_per_token)) if program else None
        return dataclasses.replace(variant, runner=runner)
