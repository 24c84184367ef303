"""The `ragged-compile` command."""

import json

import pytest
import torch

from ragged_compile.cli import bench
from ragged_compile.cli.main import main
from ragged_compile.cli.workload import uncompiled_twin
from ragged_compile.passes import rules
from tests.support.checks import compiled_copy, work_of
from tests.support.models import ENCODER, Encoder, batches, stock

FACTORIES = """
from tests.support.models import Encoder, batches
print("noise on stdout")
def packs(): return Encoder(), batches()[:2]
def averages(): return Encoder(head=lambda x, keep: x.mean(1)), batches()[0]
def sums(): return Encoder(between=lambda x, keep: x.cumsum(1)), batches()[0]
def compiled(): return __import__("ragged_compile").compile(Encoder(), pad_rows="exact"), batches()[0]
def late(): return Encoder(), [batches()[0], {"wrong": 1}]
def bare(): return Encoder()
def unfit(): return Encoder(), {"wrong": 1}
def locked():
    model = Encoder()
    model.lock = __import__("threading").Lock()
    return model, batches()[0]
def silent(): return lambda **batch: None, batches()[0]
def fails(): raise KeyError("oops")
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(command):
        code = main([*command.split(), "--compiler", "eager"])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def folder(tmp_path):
    from transformers import AutoTokenizer

    stock("bert", **ENCODER | {"vocab_size": 30522, "num_hidden_layers": 1}).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_explain_and_diff_with_saved_reports(run, tmp_path):
    code, out, _ = run("explain mine.py:packs --json --html page.html")
    assert code == 0 and json.loads(out)["packed_tokens"] == 21 and "<svg" in (tmp_path / "page.html").read_text()
    (tmp_path / "old.json").write_text(out, encoding="utf-16")  # as PowerShell's > writes it
    code, out, _ = run("explain mine.py:averages --json")
    assert code == 3
    (tmp_path / "new.json").write_text(out)
    assert run("diff old.json old.json")[:2] == (0, "The reports agree.\n")
    assert run("explain new.json")[0] == 3
    code, out, _ = run("diff old.json new.json")
    assert code == 1 and "+padded: attention" in out
    code, out, _ = run("diff old.json --before read-masks --after pack")
    assert code == 0 and "ragged.run" in out and "\x1b" not in out


def test_verify(run, monkeypatch):
    assert "That includes the pad rows" in run("verify mine.py:packs")[1]
    code, out, err = run("verify mine.py:packs --json --pad-rows zero")
    assert code == 0 and json.loads(out)["zeroed_rows"] == 18 + 20 and "verifying" in err
    assert run("verify mine.py:compiled")[0] == 3  # its own pad_rows holds
    monkeypatch.setitem(rules.RULES, torch.ops.aten.cumsum, rules.pointwise)
    code, out, _ = run("verify mine.py:sums")
    assert code == 1 and "aten.cumsum" in out


def test_bench_on_a_folder_and_a_file_of_texts(run, folder, tmp_path, monkeypatch):
    (tmp_path / "texts.csv").write_text("id;Text\n1;One, two\n2;Café\n3;last\n", encoding="utf-16")
    monkeypatch.setattr(torch, "compile", lambda model, compile=torch.compile, **_: compile(model, backend="eager"))
    code, out, err = run("bench model --texts texts.csv --rounds 1 --json")
    result = json.loads(out)
    assert "the column 'Text'" in err and "using 3 of 3 texts" in err
    assert code == 0 and 0 < result["real_token_share"] < 1
    assert list(result["contenders"]) == [bench.EAGER, bench.COMPILED, bench.SORTED, bench.OURS]
    assert result["break_even"] is None or result["break_even"]["batches"] >= 1
    code, out, _ = run("bench mine.py:averages --rounds 1 --quick")
    assert code == 3 and "little to gain: nothing was packed (all-rows-needed)" in out


@pytest.mark.parametrize(
    "sorted_by_length, ours, verdict",
    [
        (1.0, 1.05, "little to gain: 1.05x"),
        (2.0, 2.1, "little to gain over eager, sorted"),
        (2.0, 4.0, "2.00x the best"),
    ],
)
def test_bench_says_when_there_is_little_to_gain(sorted_by_length, ours, verdict):
    stats = type("Stats", (), {"packed_calls": 1, "packed_tokens": 9, "padded_tokens": 10})
    assert verdict in bench._verdict({bench.EAGER: 1.0, bench.SORTED: sorted_by_length, bench.OURS: ours}, stats)


def test_a_crash_isnt_taken_for_a_mismatch(run, monkeypatch):
    monkeypatch.setattr("ragged_compile.verify", lambda *args, **kwargs: 1 / 0)
    code, _, err = run("verify mine.py:packs")
    assert code == 4 and "ZeroDivisionError" in err


def test_a_baseline_is_never_packed():
    model = compiled_copy(Encoder())
    assert not work_of(lambda: uncompiled_twin(model)(**batches()[0])).runs
    assert work_of(lambda: model(**batches()[0])).runs


def test_remote_code_runs_only_when_asked(run, folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("open('ran', 'w').close()\nraise ValueError('far enough')")
    code, _, err = run("explain model")
    assert code == 2 and "--trust-remote-code" in err and not (folder.parent / "ran").exists()
    assert "far enough" in run("explain model --trust-remote-code")[2] and (folder.parent / "ran").exists()


@pytest.mark.parametrize(
    "command, message",
    [
        ("explain absent.py:f", "there is no file absent.py"),
        ("explain mine.py", "write MODEL as file.py:function"),
        ("explain mine.py:bare", "returned a Encoder; it must return (model, inputs)"),
        ("explain mine.py:fails", "failed (KeyError: 'oops')"),
        ("explain mine.py:unfit", "fails on these inputs even uncompiled"),
        ("verify mine.py:late", "fails on these inputs even uncompiled"),
        ("explain mine.py:locked", "the model can't be copied"),
        ("verify mine.py:silent", "nothing to compare"),
        ("explain ~absent/model", "there is no folder"),
        ("explain ./absent", "there is no folder"),
        ("explain .", "can't load '.'"),
        ("explain mine.py:packs --html absent/page.html", "no such folder"),
        ("explain mine.py:packs --device abacus", "can't use --device abacus"),
        ("explain mine.py:packs --kernel flash", "kernel='flash' can't serve this call"),
        ("bench mine.py:packs --texts absent.txt", "can't read absent.txt"),
        ("bench mine.py:packs --texts mine.py", "the factory gives its own inputs"),
        ("diff mine.py mine.py", "isn't valid JSON"),
    ],
)
def test_a_mistake_gets_one_message_and_code_2(run, command, message):
    code, out, err = run(command)
    assert (code, out) == (2, "") and message in err.splitlines()[-1] and "Traceback" not in err


def test_bench_finds_the_batch_at_which_the_compile_is_won_back():
    first, per_batch = {bench.EAGER: 1.0, bench.OURS: 5.0}, {bench.EAGER: 1.0, bench.OURS: 0.5}
    assert bench._break_even(first, per_batch) == {"batches": 9, "seconds": 9.0}
    assert bench._break_even(first, per_batch | {bench.OURS: 1.5}) is None
