"""Supplies the command's texts: from a user's text, CSV or JSON file, or from built-in samples."""

import csv
import json
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import charset_normalizer

from ragged_compile.cli import UsageError

MOST_MEBIBYTES = 32
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_TEXT_NAMES = ("text", "texts", "sentence", "content", "body", "document", "passage", "prompt", "query", "question")
_ONE_COLUMN = "\x1f"  # A delimiter that ordinary text never holds, so each line is one cell.
_DELIMITERS = _ONE_COLUMN + "\t;|,"  # In a tie, the first wins.
_SEPARATOR_LINE = re.compile(r'"?sep=."?\s*', re.IGNORECASE)
_NUMBER = re.compile(r"\W*\d[\d\W]*")  # This matches dates and times too.
_MOST_LINES_ABOVE = 100

Tell = Callable[[str], None]  # Reports each guess about the file to the user, so that none is silent.


def samples() -> list[str]:
    """Returns paragraphs of Python's own manual, whose lengths are as uneven as those of most real texts."""
    paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    texts = sorted(text for text in paragraphs if len(text.split()) >= 8)
    random.Random(0).shuffle(texts)
    return texts


def _decode(data: bytes, tell: Tell) -> str:
    """Decodes the file, normalises its line endings, and drops byte-order marks and a DOS end-of-file mark."""
    found = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
    if found is None:
        raise UsageError("it isn't text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark; save it as UTF-8")
    if "\0" in (text := str(found)):
        raise UsageError(
            "it holds NUL bytes, unlike text in UTF-8, or in UTF-16 with a byte-order mark; save it as UTF-8"
        )
    if found.encoding != "utf_8":
        tell(f"it was read as {found.encoding}")
    return re.sub(r"\r+\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a")


def _find(names: Sequence[str], column: str | None) -> int | None:
    """Returns the index of the name `column`, or, if none was given, of the name that most likely holds the texts."""
    folded, wanted = [name.strip().casefold() for name in names], [column.casefold()] if column else _TEXT_NAMES
    return next((folded.index(name) for name in wanted if name in folded), None)


def _ask_for_column(problem: str, names: Sequence[str]) -> UsageError:
    return UsageError(f"{problem}; choose one of {', '.join(repr(name[:40]) for name in names[:12])} with --column")


