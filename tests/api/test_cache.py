"""The automatic cache. A later run is played by a new model after Dynamo has forgotten everything."""

import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ragged_compile
from ragged_compile import FallbackWarning
from ragged_compile.cli.main import main
from ragged_compile.frontend.saving import archive, cache, setting
from tests.fuzz import situations
from tests.fuzz.situations import EDITS
from tests.support.checks import (
    assert_same,
    compiled_copy,
    forget_graphs,
    reading_pad_rows,
    run_both,
    step_of,
    traced_graphs,
)
from tests.support.models import DECODER, ENCODER, Encoder, batches, labelled, stock


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache" / "programs"


def traces_of_a_run(eager, entry=None, **options):
    forget_graphs()
    with traced_graphs() as traced:
        run_both(eager, model := compiled_copy(eager, entry, **options), batches()[: 1 if entry else 3])
    assert ragged_compile.stats(model).packed_calls
    return len(traced)


@pytest.mark.parametrize("entry", [None, "backend"])
def test_a_second_run_traces_nothing_whatever_its_weights(folder, entry):
    assert [traces_of_a_run(Encoder(layers=1), entry) for _ in range(2)] == [1, 0]
    assert len(list(folder.iterdir())) == 1 and folder.stat().st_mode & 0o777 == 0o700


def test_training_is_cached():
    eager, batch = stock("bert", "AutoModelForMaskedLM", **ENCODER | dict(num_hidden_layers=1)), labelled(batches()[0])
    for expected in 1, 0:
        forget_graphs()
        with traced_graphs() as traced:
            got = step_of(model := compiled_copy(eager), batch, lambda out: out.loss)
        assert_same(got, step_of(eager, batch, lambda out: out.loss))
        assert (len(traced), ragged_compile.stats(model).packed_calls) == (expected, 1)


def test_generation_is_cached_and_can_then_be_saved(tmp_path):
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1})
    given = batches("left")[0] | {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    for expected in 2, 0:
        forget_graphs()
        with traced_graphs() as traced:
            model = compiled_copy(eager)
            assert torch.equal(model.generate(**given), eager.generate(**given))
        assert len(traced) == expected and ragged_compile.stats(model).packed_calls == 4
    ragged_compile.save(model, tmp_path / "program")
    assert archive.read(tmp_path / "program")[0]["graphs"] == 2


@pytest.mark.filterwarnings("ignore:.*a function of yours that Dynamo")
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_runs_is_never_missed(name):
    line, edited = EDITS[name]
    exec(f"def between(x, keep):\n    {line}\n    return x", vars(situations), found := {})
    eager = Encoder(between=found["between"], layers=1, width=16)
    run_both(eager, compiled_copy(eager), batches()[:1])
    before = eager(**batches()[0])
    with edited():
        forget_graphs()
        run_both(eager, compiled_copy(eager), batches()[:1])
        assert not torch.allclose(eager(**batches()[0]), before)


@pytest.mark.parametrize("changed", [dict(pad_rows="zero"), dict(kernel="torch"), dict(check=1), dict(cache=False)])
def test_other_options_trace_again(changed):
    eager = Encoder(head=lambda x, keep: x * keep[..., None], layers=1)
    assert [traces_of_a_run(eager), traces_of_a_run(eager, **changed)] == [1, 1]


def test_another_version_of_a_library_traces_again(monkeypatch):
    eager = stock("bert", **ENCODER | dict(num_hidden_layers=1))
    assert [traces_of_a_run(eager), traces_of_a_run(eager)] == [1, 0]
    stock_version = setting._version
    monkeypatch.setattr(setting, "_version", lambda name: "99" if name == "transformers" else stock_version(name))
    assert traces_of_a_run(eager) == 1


def test_a_graph_with_a_custom_op_of_the_users_is_not_cached(folder):
    @torch.library.custom_op("cache_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    eager = Encoder(head=lambda x, keep: torch.ops.cache_test.twice(x * keep[..., None]), layers=1)
    assert traces_of_a_run(eager) == 1 and not list(folder.iterdir())


def test_a_caller_that_needs_another_variant_gets_a_new_trace_which_is_then_cached():
    eager = Encoder(layers=1)
    assert traces_of_a_run(eager) == 1
    for expected in 1, 0:
        forget_graphs()
        with traced_graphs() as traced, reading_pad_rows():
            model = compiled_copy(eager)
            for batch in batches() * 3:
                assert_same(model(**batch).mean(1), eager(**batch).mean(1))
        assert len(traced) == expected


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "another's"])
def test_a_damaged_file_is_compiled_again(folder, damage):
    eager = Encoder(layers=1)
    traces_of_a_run(eager)
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    if damage == "another's":
        traces_of_a_run(eager, kernel="torch")
        whole = next(other for other in folder.iterdir() if other != file).read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    file.write_bytes({"cut": whole[:middle], "flipped": flipped, "empty": b""}.get(damage, whole))
    assert [traces_of_a_run(eager), traces_of_a_run(eager)] == [1, 0]


