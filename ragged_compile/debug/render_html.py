"""A report as one HTML page. It has no scripts, and loads nothing."""

import html
import importlib.resources
import itertools
import re
from collections.abc import Iterator

from ragged_compile.debug import diff, render_text
from ragged_compile.debug.records import Graph, Line, Picture, Record, Region, Stage

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_REGIONS = {
    "packed": "packed: one piece each",
    "attention": "ragged attention",
    "padded": "padded: the model's own ops",
    "eager": "eager: select, plan, pack, unpack",
}


def _escaped(content: object) -> str:
    return html.escape(render_text.printable(str(content)))


def _figure(picture: Picture) -> str:
    height, width = max(1, len(picture.rows)), max([1, *map(len, picture.rows)])
    spans = ((y, match) for y, row in enumerate(picture.rows) for match in re.finditer("#+", row))
    path = "".join(f"M{match.start()} {y}h{len(match[0])}v1h-{len(match[0])}z" for y, match in spans)
    shown_width = round(140 * min(3.0, max(1.0, width / height)))
    return (
        f'<figure style="width:{max(shown_width, 200)}px"><svg role="img" aria-label="{_escaped(picture.title)}" '
        f'viewBox="0 0 {width} {height}" width="{shown_width}" height="140" preserveAspectRatio="none">'
        f'<path d="{path}"/></svg>'
        f"<figcaption>{_escaped(picture.title)} ({picture.height} &times; {picture.width})</figcaption></figure>"
    )


def _region(region: Region) -> str:
    kind = region.kind if region.kind in _REGIONS else "eager"
    label = f"piece {region.piece}" if region.piece else "run" if kind == "attention" else kind
    tip = f"{render_text.counted(region.ops, 'op')}{f', from {region.module}' if region.module else ''}"
    grow = 1 if kind == "attention" else region.ops
    return f'<span class="{kind}" style="flex-grow:{grow}" title="{_escaped(tip)}">{label}</span>'


class _Page:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._anchors = {source: f"source-{number}" for number, source in enumerate(record.sources)}

    def _link(self, source: str, label: str | None = None) -> str:
        shown = _escaped(re.split(r"[/\\]", source)[-1] if label is None else label)
        if source not in self._anchors:
            return shown
        tip = _escaped(f"{source}: {self._record.sources[source]}")
        return f'<a href="#{self._anchors[source]}" title="{tip}">{shown}</a>'

    def _layers(self, graph: Graph) -> Iterator[str]:
        yield '<table class="layers"><tr><th>runs<th>layer<th>in<th>at<th>kernel, or why not'
        for layer, count, modules in render_text.layer_groups(graph):
            verdict, note = "padded" if layer.note else "packed", layer.note
            passed_over = "\n".join(f"not {name}: {why}" for name, why in layer.passed_over.items())
            outcome = f'<span title="{_escaped(passed_over)}">{_escaped(layer.kernel)}</span>'
            if note:
                outcome = f"<b>{_escaped(note.reason)}</b>: {_escaped(note.detail)} {self._link(note.source)}"
                outcome += f"<br>{_escaped(note.remedy)}"
            yield f'<tr><td><span class="tag {verdict}">{verdict}</span>'
            yield f"<td>{_escaped(render_text.layer_title(layer, count))}"
            yield f"<td>{_escaped(modules)}<td>{self._link(layer.source)}<td>{outcome}"
        yield "</table>"

    def _cell(self, line: Line | None, change: str) -> str:
        return f'<td class="{change}">{self._link(line.source, line.text)}' if line else '<td class="absent">'

    def _stage_diff(self, old: Stage, new: Stage) -> Iterator[str]:
        matcher = diff.matcher(*([line.text for line in stage.lines] for stage in (old, new)))
        changes = [code for code in matcher.get_opcodes() if code[0] != "equal"]
        removed, added = sum(code[2] - code[1] for code in changes), sum(code[4] - code[3] for code in changes)
        yield f"<details{' open' * (new.name == 'pack')}><summary>{_escaped(new.name)} <small>"
        yield f"{f'&minus;{removed} +{added}' if changes else 'no change'}</small></summary>"
        yield f'<table class="diff"><tr><th>after {_escaped(old.name)}<th>after {_escaped(new.name)}'
        for index, hunk in enumerate(matcher.get_grouped_opcodes(3) if changes else ()):
            yield '<tr><td colspan="2" class="gap">&ctdot;' * bool(index)
            for tag, old_from, old_to, new_from, new_to in hunk:
                classes = ("same", "same") if tag == "equal" else ("removed", "added")
                for pair in itertools.zip_longest(old.lines[old_from:old_to], new.lines[new_from:new_to]):
                    yield "<tr>" + "".join(map(self._cell, pair, classes))
        yield "</table></details>"

    def _graph(self, number: int, graph: Graph) -> Iterator[str]:
        yield f"<section><h2>Graph {number}{f' <small>run {graph.runs} times</small>' * (graph.runs > 1)}</h2>"
        facts = (f"<b>{label}</b> {_escaped(fact)}" for label, fact in render_text.graph_facts(graph))
        yield f'<p>{" &middot; ".join(facts)}</p><div class="pictures">{"".join(map(_figure, graph.pictures))}</div>'
        yield f'<div class="regions">{"".join(map(_region, graph.regions))}</div><p class="legend">'
        yield "".join(f'<span><i class="{kind}"></i>{_escaped(meaning)}</span>' for kind, meaning in _REGIONS.items())
        yield "</p>"
        if graph.layers:
            yield from self._layers(graph)
        if len(graph.stages) > 1:
            yield "<h3>Passes <small>a line links to its source</small></h3>"
        for old, new in itertools.pairwise(graph.stages):
            yield from self._stage_diff(old, new)
        yield "</section>"

    def body(self) -> Iterator[str]:
        record = self._record
        yield f"<h1>{_escaped(record.model)} <small>ragged_compile</small></h1>"
        yield f'<p class="summary">{"<br>".join(map(_escaped, render_text.summary(record)))}</p>'
        yield from (f'<p class="note">{_escaped(note)}</p>' for note in record.notes)
        for number, graph in enumerate(record.graphs, 1):
            yield from self._graph(number, graph)
        yield '<section><h2>Source lines</h2><table class="sources">' * bool(record.sources)
        for source, code in record.sources.items():
            yield f'<tr id="{self._anchors[source]}"><td>{_escaped(source)}<td><code>{_escaped(code)}</code>'
        yield "</table></section>" * bool(record.sources)
        settings = (f"{name} {given}" for name, given in (record.versions | record.options).items())
        yield f"<footer>{_escaped(', '.join(settings))}</footer>"


def render(record: Record, head: str = "") -> str:
    style = importlib.resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">{head}'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_escaped(record.model)}: ragged_compile report</title><style>{style}</style></head><body>\n"
        + "\n".join(_Page(record).body())
        + "\n</body></html>\n"
    )


def render_inline(record: Record) -> str:
    """A frame keeps our styles and the notebook's apart. Without the base, its links would load the notebook."""
    page = html.escape(render(record, '<base href="about:srcdoc">'))
    style = "width:100%;height:720px;border:0"
    return f'<iframe sandbox title="ragged_compile report" style="{style}" srcdoc="{page}"></iframe>'
