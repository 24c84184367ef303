"""`Report`, the result of `explain`."""

import os
from pathlib import Path

from ragged_compile.debug import diff, records, render_html, render_text

File = str | os.PathLike[str]


def _written(contents: str, path: File | None) -> str:
    if path is not None:
        Path(path).write_text(contents, encoding="utf-8")
    return contents


class Report:
    """What one call did. Print it, or show it in a notebook. `explain` and `Report.load` make one."""

    def __init__(self, record: records.Record) -> None:
        self._record = record

    @staticmethod
    def load(path: File) -> "Report":
        """Reads a file that `to_json` wrote. Raises ValueError if it is damaged, or from a newer format."""
        return Report(records.from_json(Path(path).read_bytes(), os.fspath(path)))

    def __str__(self) -> str:
        return render_text.render(self._record)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return render_html.render_inline(self._record)

    def diff(self, before: str = "lower", after: str = "split", *, color: bool | None = None) -> str:
        """Returns a unified diff of each graph between two passes. By default, it is coloured only on a terminal.

        It compares the graph after the pass `before` with the graph after the pass `after`. The passes are lower,
        simplify, find-attention, read-masks, pack and split.
        """
        return diff.between_stages(self._record, before, after, color)

    def compare(self, newer: "Report | File", *, color: bool | None = None) -> str:
        """Returns a unified diff from this report to another, or to a saved one. It is empty if nothing changed."""
        other = newer if isinstance(newer, Report) else Report.load(newer)
        return diff.between_reports(self._record, other._record, color)

    def to_html(self, path: File | None = None) -> str:
        """Returns the report as one self-contained page, and also writes it to `path` if that is given."""
        return _written(render_html.render(self._record), path)

    def to_json(self, path: File | None = None) -> str:
        """Returns the whole report as JSON, and also writes it to `path` if that is given."""
        return _written(records.to_json(self._record), path)
