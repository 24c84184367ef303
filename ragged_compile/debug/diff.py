"""Unified diffs between the stages of a graph, and between two reports."""

import difflib
import os
import re
import sys
from collections.abc import Iterator, Sequence

from ragged_compile.debug import render_text
from ragged_compile.debug.records import Graph, Record
from ragged_compile.frontend.stages import NAMES, Stage

_COLOURS = {"+": "32", "-": "31", "@": "36"}
_CONTEXT = 3


def matcher(old: Sequence[str], new: Sequence[str]) -> difflib.SequenceMatcher[str]:
    return difflib.SequenceMatcher(None, old, new, autojunk=False)


def _unified(old: Sequence[str], new: Sequence[str], old_name: str, new_name: str) -> Iterator[str]:
    for index, hunk in enumerate(matcher(old, new).get_grouped_opcodes(_CONTEXT) if old != new else ()):
        if index == 0:
            yield from (f"--- {old_name}", f"+++ {new_name}")
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
        yield f"@@ -{old_start + 1},{old_end - old_start} +{new_start + 1},{new_end - new_start} @@"
        for tag, old_from, old_to, new_from, new_to in hunk:
            yield from ((" " if tag == "equal" else "-") + line for line in old[old_from:old_to])
            yield from ("+" + line for line in new[new_from:new_to] if tag != "equal")


def wants_color() -> bool:
    """Returns whether stdout is a terminal that takes colour, and `NO_COLOR` isn't set."""
    is_terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    return is_terminal and not os.environ.get("NO_COLOR")


def _joined(lines: list[str], color: bool | None) -> str:
    color = wants_color() if color is None else color
    lines = [render_text.printable(line) for line in lines]
    return "\n".join(f"\x1b[{_COLOURS[s[0]]}m{s}\x1b[0m" if color and s[:1] in _COLOURS else s for s in lines)


def _texts(graph: Graph, name: str) -> list[str]:
    """Returns the graph's lines after the pass `name`, or after the last pass that it reached if it stopped earlier."""
    stages = [stage for stage in graph.stages if stage.name in NAMES[: NAMES.index(name) + 1]]
    return [line.text for line in (stages[-1] if stages else Stage(name, [])).lines]


def between_stages(record: Record, before: str, after: str, color: bool | None) -> str:
    """Returns a unified diff of each graph, from after the pass `before` to after the pass `after`."""
    for name in (before, after):
        if name not in NAMES:
            raise ValueError(f"there is no pass named {name!r}; the passes are {', '.join(NAMES)}")
    lines: list[str] = []
    for number, graph in enumerate(record.graphs, 1):
        names = (f"graph {number}, after {name}" for name in (before, after))
        lines += _unified(_texts(graph, before), _texts(graph, after), *names)
    return _joined(lines, color)


def _comparable(record: Record) -> list[str]:
    """Returns the lines by which two reports are compared.

    Upgrading a library changes every path and line number, so each source is reduced to its file's name.
    """
    settings = [f"{name}: {given}" for name, given in (record.versions | record.options).items()]
    verdicts = render_text.render(record)
    for source in sorted(record.sources, key=len, reverse=True):
        verdicts = verdicts.replace(render_text.printable(source), re.split(r"[/\\]", source.rpartition(":")[0])[-1])
    graphs = [line for graph in record.graphs for line in ("", *_texts(graph, NAMES[-1]))]
    return [f"model: {record.model}", *settings, "", *verdicts.splitlines(), *graphs]


def between_reports(old: Record, new: Record, color: bool | None) -> str:
    return _joined(list(_unified(_comparable(old), _comparable(new), "old report", "new report")), color)
