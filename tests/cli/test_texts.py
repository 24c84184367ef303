"""The files that `--texts` reads."""

import itertools
import json

import pytest

from ragged_compile.cli import UsageError, texts

TEXTS = ["One, two; three", 'Café "quoted"', "last"]
CSV = 'id,text\n1,"One, two; three"\n2,"Café ""quoted"""\n\n3,last\n'
SEMICOLONS = 'id;Text\n1;"One, two; three"\n2;"Café ""quoted"""\n;\n3;last\n'
JSONL = "".join(json.dumps({"id": str(at), "text": text}) + "\n\n" for at, text in enumerate(TEXTS))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, ending):
    files = {
        "a.txt": "\n\n".join(TEXTS),
        "a.csv": CSV,
        "b.CSV": SEMICOLONS,
        "e.csv": 'text\nOne, two; three\n"Café ""quoted"""\nlast',
        "a.tsv": "text\tid\n" + "".join(f"{text}\t1\n" for text in TEXTS),
        "a.jsonl": JSONL,
        "jsonl.txt": JSONL,
        "a.json": json.dumps(TEXTS, indent=1),
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents.replace("\n", ending).encode(encoding))
        assert texts.read(tmp_path / name, None, print) == TEXTS, name


@pytest.mark.parametrize(
    "name, contents, column, outcome",
    [
        ("a.csv", b"title,review\na,b\n", "Review", ["b"]),
        ("a.csv", b"1,a\n2,b\n", "2", ["a", "b"]),
        ("a.csv", b'text\n"two\nlines"\n', None, ["two\nlines"]),
        ("a.csv", b"title,review\na,b\n", None, "choose one of 'title', 'review' with --column"),
        ("a.csv", b"id,type,message\n1,text,hello\n2,image,x\n", None, "choose one of 'id', 'type', 'message'"),
        ("a.csv", b"sent,kind,message\n2024-01-01,text,hello\n", None, "choose one of 'sent', 'kind', 'message'"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}', None, ["a", "b"]),
        ("a.csv", b"id,text\n1,one, two\n", None, "line 2 has 3 fields, not 2"),
        ("a.csv", b'id,text\n1,"one\n2,two\n', None, "quote"),
        ("a.csv", b'id,text\n1,"one\n2,two\n3,so "bad" too\n', None, "the quotes from line 2 on"),
        ("a.csv", b'id,text\n1,"one\ntwo"\n2,"so" bad\n', None, "the quotes from line 4 on"),
        ("a.tsv", b'id\ttext\n1\t"one\n2\t"Jaws" too\n', None, "the quotes from line 2 on"),
        ("a.csv", f"sep=;\n{SEMICOLONS}".encode(), None, TEXTS),
        ("a.csv", b"sep=;\n1;a\n2;b\n", "2", ["a", "b"]),
        ("a.csv", b'The 5" disks,,\nid,Review,stars\n1,a,2\n', "review", ["a"]),
        ("a.csv", b"Reviews, 2024\nid,text\n1,one, two\n", None, "line 3 has 3 fields"),
        ("a.csv", b"who,type,message\nx,image,a\ny,text,b\nz,image,c\n", None, "choose one of 'who', 'type'"),
        ("a.csv", f"Export of 3 rows, by date\n\n{CSV}".encode(), None, TEXTS),
        ("a.csv", b'"one, two"\nthree, four\n', "1", ["one, two", "three, four"]),
        ("a.csv", b"one\ntwo\n", None, "no header, give a number"),
        ("a.csv", CSV.encode("utf-16-le"), None, "UTF-16 with a byte-order mark"),
        ("a.csv", CSV.encode("utf-16-be"), None, "UTF-16 with a byte-order mark"),
        ("a.csv", b"id,2023\n1,a\n", "2023", ["a"]),
        ("a.json", b'{"version": "1.0", "data": [{"text": "a"}, {"text": NaN}]}', None, ["a"]),
        ("a.json", b'{"texts": ["a", "b"], "ids": [1, 2]}', None, ["a", "b"]),
        ("a.json", b'[\n "a",\n "b",\n]', None, "line [34] isn't valid JSON"),
        ("a.jsonl", b'{"id": "a", "messages": []}\n{"id": "b", "messages": []}', None, "inside 'messages'"),
        ("a.csv", b"PK\x03\x04\x14\0\0\0", None, "save it as UTF-8"),
        ("a.jsonl", b'{"a": "x", "b": "y"}', None, "several fields hold text"),
        ("a.jsonl", b'{"text": "x"}\n{"text": \n', None, "line 2 isn't valid JSON"),
        ("a.jsonl", b'{"text": "x"}\n{"other": "y"}\n', None, "item 2 has no field 'text'"),
        ("a.txt", b"one text\0\nand another\n", None, "it holds NUL bytes"),
        ("a.txt", b" \n\n", None, "it holds no text"),
        ("a.txt", "é".encode() + b"\xff", None, "save it as UTF-8"),
        ("a.txt", b"x" * (2**20 + 1), None, "over the limit of 1 MiB"),
    ],
    ids=itertools.count(),
)
def test_columns_and_files_that_are_refused(tmp_path, monkeypatch, name, contents, column, outcome):
    monkeypatch.setattr(texts, "MOST_MEBIBYTES", 1)
    (tmp_path / name).write_bytes(contents)
    if isinstance(outcome, list):
        assert texts.read(tmp_path / name, column, print) == outcome
    else:
        with pytest.raises(UsageError, match=outcome):
            texts.read(tmp_path / name, column, print)
