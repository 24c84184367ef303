"""`save` and `load`."""

import copy
import importlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import ragged_compile
from ragged_compile import FallbackWarning
from ragged_compile.frontend.model import find
from ragged_compile.frontend.saving import archive
from ragged_compile.kernels import registry
from tests.support.checks import compiled_copy, run_both, step_of, traced_graphs
from tests.support.models import DECODER, ENCODER, Encoder, batch_of, batches, keep_of, labelled, stock

FIRST_VERSION = Path(__file__).parents[1] / "data" / "program-v1.ragged"


def saved(eager, path, *calls, **options):
    model = compiled_copy(eager, **options)
    for batch in calls or batches()[:1]:
        model(**batch)
    ragged_compile.save(model, path)
    return path


def assert_runs_untraced(eager, path, calls, **options):
    with traced_graphs() as traced:
        model = ragged_compile.load(copy.deepcopy(eager), path, **options)
        run_both(eager, model, calls)
    assert not traced and ragged_compile.stats(model).packed_calls == len(calls)
    return model


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    with torch.no_grad():
        return saved(Encoder(layers=1), tmp_path_factory.mktemp("saved") / "program")


def test_it_serves_other_weights_and_shapes_and_a_new_kind_of_call_compiles(program):
    eager = Encoder(layers=1)
    model = assert_runs_untraced(eager, program, batches())
    with traced_graphs() as traced:
        run_both(eager, model, [batch_of(keep_of([5], 7))])
    assert len(traced) == 1
    ragged_compile.save(model, again := program.with_name("again"))
    assert_runs_untraced(eager, again, [*batches(), batch_of(keep_of([2], 9))], strict=True)


def test_a_bad_input_raises_eagers_error_and_later_changes_are_noticed(program):
    eager, bad = Encoder(layers=1), batches()[0]
    model = assert_runs_untraced(eager, program, batches())
    bad["input_ids"][0, 0] = 1000
    with pytest.raises(IndexError, match="out of range"):
        model(**bad)
    for each in (eager, model):
        each.layers[0].norm.eps = 1.0
    with pytest.warns(FallbackWarning, match="eps was 1e-05, and is 1.0"):
        run_both(eager, model, batches())


LOADS = """
import copy, sys, torch, ragged_compile
from tests.support.checks import run_both
from tests.support.models import ENCODER, batches, stock
from ragged_compile.kernels import registry
from ragged_compile.kernels.cpu import cpp_pieces
torch.set_grad_enabled(False), torch.set_num_threads(3)
stock("roberta", **ENCODER)  # a process may hold other models
eager = stock("bert", **ENCODER)
run_both(eager, model := ragged_compile.load(copy.deepcopy(eager), sys.argv[1]), batches())
stats = ragged_compile.stats(model)
assert stats.packed_calls == 3 and not stats.fallbacks and cpp_pieces.functions.cache_info().currsize, stats
assert not torch._dynamo.utils.counters["stats"]["unique_graphs"]
registry.forget()  # Now torch's ops win each timing, as they may on a busy machine.
registry.Family._fastest = lambda self, rivals, *rest: (rivals[-1], {})
torch._dynamo.reset()
run_both(eager, model := ragged_compile.load(copy.deepcopy(eager), sys.argv[1]), batches())
assert not ragged_compile.stats(model).fallbacks
"""


@pytest.mark.thorough
def test_a_new_process_needs_no_tracing_and_no_compiler(tmp_path):
    stock("electra", **ENCODER)  # which the new process lacks
    path = saved(stock("bert", **ENCODER), tmp_path / "program", compiler="auto")
    bare = {"CXX": "no-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty"), "PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", LOADS, path], env=os.environ | bare, capture_output=True, text=True)
    assert done.returncode == 0 and "FallbackWarning" not in done.stderr, done.stderr[-2000:]


def test_no_kernel_is_checked_or_timed_again(tmp_path, monkeypatch):
    path = saved(eager := Encoder(layers=1), tmp_path / "program", *batches(), compiler="auto")
    registry.forget()
    monkeypatch.setattr(registry.Family, "_settle", None)
    assert_runs_untraced(eager, path, batches())


def test_generation(tmp_path):
    eager, batch = stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1}), batches("left")[2]
    model, settings = compiled_copy(eager), {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    model.generate(**batches("left")[0], **settings)
    ragged_compile.save(model, tmp_path / "program")
    with traced_graphs() as traced:
        model = ragged_compile.load(copy.deepcopy(eager), tmp_path / "program")
        assert torch.equal(model.generate(**batch, **settings), eager.generate(**batch, **settings))
    assert not traced and ragged_compile.stats(model).packed_calls


def test_training(tmp_path):
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1, "use_cache": False}).train()
    first, _, second = map(labelled, batches())
    step_of(model := compiled_copy(eager), first, lambda out: out.loss)
    ragged_compile.save(model, tmp_path / "program")
    with traced_graphs() as traced:
        model = ragged_compile.load(copy.deepcopy(eager), tmp_path / "program")
        torch.testing.assert_close(
            *(step_of(each, second, lambda out: out.loss) for each in (model, eager)), atol=1e-4, rtol=1e-3
        )
    assert not traced and ragged_compile.stats(model).packed_calls == 1


