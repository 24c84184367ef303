"""Turns what the graphs of a call did into a report's plain data."""

import bisect
import collections
import dataclasses
import importlib.metadata
import linecache
import sys
from collections.abc import Iterable
from typing import Any

from torch import fx

from ragged_compile.core.options import DEFAULT_BUCKETS, Options
from ragged_compile.core.remarks import Reason, Remark
from ragged_compile.debug.flops import count_flops
from ragged_compile.debug.pictures import pictures_of
from ragged_compile.debug.records import Graph, Layer, Note, Record, Region, RowSet
from ragged_compile.frontend.calls import ModelCall
from ragged_compile.frontend.variant import GraphRun
from ragged_compile.passes.graph.nodes import is_tensor, module_path
from ragged_compile.program import Kind


def _note(remark: Remark) -> Note:
    return Note(remark.reason.code, remark.detail, remark.source, remark.reason.remedy)


def _finishing_note(finished: str) -> Note:
    """Turns a key of `Stats.finished` into a note that a partial tensor's padding had to be computed."""
    output, was_read, line = finished.rpartition(" when read at ")
    detail = f"{output} was finished when it was read" if was_read else f"finished: {finished}"
    return _note(Remark(Reason.PAD_ROWS_READ, detail, line if was_read else ""))


def _layers(run: GraphRun) -> list[Layer]:
    layers = []
    for found in run.variant.findings:
        remark = found.remark or run.refusal
        choice = run.attended[found.name].choice if found.name in run.attended else None
        ran = (choice.kernel.name, choice.passed_over) if choice else ("", {})
        note = _note(remark) if remark else None
        layers.append(Layer(found.kind, found.mask, found.module, found.source, note, *ran))
    return layers


def _region_kind(node: fx.Node, kind: Kind) -> str:
    if kind in (Kind.PIECE, Kind.RUN):
        return "packed" if kind is Kind.PIECE else "attention"
    return "padded" if "origin" in node.meta and kind is Kind.EAGER else "eager"


def _regions(run: GraphRun) -> list[Region]:
    """Returns the graph's regions in the order that they ran. Neighbouring padded or eager ones of a kind merge."""
    if not (run.selection and run.variant.runner and run.variant.parts):
        ops = sum(node.op.startswith("call_") for node in run.graph.padded.graph.nodes)
        return [Region("padded", ops, "", None)]
    parts, regions = run.variant.parts, list[Region]()
    graphs: list[Any] = [parts.get_submodule(n.target).graph for n in parts.graph.nodes if n.op == "call_module"]
    pieces: dict[Any, int] = {}
    for step, graph in zip(run.variant.runner.bound.steps, graphs, strict=True):
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        piece = pieces.setdefault(step.piece, len(pieces) + 1) if step.piece and step.piece.computes else None
        module = module_path(nodes[0]) if step.kind in (Kind.PIECE, Kind.RUN) else ""
        ops_on_tensors = (node for node in nodes if is_tensor(node) or "origin" not in node.meta)
        for kind, ops in collections.Counter(_region_kind(node, step.kind) for node in ops_on_tensors).items():
            if regions and kind == regions[-1].kind and kind in ("padded", "eager"):
                ops += regions.pop().ops
            regions.append(Region(kind, ops, module, piece))
    return regions


def _row_sets(run: GraphRun, buckets: tuple[int, ...]) -> list[RowSet]:
    if run.selection is None:
        return []
    found = zip(run.selection.selector.spaces, run.selection.shapes, run.selection.counts, strict=True)
    return [
        RowSet(*shape, count, buckets[bisect.bisect_left(buckets, count)] if 0 < count <= buckets[-1] else None)
        for space, shape, count in found
        if space.packed.terms
    ]


def _versions() -> dict[str, str]:
    try:
        versions = {"ragged_compile": importlib.metadata.version("ragged-compile")}
    except importlib.metadata.PackageNotFoundError:
        versions = {"ragged_compile": "unknown"}
    imported = [name for name in ("torch", "transformers") if name in sys.modules]
    return versions | {name: str(sys.modules[name].__version__) for name in imported}


def _source_text(source: str) -> str:
    """Returns the line of code that a "file:line" names, or an empty string."""
    file, _, line = source.rpartition(":")
    return linecache.getline(file, int(line)).strip() if line.isdigit() else ""


class Collector:
    """Builds a report's `Record`. It reads each call as that call ends, so that none of its tensors are kept."""

    def __init__(self, model: str, options: Options) -> None:
        self._model, self._options = model, options
        self._graphs: dict[Any, Graph] = {}
        self._remarks: dict[Any, Remark] = {}
        self._padded_tokens = self._packed_tokens = 0

    def add(self, call: ModelCall) -> None:
        self._padded_tokens += call.counts["padded_tokens"]
        self._packed_tokens += call.counts["packed_tokens"]
        self._remarks = call.remarks | self._remarks
        # Without full graphs, `explain` itself takes the buckets away, so a batch that fits none is no fallback.
        if not self._options.allows_full_graphs:
            self._remarks.pop(Reason.OVERSIZE_BATCH, None)
        for run in call.runs:
            key = run.graph, id(run.variant.needs), run.selection is None
            graph = self._graphs.get(key) or self._first(run)
            padded, packed = count_flops(run)
            self._graphs[key] = dataclasses.replace(
                graph,
                runs=graph.runs + 1,
                padded_flops=graph.padded_flops + padded,
                packed_flops=graph.packed_flops + packed,
            )

    def _first(self, run: GraphRun) -> Graph:
        """Describes a graph from its first run, with totals of zero."""
        cause, source = run.graph.graph_break or ("", "")
        return Graph(
            runs=0,
            break_cause=cause,
            break_source=source,
            layers=_layers(run),
            padded_flops=0,
            packed_flops=0,
            row_sets=_row_sets(run, self._options.token_buckets),
            pictures=pictures_of(run.selection) if run.selection else [],
            regions=_regions(run),
            stages=list(run.variant.stages),
            way=run.outcome.way if run.outcome else "",
            ways_passed_over=run.outcome.passed_over if run.outcome else {},
        )

    def record(self, finished: Iterable[str]) -> Record:
        """Returns the record of all the calls so far. `finished` holds keys of `Stats.finished`."""
        graphs = list(self._graphs.values())
        layers = [layer for graph in graphs for layer in graph.layers]
        told = [layer.note for layer in layers if layer.note]
        notes = [_note(r) for r in self._remarks.values() if r.reason.code not in {note.reason for note in told}]
        notes += map(_finishing_note, dict.fromkeys(finished))
        lines = [line for graph in graphs for stage in graph.stages for line in stage.lines]
        named = {item.source for items in (layers, told, notes, lines) for item in items}
        named |= {graph.break_source for graph in graphs}
        sources = {source: _source_text(source) for source in sorted(named) if source}
        options = {name: str(given) for name, given in dataclasses.asdict(self._options).items()}
        options |= {"token_buckets": "default"} if self._options.token_buckets == DEFAULT_BUCKETS else {}
        tokens = self._padded_tokens, self._packed_tokens
        return Record(self._model, _versions(), options, *tokens, graphs, notes, sources)