def _parsed(text: str, first_line: int = 1) -> Any:
    """Parses one JSON value. A file with a value on each line gives their list."""
    try:
        return json.loads(text, parse_constant=lambda _: None)  # NaN is how pandas writes a blank.
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and "\n" in text:
            return [_parsed(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        raise UsageError(f"line {first_line + error.lineno - 1} isn't valid JSON ({error.msg})") from None


def _json_items(whole: Any, column: str | None, tell: Tell) -> list[Any]:
    """Returns the file's items: its top-level list, the one list that its top-level object holds, or its one value."""
    if isinstance(whole, dict):
        named = [] if (at := _find(list(whole), column)) is None else [list(whole)[at]]
        if named and isinstance(whole[named[0]], dict):  # pandas writes each column as an object, by row number.
            return [{named[0]: text} for text in whole[named[0]].values()]
        lists = [name for name in named or whole if isinstance(whole[name], list)]
        if len(lists) == 1:
            tell(f"its items are the list {lists[0][:40]!r}")
            return whole[lists[0]]
    return whole if isinstance(whole, list) else [whole]


def _text_field(objects: list[dict[str, Any]], column: str | None) -> str:
    """Returns the name of the field that holds the texts. Raises `UsageError` if that is unclear."""
    fields = [field for item in objects for field in item.items()]
    names = list(dict.fromkeys(name for name, field in fields if isinstance(field, str)))
    if not names:
        raise UsageError("none of its fields holds text")
    if (index := _find(names, column)) is not None:
        return names[index]
    if column or len(names) > 1:
        raise _ask_for_column(f"it has no field {column!r}" if column else "several fields hold text", names)
    if nested := next((name for name, field in fields if isinstance(field, list | dict)), None):
        raise _ask_for_column(f"texts inside {nested[:40]!r} can't be read", names)
    return names[0]


def _from_json(text: str, column: str | None, tell: Tell) -> list[str]:
    items, name = _json_items(_parsed(text.rstrip()), column, tell), ""
    if objects := [item for item in items if isinstance(item, dict)]:
        name = _text_field(objects, column)
        tell(f"its texts are the field {name[:40]!r}")
    texts = []
    for number, item in enumerate(items, 1):
        if isinstance(item, dict):
            if (at := _find(list(item), name)) is None:
                raise UsageError(f"item {number} has no field {name!r}")
            item = list(item.values())[at]
        if not isinstance(item, str | None):
            raise UsageError(f"item {number} holds a {type(item).__name__}, not text")
        texts.append(item or "")
    return texts


def _delimiter_of(line: str) -> str:
    """Returns the delimiter that is commonest in the line, outside quotes."""
    return max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", line).count)


def _lines_above_the_header(lines: list[str], column: str | None) -> int:
    """Counts the lines above the one that names the texts' column, such as a title or Excel's `sep=` line."""
    first = next((at for at, line in enumerate(lines) if line.strip() and not _SEPARATOR_LINE.fullmatch(line)), 0)
    widths: list[int] = []
    candidates = [] if (column or "").isdecimal() else lines[first : first + _MOST_LINES_ABOVE]
    for at, line in enumerate(candidates, first):
        reader = csv.reader([line], delimiter=_delimiter_of(line), skipinitialspace=True)
        cells = [cell for cell in next(reader) if cell]
        # A row of data may hold the column's name too. It gives itself away by a number in one of its cells, or by
        # having as many cells as several rows above it.
        is_data = any(map(_NUMBER.fullmatch, cells)) or (len(cells) > 1 and widths.count(len(cells)) > 1)
        if _find(cells, column) is not None and (at == first or not is_data):
            return at
        widths.append(len(cells))
    return first


def _rows(text: str, column: str | None, tell: Tell) -> tuple[str, list[tuple[int, list[str]]]]:
    """Returns the delimiter, and each row from the header on that isn't blank, with its line number."""
    csv.field_size_limit(MOST_MEBIBYTES << 20)
    lines = text.split("\n")
    if any(map(str.strip, lines[: (above := _lines_above_the_header(lines, column))])):
        tell(f"its table starts at line {above + 1}")
    delimiter, rows, line = _delimiter_of(lines[above]), [], above + 1
    table = (each + "\n" for each in lines[above:])
    reader = csv.reader(table, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            rows += [(line, row)] if any(cell.strip() for cell in row) else []
            line = above + reader.line_num + 1
    except csv.Error as error:  # Without `strict`, a stray quote would join all the rows up to the next quote.
        raise UsageError(f"the quotes from line {line} on don't pair up ({error}); double any inside a text") from None
    return delimiter, rows


def _from_table(text: str, column: str | None, tell: Tell) -> list[str]:
    delimiter, rows = _rows(text, column, tell)
    if not rows:
        return []
    header = rows[0][1]
    if (index := _find(header, column)) is not None:
        tell(f"its texts are the column {header[index].strip()[:40]!r}")
        rows = [(line, row) for line, row in rows if row != header]  # Concatenated files repeat the header.
    elif column and column.isdecimal() and 0 < int(column) <= len(header):
        tell(f"its texts are column {column}, with the first line's among them")
        index = int(column) - 1
    else:
        problem = f"no line names a column {column or 'text'!r}"
        raise _ask_for_column(f"{problem} (if it has no header, give a number)", header)
    for line, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            raise UsageError(
                f"line {line} has {len(row)} fields, not {len(header)}; quote texts that hold {delimiter!r}"
            )
    return [row[index] for _, row in rows if index < len(row)]


def read(path: Path, column: str | None, tell: Tell) -> list[str]:
    """Returns the file's texts in order, without the blank ones."""

    def tell_of_file(message: str) -> None:
        tell(f"{path}: {message}")

    try:
        with path.open("rb") as file:
            data = file.read((MOST_MEBIBYTES << 20) + 1)
        if len(data) > MOST_MEBIBYTES << 20:
            raise UsageError(f"it is over the limit of {MOST_MEBIBYTES} MiB; a few hundred texts are enough")
        text, suffix = _decode(data, tell_of_file), path.suffix.lower()
        is_table = suffix in (".csv", ".tsv")
        if suffix in (".jsonl", ".ndjson", ".json") or (not is_table and re.match(r'\s*\{\s*"', text)):
            texts = _from_json(text, column, tell_of_file)
        elif is_table or column:
            texts = _from_table(text, column, tell_of_file)
        else:
            texts = text.split("\n")
        if not (texts := [text.strip() for text in texts if text.strip()]):
            raise UsageError("it holds no text")
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except (UsageError, RecursionError) as error:
        raise UsageError(f"can't use {path}: {error}") from None
    # JSON can hold a lone surrogate, which isn't valid in UTF-8.
    return [text.encode(errors="replace").decode() for text in texts]