@pytest.mark.parametrize("part", ["itself", "its parent"])
def test_a_folder_that_others_can_write_to_is_refused(folder, part):
    eager = Encoder(layers=1)
    traces_of_a_run(eager)
    (folder if part == "itself" else folder.parent).chmod(0o777)
    with pytest.warns(FallbackWarning, match="cache-refused.*chmod"):
        assert traces_of_a_run(eager) == 1


def test_a_full_disk_or_a_missing_folder_loses_nothing(folder, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").touch()
    assert traces_of_a_run(Encoder(layers=1), cache=tmp_path / "file" / "under it") == 1
    monkeypatch.setattr(os, "fsync", full)
    assert traces_of_a_run(Encoder(layers=1)) == 1 and not list(folder.iterdir())


@pytest.mark.parametrize("word", ["0", "off", "False"])
def test_the_variable_turns_it_off_and_the_option_outranks_that(tmp_path, monkeypatch, word):
    monkeypatch.setenv(cache.VARIABLE, word)
    monkeypatch.chdir(tmp_path)
    assert cache.Cache.named(True) is None
    assert cache.Cache.named("own").folder == tmp_path / "own" / "programs"


def test_the_least_recently_used_go_first(folder, monkeypatch):
    first, second, third = (Encoder(layers=1, width=width) for width in (16, 32, 48))
    assert [traces_of_a_run(each) for each in (first, second, first)] == [1, 1, 0]
    monkeypatch.setattr(cache, "MOST_BYTES", int(1.25 * sum(file.stat().st_size for file in folder.iterdir())))
    assert [traces_of_a_run(each) for each in (third, first, second)] == [1, 0, 1]


def test_the_command_lists_and_clears_only_our_files(folder, capsys):
    traces_of_a_run(Encoder(layers=1))
    (folder / "notes.txt").touch()
    assert main(["cache", "--json"]) == 0
    assert [entry["model"] for entry in json.loads(capsys.readouterr().out)["entries"]] == ["Encoder"]
    assert main(["cache", "clear"]) == 0 and "removed 1 graph" in capsys.readouterr().out
    assert [file.name for file in folder.iterdir()] == ["notes.txt"]


RUNS = """
import torch, ragged_compile
from tests.support.checks import compiled_copy, run_both
from tests.support.models import Encoder, batches
torch.set_grad_enabled(False)
run_both(eager := Encoder(layers=1), model := compiled_copy(eager), batches())
print(ragged_compile.stats(model).packed_calls, torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


@pytest.mark.thorough
def test_processes_that_race_leave_one_whole_file(folder):
    def run(unused):
        return subprocess.check_output(
            [sys.executable, "-W", "error::UserWarning:ragged_compile", "-c", RUNS], text=True
        )

    with ThreadPoolExecutor(3) as pool:
        assert all(output.startswith("3 ") for output in pool.map(run, range(3)))
    assert run(0).split() == ["3", "0"] and len(list(folder.iterdir())) == 1
