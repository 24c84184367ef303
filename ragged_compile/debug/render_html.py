"""Renders a report as one HTML page, which has no scripts and loads nothing."""

import functools
import html
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2

from ragged_compile.debug import diff, render_text
from ragged_compile.debug.records import Picture, Record
from ragged_compile.frontend.listing import Line
from ragged_compile.frontend.stages import Stage

_REGIONS = {
    "packed": "packed: one piece each",
    "attention": "a mixer, such as attention",
    "padded": "padded: the model's own ops",
    "eager": "eager: select, plan, pack, unpack",
}


class _Drawing(NamedTuple):
    """A `Picture` as an SVG path, with its size in cells and the width at which to show it."""

    height: int
    width: int
    shown_width: int
    path: str


def _drawing(picture: Picture) -> _Drawing:
    height, width = max(1, len(picture.rows)), max([1, *map(len, picture.rows)])
    runs = ((y, match) for y, row in enumerate(picture.rows) for match in re.finditer("#+", row))
    path = "".join(f"M{match.start()} {y}h{len(match[0])}v1h-{len(match[0])}z" for y, match in runs)
    return _Drawing(height, width, round(140 * min(3.0, max(1.0, width / height))), path)


class _Changes(NamedTuple):
    """A side-by-side diff of two stages of a graph, with the numbers of lines removed and added."""

    removed: int
    added: int
    # Each entry is an old line, the new line beside it, and whether they are equal.
    hunks: list[list[tuple[Line | None, Line | None, bool]]]


def _changes(old: Stage, new: Stage) -> _Changes:
    def side_by_side(hunk: Any) -> Iterator[tuple[Line | None, Line | None, bool]]:
        for tag, old_from, old_to, new_from, new_to in hunk:
            for left, right in itertools.zip_longest(old.lines[old_from:old_to], new.lines[new_from:new_to]):
                yield left, right, tag == "equal"

    matcher = diff.matcher(*([line.text for line in stage.lines] for stage in (old, new)))
    changes = [code for code in matcher.get_opcodes() if code[0] != "equal"]
    hunks = [list(side_by_side(hunk)) for hunk in matcher.get_grouped_opcodes(3)] if changes else []
    return _Changes(sum(code[2] - code[1] for code in changes), sum(code[4] - code[3] for code in changes), hunks)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(text=render_text, drawing_of=_drawing, changes_of=_changes, region_kinds=_REGIONS)
    return environment.get_template("page.html.jinja")


def render(record: Record, in_frame: bool = False) -> str:
    anchors = {source: f"source-{number}" for number, source in enumerate(record.sources)}
    return render_text.printable(_template().render(record=record, anchors=anchors, in_frame=in_frame))


def render_inline(record: Record) -> str:
    """Returns the page inside an iframe for a notebook. The frame keeps our styles and the notebook's apart."""
    page, style = html.escape(render(record, in_frame=True)), "width:100%;height:720px;border:0"
    return f'<iframe sandbox title="ragged_compile report" style="{style}" srcdoc="{page}"></iframe>'