def test_a_module_of_torchs_own(tmp_path):
    eager = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x, keep = torch.randn(3, 9, 8), keep_of([9, 2, 4])
    path = saved(eager, tmp_path / "program", batch := {"src": x, "src_key_padding_mask": ~keep})
    with traced_graphs() as traced:
        run_both(eager, model := ragged_compile.load(copy.deepcopy(eager), path), [batch], real=lambda batch: keep)
    assert not traced and ragged_compile.stats(model).packed_calls == 1


def test_a_decorated_function(tmp_path):
    eager = Encoder(layers=1)

    def embed(input_ids, attention_mask):
        return eager(input_ids, attention_mask)

    (compiled := ragged_compile.compile(embed, compiler="eager"))(**batches()[0])
    ragged_compile.save(compiled, tmp_path / "program")
    assert_runs_untraced(embed, tmp_path / "program", batches())


SOURCE = """
import dataclasses, os, torch
from tests.support.models import Encoder
from tests.support import marks
os.environ.pop("RAGGED_TEST_GAIN", None), vars(marks).pop("gain", None)
def maximum(a, b): return 5
@dataclasses.dataclass
class Parts:
    last: object = torch.cos
SCALE = 2
def helper(x, power=1): return x.tanh() ** power
class Settings:
    shift = 1
    @staticmethod
    def finish(x): return x - 3
def scaler(by): return lambda x: x * by
closed = scaler(3)
def tester(kind): return lambda part: isinstance(part, kind)
is_linear = tester(torch.nn.Linear)
act, amp = torch.Tensor.relu, torch.autocast("cpu", torch.bfloat16, enabled=False)
class Model(Encoder):
    def inner(self, x): return x + 5
    def forward(self, input_ids, attention_mask):
        x = helper(self.inner(super().forward(input_ids, attention_mask)) / 9) * SCALE
        x = Parts().last(x) * int(os.getenv("RAGGED_TEST_GAIN", "1")) * getattr(marks, "gain", 1) * max(1, 2)
        with amp:
            x = self.layers[0].mix(act(x)).float() + is_linear(self.token)
        return Settings.finish(closed(x) + Settings.shift)
"""
EDITS = {
    "a global": ("SCALE = 2", "SCALE = 4"),
    "a helper": ("x.tanh()", "x.sin()"),
    "a default": ("power=1", "power=2"),
    "a method": ("x + 5", "x + 6"),
    "forward": ("/ 9", "/ 8"),
    "a class attribute": ("shift = 1", "shift = 2"),
    "a static method": ("x - 3", "x - 4"),
    "a closure": ("scaler(3)", "scaler(5)"),
    "a class in a closure": ("tester(torch.nn.Linear)", "tester(torch.nn.Embedding)"),
    "a tensor's method": ("Tensor.relu", "Tensor.sin"),
    "an environment variable": ('pop("RAGGED_TEST_GAIN", None)', 'update(RAGGED_TEST_GAIN="3")'),
    "a module's new name": ('pop("gain", None)', "update(gain=3)"),
    "a shadowed builtin": ("def maximum", "def max"),
    "a field's default": ("torch.cos", "torch.sin"),
    "an autocast": ("enabled=False", "enabled=True"),
}


def test_stale_code_never_runs(tmp_path, monkeypatch):
    def model_from(text):
        (tmp_path / "edited.py").write_text(text)
        sys.modules.pop("edited", None)
        return importlib.import_module("edited").Model(layers=1)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = saved(model_from(SOURCE), tmp_path / "program")
    assert_runs_untraced(model_from("# Only a comment is new.\n" + SOURCE), path, batches())
    for edit in EDITS.values():
        eager = model_from(SOURCE.replace(*edit))
        with pytest.warns(FallbackWarning, match="stale-program"):
            run_both(eager, ragged_compile.load(copy.deepcopy(eager), path), batches()[:1])


def test_a_patch_of_torchs_layer_is_noticed(tmp_path, monkeypatch):
    eager = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    batch = {"src": torch.randn(3, 9, 8), "src_key_padding_mask": ~(keep := keep_of([9, 2, 4]))}
    path = saved(eager, tmp_path / "program", batch)
    monkeypatch.setattr(type(eager), "_ff_block", lambda layer, x: x * 2)
    with pytest.warns(FallbackWarning, match="stale-program"):
        got = ragged_compile.load(copy.deepcopy(eager), path)(**batch)
    torch.testing.assert_close(got[keep], eager(**batch)[keep])


def edited(program, path, change):
    manifest, bundle = archive.read(program)
    change(manifest)
    archive.write(path, manifest, bundle)
    return path


