"""Pieces compiled by Inductor."""

import pytest
import torch

import ragged_compile
from ragged_compile import _compat
from ragged_compile.kernels.cpu import build
from ragged_compile.ops import linear as linear_ops
from ragged_compile.passes import checks
from tests.api.test_serving import call_from_threads
from tests.support.checks import compiled_copy, run_both
from tests.support.models import DECODER, Encoder, batch_of, batches, keep_of, stock


@pytest.fixture
def compiles(monkeypatch):
    seen, compile_piece = [], _compat.inductor_compile

    def spy(module, mode, inputs):
        seen.append(module)
        return compile_piece(module, mode, inputs)

    monkeypatch.setattr(_compat, "inductor_compile", spy)
    return seen


@pytest.mark.thorough
def test_equal_layers_compile_once_for_every_token_count(compiles):
    eager = Encoder(layers=5)
    model = compiled_copy(eager, compiler="inductor", strict=True)
    call_from_threads(eager, model, calls=24)
    sizes = [[0, 0], [1, 0], [2, 0], [7], [512] * 9]
    run_both(eager, model, [batch_of(keep_of(lengths, max(9, *lengths))) for lengths in sizes])
    assert len(compiles) == 3  # before the first attention, between two, and after the last

    targets = [node.target for node in compiles[1].graph.nodes]
    assert targets.count(linear_ops.linear) == 2 and torch.ops.aten.linear.default not in targets

    bad = batches()[0]
    bad["input_ids"][0, 0] = 1000
    with pytest.raises(IndexError, match="out of range"):
        model(**bad)


@pytest.mark.slow
def test_a_decoder_under_autocast_and_inference_mode(compiles):
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | dict(num_hidden_layers=3))
    model = compiled_copy(eager, compiler="inductor", strict=True)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        run_both(eager, model, batches("left"), tolerance=8e-2)
    assert ragged_compile.stats(model).packed_calls == 3 and len(compiles) == 3


@pytest.mark.parametrize(
    "model_type, compiler, compiled", [("bert", "auto", False), ("bert", "inductor", True), ("llama", "auto", True)]
)
@pytest.mark.thorough
def test_without_our_kernels_auto_compiles_only_where_there_is_much_to_fuse(
    model_type, compiler, compiled, monkeypatch
):
    monkeypatch.setattr(build, "refusal", lambda: "it needs g++")
    seen = []
    monkeypatch.setattr(_compat, "inductor_compile", lambda module, *_: seen.append(module) or module)
    eager = stock(model_type, **DECODER | dict(hidden_size=384, intermediate_size=2048, num_hidden_layers=2))
    model = compiled_copy(eager, compiler=compiler, strict=True)
    run_both(eager, model, batches()[:1], tolerance=1e-3)
    assert bool(seen) == compiled and ragged_compile.stats(model).packed_calls == 1


def test_a_size_outside_a_pieces_guards_gets_its_own_code(monkeypatch):
    served = []

    def compile_for_one_side_of_30(module, mode, inputs):
        large = bool(inputs[0] > 30)

        def run(size, *tensors):
            served.append((large, size))
            return module(size, *tensors)

        monkeypatch.setattr(torch._inductor, "compile", lambda *args: run)
        return compile_piece(module, mode, inputs)

    compile_piece = _compat.inductor_compile
    monkeypatch.setattr(_compat, "inductor_compile", compile_for_one_side_of_30)
    eager = Encoder(width=20, layers=1)
    run_both(eager, compiled_copy(eager, compiler="inductor"), batches())
    assert set(served) == {(False, 21), (False, 19), (True, 42)}


def test_with_no_cpp_compiler_auto_packs_with_eager_pieces(monkeypatch):
    monkeypatch.setattr(build, "refusal", lambda: "it needs g++")
    eager = Encoder(width=24)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        model = compiled_copy(eager, compiler="auto")
        with pytest.warns(ragged_compile.FallbackWarning, match=r"C\+\+ compiler"):
            run_both(eager, model, batches())
        stats = ragged_compile.stats(model)
        assert (stats.packed_calls, stats.fallbacks) == (3, {"eager-pieces": 3})
        with pytest.raises(RuntimeError, match="compiler='auto'"):
            compiled_copy(eager, compiler="inductor")(**batches()[0])


def test_the_verifier_refuses_a_piece_that_depends_on_the_padded_size(rewrites):
    compiled_copy(Encoder())(**batches()[0])
    split = rewrites[0][1]
    piece = next(part for part in split.children() if part.meta["kind"].name == "PIECE")
    next(iter(piece.graph.nodes)).meta["spec"] = None
    with pytest.raises(checks.VerificationError, match="may vary"):
        checks.capturable(split)
