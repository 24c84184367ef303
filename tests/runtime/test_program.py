"""A `Program` is plain data: it runs after it has been serialised and loaded."""

import dataclasses
import io
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch import fx

import ragged_compile
from ragged_compile.core.options import Options
from ragged_compile.passes import checks, pipeline
from ragged_compile.program import Kind
from ragged_compile.runtime.runner import Runner
from tests.support.checks import assert_same, compiled_copy, run_both
from tests.support.models import DECODER, ENCODER, HYBRID, Encoder, TwoTowers, batches, stock, tower_batch


class DataPickler(pickle.Pickler):
    def reducer_override(self, item):
        is_code = isinstance(item, types.FunctionType | types.MethodType) and "ragged_compile" in item.__module__
        assert not is_code and not isinstance(item, fx.Node | fx.Graph | torch.nn.Module | torch._ops.OpOverload), item
        return NotImplemented


def as_bytes(program):
    DataPickler(file := io.BytesIO()).dump(program)
    return file.getvalue()


@pytest.fixture
def reloaded(monkeypatch):
    """Every program that the test causes runs only after a round trip."""
    programs, emit = [], pipeline.emit_program

    def round_trip(*arguments):
        programs.append(pickle.loads(as_bytes(emit(*arguments))))
        return programs[-1]

    monkeypatch.setattr(pipeline, "emit_program", round_trip)
    return programs


def hybrid():
    return stock("qwen3_next", **HYBRID, use_cache=False)


@pytest.mark.parametrize(
    "build, given, options",
    [
        (lambda: stock("bert", **ENCODER), batches("left"), {"freeze": True}),
        (lambda: stock("llama", "AutoModelForCausalLM", **DECODER), batches(), {}),
        (TwoTowers, [tower_batch([3, 5], [9, 2])], {}),
        (lambda: Encoder(head=lambda x, keep: x[:, : max(3, keep.shape[1] // 2)].sum(1)), batches(), {}),
    ],
    ids=["frozen-encoder", "decoder", "two-towers", "a-size-that-branches"],
)
def test_a_loaded_program_gives_eagers_values(reloaded, build, given, options):
    eager = build()
    model = compiled_copy(eager, strict=True, **options)
    run_both(eager, model, given)
    assert reloaded and ragged_compile.stats(model).packed_calls == len(given)


def test_a_hybrid_is_one_stretch_whose_recurrences_run_between_its_graphs(reloaded, gpu):
    eager = hybrid()
    model = compiled_copy(eager, strict=True, kernel="torch", token_buckets=[64], max_segments=8)
    run_both(eager, model, batches("left"), tolerance=1e-3)
    kinds = "".join(step.kind.name[0] for step in reloaded[0].body)
    assert kinds.strip("E") == "PRPRPRP"
    stats = ragged_compile.stats(model)
    assert (stats.captures, stats.replays) == (4, 12)
    runs = [step for step in reloaded[0].body if step.kind is Kind.RUN]
    assert [len(reloaded[0].plans[step.plan]) for step in runs] == [1, 1, 2]


@pytest.mark.thorough
def test_a_program_runs_in_a_process_that_never_saw_the_model(tmp_path, monkeypatch):
    calls, call = [], Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda *given: calls.append(given) or call(*given))
    eager, batch = Encoder(), batches()[2]
    model = compiled_copy(eager, strict=True)
    model(**batches()[0]), model(**batch)
    torch.save((as_bytes(calls[0][0].program), calls[1][1], Options(compiler="eager")), tmp_path / "saved")
    script = """
import pickle, sys, torch
from ragged_compile.runtime.runner import Runner
program, arguments, options = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    torch.save(Runner(pickle.loads(program), options)(arguments)[0], sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved"], check=True)
    assert_same(torch.load(tmp_path / "saved")[0], eager(**batch), batch["attention_mask"].bool(), zeroed=True)


def test_the_verifier_refuses_a_slot_that_is_freed_early(reloaded):
    compiled_copy(Encoder())(**batches()[0])
    first, *rest = reloaded[0].body
    with pytest.raises(checks.VerificationError, match="empty slot"):
        checks.runnable(dataclasses.replace(reloaded[0], body=(dataclasses.replace(first, frees=first.outputs), *rest)))
