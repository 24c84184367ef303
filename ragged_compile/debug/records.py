"""What a report holds, as plain data, and its JSON form. docs/tools.md describes each field."""

import dataclasses
import inspect
import json
import types
import typing
from typing import Any

from ragged_compile.frontend.stages import Stage

FORMAT, VERSION = "ragged-compile-report", 1


@dataclasses.dataclass(frozen=True)
class Note:
    """A fallback to a slower path: its reason's code, where in the model it arose, and what to do about it."""

    reason: str
    detail: str
    source: str
    remedy: str

    def __str__(self) -> str:
        return f"[{self.reason}] {self.detail}{f' at {self.source}' if self.source else ''}. {self.remedy}"


@dataclasses.dataclass(frozen=True)
class Layer:
    """The verdict on one mixer, such as attention, or on a linear layer that stays padded."""

    kind: str
    mask: str
    module: str
    source: str
    note: Note | None  # Why it stayed padded, or None if it ran packed.
    kernel: str
    passed_over: dict[str, str]  # Why each other kernel didn't serve.


@dataclasses.dataclass(frozen=True)
class Region:
    """A part of the graph that runs one way: "packed", "attention" (any mixer), "padded" or "eager"."""

    kind: str
    ops: int
    module: str
    piece: int | None  # Regions with the same number share one compiled piece.


@dataclasses.dataclass(frozen=True)
class Picture:
    """A grid of tokens or an attention mask, drawn in characters. `height` and `width` are its size before sampling."""

    title: str
    height: int
    width: int
    rows: list[str]  # A sample of the grid, with "#" for a token that is computed or a key that is seen.


@dataclasses.dataclass(frozen=True)
class RowSet:
    """The size of a padded batch, and the number of its tokens that were computed."""

    rows: int  # The number of sequences.
    columns: int
    tokens: int
    bucket: int | None  # The token count that a CUDA graph would run at, or None if no bucket fits.


@dataclasses.dataclass(frozen=True)
class Graph:
    """One of Dynamo's graphs. The totals cover all its runs; the row sets and pictures show the first."""

    runs: int
    break_cause: str
    break_source: str
    layers: list[Layer]
    padded_flops: int
    packed_flops: int
    row_sets: list[RowSet]
    pictures: list[Picture]
    regions: list[Region]
    stages: list[Stage]
    way: str = ""  # How the packed program ran. A report of version 1 may lack this field and the next.
    ways_passed_over: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Record:
    """Everything that a report holds."""

    model: str
    versions: dict[str, str]
    options: dict[str, str]
    padded_tokens: int
    packed_tokens: int
    graphs: list[Graph]
    notes: list[Note]  # The fallbacks that no layer carries.
    sources: dict[str, str]  # The line of code at each "file:line" that the report names.


def to_json(record: Record) -> str:
    data = dataclasses.asdict(record)
    for graph in data["graphs"]:
        if not graph["way"]:
            del graph["way"], graph["ways_passed_over"]
    return json.dumps({"format": FORMAT, "version": VERSION, **data}, indent=1) + "\n"


def _read(kind: Any, data: Any, path: str) -> Any:
    """Builds a value of the annotated type `kind` from JSON data, and checks it. `path` names the value in errors."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is types.UnionType:
        return None if data is None else _read(parts[0], data, path)
    if type(data) is not (dict if dataclasses.is_dataclass(kind) else origin):
        raise ValueError(f"{path} has the wrong type ({type(data).__name__})")
    if origin is list:
        return [_read(parts[0], item, f"{path}[{index}]") for index, item in enumerate(data)]
    if origin is dict:
        return {key: _read(parts[1], item, f"{path}.{key}") for key, item in data.items()}
    if isinstance(data, int) and not 0 <= data < 2**80:
        raise ValueError(f"{path} is out of range")
    if origin in (int, str):
        return data
    fields = inspect.signature(kind).parameters
    if missing := [name for name, field in fields.items() if name not in data and field.default is field.empty]:
        raise ValueError(f"{path} has no {missing[0]!r}")
    values = {name: _read(fields[name].annotation, data[name], f"{path}.{name}") for name in fields if name in data}
    return origin(**values)


def from_json(text: str | bytes, name: str) -> Record:
    """Parses a report, which errors call `name`. Unknown fields are ignored, so that later releases may add some."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged or isn't a report: it isn't valid JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'{name} isn\'t a ragged_compile report: it has no "format": "{FORMAT}"')
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{name} is damaged: its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{name} has format version {version}, newer than the {VERSION} that this release reads; "
            "upgrade ragged_compile"
        )
    try:
        return _read(Record, data, "report")
    except ValueError as error:
        raise ValueError(f"{name} is damaged: {error}") from None