@pytest.mark.parametrize(
    "change, options, cause",
    [
        (lambda manifest: manifest["software"].update(torch="1.0"), {}, "torch was 1.0"),
        (lambda manifest: manifest["software"].update(ragged_compile="0"), {}, "ragged_compile was 0"),
        (lambda manifest: manifest["machine"].update({"the processor": "Z80"}), {}, "the processor was Z80"),
        (lambda manifest: manifest.update(version=99, options={"novel": 1, "compiler": "eager"}), {}, "version 99"),
        (lambda manifest: None, {"pad_rows": "zero"}, "pad_rows was auto"),
    ],
)
def test_a_program_from_elsewhere_warns_with_the_cause(program, tmp_path, change, options, cause):
    eager = Encoder(layers=1)
    with pytest.warns(FallbackWarning, match=cause), traced_graphs() as traced:
        model = ragged_compile.load(copy.deepcopy(eager), edited(program, tmp_path / "other", change), **options)
        run_both(eager, model, batches()[:1])
    assert traced and ragged_compile.stats(model).packed_calls == 1


def test_the_first_version_opens_and_its_warm_up_is_repeated():
    eager = Encoder(layers=1)
    with pytest.warns(FallbackWarning, match="compiles again"):
        model = ragged_compile.load(copy.deepcopy(eager), FIRST_VERSION)
    with traced_graphs() as traced:
        run_both(eager, model, [*batches(), batch_of(keep_of([3], 5))])
    assert not traced and ragged_compile.stats(model).calls == ragged_compile.stats(model).packed_calls == 4


def test_a_graph_break_is_left_out_with_a_warning(tmp_path):
    def between(x, keep):
        torch._dynamo.graph_break()
        return x

    with pytest.warns(FallbackWarning, match="can't be saved.*graph breaks"):
        path = saved(eager := Encoder(between=between), tmp_path / "program")
    run_both(eager, model := ragged_compile.load(copy.deepcopy(eager), path), batches())
    assert ragged_compile.stats(model).packed_calls == 3


def test_a_damaged_file_is_refused_and_the_model_is_untouched(program, tmp_path):
    whole, model = program.read_bytes(), Encoder(layers=1)
    with zipfile.ZipFile(foreign := tmp_path / "foreign", "w") as file:
        file.writestr("manifest.json", json.dumps([1]))
    middle = len(whole) // 2
    for contents in b"", b"text", whole[:middle], whole[:middle] + bytes(8) + whole[middle + 8 :], foreign.read_bytes():
        (tmp_path / "damaged").write_bytes(contents)
        with pytest.raises(ValueError, match="is damaged, or isn't a saved program"):
            ragged_compile.load(model, tmp_path / "damaged")
    assert "forward" not in vars(model)


def test_a_failed_save_keeps_the_old_file(program, tmp_path, monkeypatch):
    model, path = ragged_compile.load(Encoder(layers=1), program), tmp_path / "program"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda number: (_ for _ in ()).throw(OSError("the disk is full")))
    with pytest.raises(OSError, match="disk is full"):
        ragged_compile.save(model, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_mistakes_are_named(program, tmp_path):
    with pytest.raises(ValueError, match="which this Encoder isn't"):
        ragged_compile.save(Encoder(), tmp_path / "program")
    with pytest.raises(ValueError, match="compiled nothing yet"):
        ragged_compile.save(compiled_copy(Encoder()), tmp_path / "program")
    with pytest.raises(FileNotFoundError, match="no folder"):
        ragged_compile.save(ragged_compile.load(Encoder(layers=1), program), tmp_path / "absent" / "program")


class WithStatistics(Encoder):
    def __init__(self):
        super().__init__(layers=1)
        self.norm = torch.nn.BatchNorm1d(32)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(32))
        self.register_buffer("table", torch.zeros(32), persistent=False)
        self.is_filled = False

    def forward(self, input_ids, attention_mask):
        if not self.is_filled:
            self.table.fill_(2)
            self.is_filled = True
        first = super().forward(input_ids, attention_mask)[:, 0] * self.table
        if self.training:
            self.calls += 1
            self.mean = 0.9 * self.mean + 0.1 * first.mean(0)
        return self.norm(first)


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
def test_made_up_calls_leave_a_training_models_buffers_alone(tmp_path):
    model, batch = compiled_copy(eager := WithStatistics().eval()), batches()[0]
    ragged_compile.warmup(model, **batch)
    ragged_compile.save(model, path := tmp_path / "program")
    stale = ragged_compile.load(copy.deepcopy(eager).train(), path, cudagraphs="off")
    assert ragged_compile.stats(stale).calls == 0 and find(stale).store.warmups
    torch.testing.assert_close(stale.state_dict(), eager.state_dict())
    torch.testing.assert_close(stale.eval()(**batch), eager(**batch))
    ragged_compile.warmup(model.train(), **batch)
    eager.train()(**batch)  # The example itself is a real call.
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
