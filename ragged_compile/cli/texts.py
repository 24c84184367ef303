"""Reads texts from a text, CSV or JSON Lines file, as editors and spreadsheets save them."""

import codecs
import collections
import contextlib
import csv
import io
import json
import math
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from ragged_compile.cli import UsageError

MOST_MEBIBYTES = 32
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {b"PK\x03\x04": "a zip or Excel file", b"\x1f\x8b": "compressed", b"PAR1": "Parquet", b"%PDF": "a PDF"}
_TEXT_NAMES = ("text", "texts", "sentence", "content", "body", "document", "passage", "prompt", "query", "question")
_DELIMITERS = ",;\t|"

Tell = Callable[[str], None]  # is told each guess, so that none is silent


def samples() -> list[str]:
    """Paragraphs of Python's own manual, whose lengths are as uneven as most real texts'."""
    paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    texts = sorted(text for text in paragraphs if len(text.split()) >= 8)
    random.Random(0).shuffle(texts)
    return texts


def _encoding(data: bytes) -> str:
    if marked := next((name for mark, name in _MARKS.items() if data.startswith(mark)), None):
        return marked
    even, odd = (data[start:4096:2].count(0) for start in (0, 1))
    if max(even, odd) > max(4 * min(even, odd), len(data[:4096]) // 24, 2):  # UTF-16 with no mark: ASCII has zeros
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _decode(data: bytes, tell: Tell) -> str:
    if kind := next((kind for start, kind in _NOT_TEXT.items() if data.startswith(start)), None):
        raise UsageError(f"it is {kind}; save it as text, CSV or JSON Lines")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        has_utf8 = encoding == "utf-8" and not data.decode(errors="ignore").isascii()
        if encoding != "utf-8" or has_utf8 or re.search(rb"[\x81\x8d\x8f\x90\x9d]", data):
            raise UsageError(f"it isn't valid {encoding} at byte {error.start}; save it as UTF-8") from None
        tell("it isn't UTF-8, so it was read as Windows-1252")
        text = data.decode("cp1252")
    if "\0" in text:
        raise UsageError("it holds NUL bytes, as binary files do; save it as text, CSV or JSON Lines")
    return re.sub(r"\r+\n?|(?<=\n)\ufeff", lambda m: "\n" * (m[0] != "\ufeff"), text.lstrip("\ufeff").rstrip("\x1a"))


def _find(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    folded = [name.strip().casefold() for name in names]
    return next((folded.index(name.casefold()) for name in wanted if name.casefold() in folded), None)


def _ask_for_column(problem: str, names: Sequence[str]) -> UsageError:
    return UsageError(f"{problem}; choose one of {', '.join(repr(name[:40]) for name in names[:12])} with --column")


def _json_lines(text: str, as_one: Exception) -> list[tuple[str, Any]]:
    """`as_one` is why the file isn't one JSON value. That is the fault to name, if even its first line isn't."""
    items: list[tuple[str, Any]] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            items += [(f"line {number}", json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            fault, number = (error, number) if items else (as_one, getattr(as_one, "lineno", number))
            raise UsageError(f"line {number} isn't valid JSON ({getattr(fault, 'msg', 'too deep')})") from None
    return items


def _json_items(text: str, wanted: Sequence[str], tell: Tell) -> list[tuple[str, Any]]:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        return _json_lines(text, error)
    if isinstance(whole, dict):
        named = [] if (at := _find(list(whole), wanted)) is None else [list(whole)[at]]
        lists = [name for name in named or whole if isinstance(whole[name], list)]
        if len(lists) == 1:
            tell(f"its items are the list {lists[0][:40]!r}")
            whole = whole[lists[0]]
    return [(f"item {at}", item) for at, item in enumerate(whole if isinstance(whole, list) else [whole], 1)]


def _text_field(objects: list[dict[str, Any]], column: str | None, tell: Tell) -> str:
    fields = [field for item in objects for field in item.items()]
    names = list(dict.fromkeys(name for name, field in fields if isinstance(field, str)))
    if not names:
        raise UsageError("none of its fields holds text")
    if (index := _find(names, [column] if column else _TEXT_NAMES)) is not None:
        return names[index]
    if column or len(names) > 1:
        raise _ask_for_column(f"it has no field {column!r}" if column else "several fields hold text", names)
    if nested := next((name for name, field in fields if isinstance(field, list | dict)), None):
        raise _ask_for_column(f"texts inside {nested[:40]!r} can't be read", names)
    tell(f"its texts are the field {names[0][:40]!r}")
    return names[0]


def _from_json(text: str, column: str | None, tell: Tell) -> list[str]:
    items = _json_items(text, [column] if column else _TEXT_NAMES, tell)
    objects = [item for _, item in items if isinstance(item, dict)]
    name = _text_field(objects, column, tell) if objects else ""
    texts = []
    for where, item in items:
        if isinstance(item, dict):
            at = _find(list(item), [name])
            if at is None:
                raise UsageError(f"{where} has no field {name!r}")
            item = list(item.values())[at]
        item = None if isinstance(item, float) and math.isnan(item) else item  # as pandas writes a blank
        if not isinstance(item, str | None):
            raise UsageError(f"{where} holds a {type(item).__name__}, not text")
        texts.append(item or "")
    return texts


def _parse(text: str, delimiter: str, **dialect: Any) -> list[tuple[int, list[str]]]:
    """Each row that isn't blank, after its line number."""
    csv.field_size_limit(MOST_MEBIBYTES << 20)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    return [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]


def _rows(text: str, delimiter: str, tell: Tell) -> list[tuple[int, list[str]]]:
    """A stray quote would join all the rows up to the next one."""
    with contextlib.suppress(csv.Error):
        return _parse(text, delimiter, strict=True)
    if delimiter == "\t":
        tell("its quotes don't pair up, so they were read as text")
        return _parse(text, delimiter, quoting=csv.QUOTE_NONE)
    rows = _parse(text, delimiter)
    lines = text.split("\n")
    for line, row in rows:
        if spanned := sum(cell.rstrip("\n").count("\n") for cell in row):
            try:
                _parse("\n".join(lines[line - 1 - spanned : line]), delimiter, strict=True)
            except csv.Error:
                raise UsageError(f"a quote is opened on line {line - spanned} and never closed") from None
    return rows


def _header_at(rows: Sequence[list[str]], names: Sequence[str]) -> int | None:
    """Title rows above a header have fewer cells. Below a row as full as itself, it is data."""
    fullest = 0
    for at, row in enumerate(rows[:10]):
        filled = sum(bool(cell.strip()) for cell in row)
        if _find(row, names) is not None and (filled > fullest or (filled == fullest > 1 and _is_title(rows[at - 1]))):
            return at
        fullest = max(fullest, filled)
    return None


def _is_title(row: list[str]) -> bool:
    """Prose that a comma happened to cut."""
    return len(row[0].split()) > 3


def _delimiter(text: str, names: Sequence[str]) -> str | None:
    """The one that shows a known header, or else cuts nearly every row alike. None: there is one column."""
    samples = {mark: [row for _, row in _parse(text[: 1 << 16], mark)] for mark in _DELIMITERS}
    headers = {mark: rows[at] for mark, rows in samples.items() if (at := _header_at(rows, names)) is not None}
    if headers:
        mark = max(headers, key=lambda mark: len(headers[mark]))
        return mark if len(headers[mark]) > 1 else None
    for mark in _DELIMITERS[::-1]:  # prose has commas, so they go last
        widths = collections.Counter(map(len, samples[mark])).most_common(1)
        if widths and widths[0][0] > 1 and widths[0][1] >= 0.8 * len(samples[mark]):
            return mark
    return None


def _from_table(text: str, column: str | None, tell: Tell) -> list[str]:
    is_number = column and column.isdecimal() and len(column) < 3  # a longer one is a name, such as a year
    wanted = [] if is_number else [column] if column else list(_TEXT_NAMES)
    if stated := re.match(r'"?sep=(.)"?\n', text):  # Excel's own hint
        text = "\n" + text[stated.end() :]
    delimiter = stated[1] if stated else _delimiter(text, wanted)
    rows = _rows(text, delimiter or "\x1f", tell)
    start = _header_at([row for _, row in rows[:10]], wanted)
    if start:
        tell(f"its header is line {rows[start][0]}, so the lines above were skipped")
    if start is not None:
        header, rows = rows[start][1], rows[start + 1 :]
        index = _find(header, wanted) or 0
    elif not rows or (delimiter is None and not column):
        tell("it has no header that names a text column, so every row is a text")
        return [row[0] for _, row in rows]
    elif column and column.isdecimal() and 0 < int(column) <= len(rows[0][1]):
        header, index = rows[0][1], int(column) - 1
        tell(f"column {column} was named by its number, so the first row is a text too")
    else:
        problem = f"it has no column {column!r}" if column else "no column is named 'text'"
        raise _ask_for_column(f"{problem} (with no header, give a column's number)", rows[0][1])
    for line, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            raise UsageError(
                f"line {line} has {len(row)} fields, not {len(header)}; quote texts that hold {delimiter!r}"
            )
    repeated_header = None if start is None else header  # as when files were joined
    return [row[index] for _, row in rows if index < len(row) and row != repeated_header]


def read(path: Path, column: str | None, tell: Tell) -> list[str]:
    """The texts that aren't blank, in order."""

    def tell_of_file(message: str) -> None:
        tell(f"{path}: {message}")

    try:
        with path.open("rb") as file:
            data = file.read((MOST_MEBIBYTES << 20) + 1)
        if len(data) > MOST_MEBIBYTES << 20:
            raise UsageError(f"it is over the limit of {MOST_MEBIBYTES} MiB; a few hundred texts are enough")
        text, suffix = _decode(data, tell_of_file), path.suffix.lower()
        if suffix in (".jsonl", ".ndjson", ".json") or (
            suffix not in (".csv", ".tsv") and re.match(r'\s*\{\s*"', text)
        ):
            texts = _from_json(text, column, tell_of_file)
        elif suffix in (".csv", ".tsv") or column:
            texts = _from_table(text, column, tell_of_file)
        else:
            texts = text.split("\n")
        if not (texts := [text.strip() for text in texts if text.strip()]):
            raise UsageError("it holds no text")
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except (UsageError, csv.Error) as error:
        raise UsageError(f"can't use {path}: {error}") from None
    return [text.encode(errors="replace").decode() for text in texts]  # JSON can hold half a character
