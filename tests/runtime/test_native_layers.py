"""With default options, a CPU's layers run in C++, and a warm call runs them all from one call."""

import pytest
import torch

import ragged_compile
from ragged_compile import _compat
from ragged_compile.kernels.cpu import cpp_pieces
from ragged_compile.kernels.cpu.dispatch import PIECES
from tests.support.checks import check_packs, compiled_copy, run_both
from tests.support.marks import slow_except
from tests.support.models import DECODER, ENCODER, Encoder, batch_of, batches, causal, keep_of, stock, with_holes

MODELS = {
    "bert": lambda: stock("bert", **ENCODER),
    "llama": lambda: stock("llama", **DECODER),
    "qwen3": lambda: stock("qwen3", **DECODER),
    "gemma": lambda: stock("gemma", **DECODER),
    "gpt2": lambda: stock("gpt2", n_embd=32, n_layer=2, n_head=4, vocab_size=97),
    "distilbert": lambda: stock("distilbert", dim=32, n_layers=2, n_heads=4, hidden_dim=48, vocab_size=97),
}


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch):
    monkeypatch.setattr(_compat, "inductor_compile", lambda module, *_: module)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", slow_except(MODELS, "bert", "llama"))
def test_all_layers_are_one_call(name, freeze, native_calls):
    eager, batch = MODELS[name](), batches()[2]
    model = check_packs(eager, batches(), compiler="auto", freeze=freeze, strict=True)
    native_calls.clear()
    run_both(eager, model, [batch])
    assert native_calls == ["run_stages"]


@pytest.mark.parametrize("cast", ["weights", "autocast"])
def test_bf16(cast, native_calls):
    eager = MODELS["bert"]().to(torch.bfloat16 if cast == "weights" else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=cast == "autocast"):
        run_both(eager, compiled_copy(eager, compiler="auto", strict=True), batches() * 2, tolerance=8e-2)
    assert native_calls[-1] == "run_stages"


def test_the_current_weights_are_used_however_they_changed(native_calls):
    eager = Encoder()
    model = compiled_copy(eager, compiler="auto", strict=True)
    large = [batch_of(keep_of([90, 33, 70]))] * 2
    for _ in range(2):
        run_both(eager, model, [*batches(), *large])
        for own, theirs in zip(model.parameters(), eager.parameters(), strict=True):
            own.data += (change := 0.05 * torch.randn_like(own))
            theirs.data += change
    assert native_calls[-1] == "run_stages"


def test_every_kind_of_batch(native_calls):
    eager = Encoder(mask=causal)
    keeps = [
        keep_of([5]),
        keep_of([1]),
        keep_of([4, 4]),
        keep_of([3, 9], side="left"),
        with_holes(),
        keep_of([0, 2, 300]),
    ]
    run_both(eager, compiled_copy(eager, compiler="auto"), [batch_of(keep) for keep in keeps for _ in range(2)])
    assert native_calls.count("run_stages") >= 4


def test_an_op_with_no_spelling_stays_in_torch_between_native_ones(native_calls):
    eager = Encoder(between=lambda x, keep: x + x.sin().cumsum(-1))
    model = check_packs(eager, batches(), compiler="auto", strict=True)
    native_calls.clear()
    run_both(eager, model, batches()[:1])
    assert native_calls == ["run_stages"] * 2


def test_a_wrong_kernel_is_passed_over_and_reported_on_every_call(monkeypatch, native_calls):
    run = cpp_pieces.ByOutputsKernel.run
    monkeypatch.setattr(cpp_pieces.ByOutputsKernel, "run", lambda self, call: [-x for x in run(self, call)])
    with pytest.warns(ragged_compile.FallbackWarning, match="cpp-.* kernel disagrees"):
        model = check_packs(Encoder(), batches(), compiler="auto")
    assert ragged_compile.stats(model).fallbacks["kernel-failed"] >= 3 and "run_stages" not in native_calls


def test_where_torch_is_faster_its_piece_is_compiled(monkeypatch, native_calls):
    compiled = []
    monkeypatch.setattr(PIECES, "kernels", PIECES.kernels[::-1])
    monkeypatch.setattr(_compat, "inductor_compile", lambda module, *_: compiled.append(module) or module)
    check_packs(MODELS["llama"](), batches(), compiler="auto", strict=True)
    assert compiled and not native_calls


def test_a_named_attention_kernel_is_kept(native_calls):
    check_packs(Encoder(), batches(), compiler="auto", kernel="torch", strict=True)
    assert set(native_calls) == {"run_piece"}


def test_an_ops_several_results_stay_in_its_part(rewrites):
    def between(x, keep):
        values, places = x.topk(2)
        return torch.nn.functional.linear(x + places.sum(-1, True), mixing).cos() * values[..., :1]

    mixing = torch.randn(32, 32) / 99
    check_packs(Encoder(between=between), batches(), compiler="auto", strict=True)
    inputs = (node for part in rewrites[0][1].children() for node in part.graph.find_nodes(op="placeholder"))
    assert not any("topk" in node.name for node in inputs)
