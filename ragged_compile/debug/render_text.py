"""Renders a report as text. The HTML page uses the same phrases."""

import collections
import itertools
import re
from collections.abc import Iterator

from ragged_compile.debug.records import Graph, Layer, Record
from ragged_compile.passes.needs.findings import LINEAR_LAYER

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters. Names and source lines come from users, and mustn't be able to drive a terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    """Returns the count with its noun, as in "1 graph" or "2 graphs"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def _flops(count: int) -> str:
    scale, unit = next((pair for pair in ((1e12, "T"), (1e9, "G"), (1e6, "M")) if count >= pair[0]), (1e3, "k"))
    return f"{count / scale:.1f} {unit}FLOP"


def summary(record: Record) -> list[str]:
    """Returns the report's opening lines: how many mixers packed, and the share of tokens and FLOPs saved."""
    verdicts = collections.defaultdict(list)
    for layer in (layer for graph in record.graphs for layer in graph.layers if layer.kind != LINEAR_LAYER):
        verdicts[layer.kind].append(layer.note is None)
    counts = ", ".join(f"{sum(packed)} of {len(packed)} {kind}s" for kind, packed in sorted(verdicts.items())[::-1])
    text = f"{counts or '0 of 0 attentions'} packed, in {counted(len(record.graphs), 'graph')}."
    kept, padded = record.packed_tokens, record.padded_tokens
    lines = [f"{text} {kept} of {padded} tokens computed: {1 - kept / padded:.0%} saved." if padded else text]
    done, whole = (sum(getattr(graph, name) for graph in record.graphs) for name in ("packed_flops", "padded_flops"))
    if padded and whole:
        lines.append(f"{_flops(done)} instead of {_flops(whole)}: {1 - done / whole:.0%} of the FLOPs saved.")
    return lines


def layer_groups(graph: Graph) -> Iterator[tuple[Layer, int, str]]:
    """Groups neighbouring layers with equal verdicts, and yields each group's first layer, size and module names."""
    for _, group in itertools.groupby(graph.layers, lambda layer: vars(layer) | {"module": ""}):
        layers = list(group)
        names = [layer.module for layer in layers]
        yield layers[0], len(layers), ", ".join(filter(None, names if len(names) < 3 else [names[0], "...", names[-1]]))


def layer_title(layer: Layer, count: int) -> str:
    return layer.kind + f" ({layer.mask})" * bool(layer.mask) + f" x{count}" * (count > 1)


def graph_facts(graph: Graph) -> list[tuple[str, str]]:
    """Returns (label, text) pairs about a graph's pieces, tokens, way of running and graph break."""
    facts = []
    pieces = [region.piece for region in graph.regions if region.piece]
    if pieces:
        facts.append(("pieces", f"{len(pieces)}, from {len(set(pieces))} compiled"))
    for each in graph.row_sets:
        bucket = f"on CUDA, bucket {each.bucket}" if each.bucket else "no bucket fits"
        facts.append(("tokens", f"{each.tokens} of {each.rows} x {each.columns} ({bucket})"))
    if graph.way:
        facts.append(("ran as", graph.way))
        facts += [("", f"not {name}: {why}") for name, why in graph.ways_passed_over.items()]
    if graph.break_cause:
        facts.append(("break", graph.break_cause + f" at {graph.break_source}" * bool(graph.break_source)))
    return facts


def _block(title: str, details: list[tuple[str, object]]) -> list[str]:
    return ["", title, *(f"  {label and label + ':':8}{detail}" for label, detail in details if detail)]


def render(record: Record) -> str:
    lines = summary(record)
    for number, graph in enumerate(record.graphs, 1):
        if facts := graph_facts(graph):
            lines += _block(f"graph {number}" + f", run {graph.runs} times" * (graph.runs > 1), [*facts])
        for layer, count, modules in layer_groups(graph):
            details: list[tuple[str, object]] = [("in", modules), ("at", layer.source), ("why", layer.note)]
            details.append(("", layer.note and record.sources.get(layer.note.source)))
            details.append(("kernel", layer.kernel))
            details += [("", f"not {name}: {why}") for name, why in layer.passed_over.items()]
            lines += _block(f"{'padded' if layer.note else 'packed'}: {layer_title(layer, count)}", details)
    for note in record.notes:
        lines += ["", str(note)]
    return printable("\n".join(lines))
