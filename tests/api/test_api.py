"""The ways in, the options, `stats`, `restore` and `explain`."""

import copy
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from ragged_compile.core.options import parse_options
from ragged_compile.core.remarks import Reason
from tests.support.checks import assert_same, check_padded, compiled_copy, real_of, run_both, work_of
from tests.support.models import Encoder, additive, batches, key_mask


def test_a_module_is_compiled_in_place_and_keeps_its_class_keys_and_signature():
    model = Encoder()
    eager, signature = copy.deepcopy(model), inspect.signature(model.forward)
    assert ragged_compile.compile(model, compiler="eager") is model
    assert type(model) is Encoder and list(model.state_dict()) == list(eager.state_dict())
    assert inspect.signature(model.forward) == signature
    run_both(eager, model, batches())
    stats = ragged_compile.stats(model)
    assert (stats.calls, stats.packed_calls, stats.graphs, stats.plans, stats.fallbacks) == (3, 3, 1, 3, {})
    assert stats.padded_tokens == sum(batch["input_ids"].numel() for batch in batches())
    assert stats.packed_tokens == sum(int(batch["attention_mask"].sum()) for batch in batches())


def test_restore_undoes_any_number_of_compiles():
    eager, batch = Encoder(), batches()[0]
    model = ragged_compile.compile(compiled_copy(eager), compiler="eager", pad_rows="exact")
    assert_same(model(**batch), eager(**batch))
    assert ragged_compile.restore(model) is model and "forward" not in vars(model)
    assert_same(model(**batch), eager(**batch))
    with pytest.raises(ValueError, match="isn't compiled"):
        ragged_compile.stats(model)


def test_a_forward_set_on_the_instance_is_compiled_and_restored():
    model, batch = Encoder(), batches()[0]
    inner = model.forward
    own = model.forward = lambda **batch: inner(**batch) * 2
    expected = own(**batch)
    assert_same(ragged_compile.compile(model, compiler="eager")(**batch), expected, real_of(batch))
    assert ragged_compile.stats(model).packed_calls == 1
    assert ragged_compile.restore(model).forward is own


def test_decorating_forward_keeps_books_per_module():
    class Model(Encoder):
        @ragged_compile.compile(compiler="eager")
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask)

    first, second, batch = Model(), Model(), batches()[0]
    for model in (first, first, second):
        assert_same(model(**batch), Encoder.forward(model, **batch), real_of(batch))
    assert [ragged_compile.stats(x).packed_calls for x in (first, second, Model.forward)] == [2, 1, 3]
    ragged_compile.restore(first)
    assert_same(first(**batch), Encoder.forward(first, **batch))
    assert work_of(lambda: second(**batch)).runs


def test_decorating_a_function_bare():
    def attend(x, keep):
        """Its docstring."""
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), keep[:, None], scale=0.3)

    compiled, keep = ragged_compile.compile(attend), real_of(batches()[0])
    x = torch.randn(*keep.shape, 8)
    assert_same(compiled(x, keep), attend(x, keep), keep)
    assert compiled.__doc__ == "Its docstring." and ragged_compile.stats(compiled).packed_calls == 1
    assert ragged_compile.restore(compiled) is attend


def test_torch_compile_of_a_module_has_stats_too():
    model = Encoder()
    compiled = torch.compile(model, backend="ragged", options={"compiler": "eager"})
    run_both(model, compiled, batches())
    assert ragged_compile.stats(compiled).packed_calls == 3


@pytest.mark.filterwarnings("ignore:.*pad-rows-read")  # torch 2.11 gives the inner model a graph of its own.
def test_a_compiled_module_inside_another_compile_keeps_its_pad_rows():
    eager, batch = Encoder(), batches()[0]
    inner = compiled_copy(eager)
    outer = ragged_compile.compile(lambda **batch: inner(**batch).mean(1), compiler="eager")
    assert_same(outer(**batch), eager(**batch).mean(1))


@pytest.mark.thorough
def test_the_backend_needs_no_import_and_importing_changes_no_setting():
    script = """
import sys, torch, torch._dynamo, torch._inductor.config, torch.fx.experimental._config as shapes
configs = torch._dynamo.config, torch._inductor.config, shapes
def settings():
    flags = torch.is_grad_enabled(), torch.get_num_threads(), torch.get_float32_matmul_precision()
    return flags, [repr(config.get_config_copy()) for config in configs]
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
before = settings()
def attend(x, keep):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, keep[:, None])
arguments = torch.ones(2, 3, 8), torch.ones(2, 3).tril().bool()
assert "ragged_compile" not in sys.modules
assert type(torch.compile(attend, backend="ragged", mode="max-autotune-no-cudagraphs")(*arguments)) is not torch.Tensor
import ragged_compile
assert type(ragged_compile.compile(attend)(*arguments)) is not torch.Tensor
assert settings() == before
"""
    subprocess.run([sys.executable, "-I", "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_row": "zero"}, "unknown option 'pad_row'; the options are 'pad_rows', 'compiler'"),
        ({"pad_rows": "zeros"}, "'zeros' is not one of 'auto', 'zero', 'exact'"),
        ({"kernel": "fast"}, "not one of 'auto', 'torch', 'cpp', 'efficient', 'triton'"),
        ({"cudagraphs": True}, "not one of 'auto', 'off', 'piecewise', 'full'"),
        ({"strict": "yes"}, "not one of True, False"),
        ({"token_buckets": [64, 0]}, "positive integers"),
        ({"token_buckets": "64"}, "positive integers"),
        ({"max_segments": 0}, "positive integer"),
    ],
)
def test_a_bad_option_lists_the_right_ones(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ragged_compile.compile(Encoder(), **options)
    with pytest.raises(Exception, match=message):
        torch.compile(Encoder(), backend="ragged", options=options)(**batches()[0])


def test_mode_sets_cudagraphs_unless_an_option_does():
    assert parse_options({}, "max-autotune-no-cudagraphs", ()).cudagraphs == "off"
    assert parse_options({}, "reduce-overhead", ()).cudagraphs == "auto"
    assert parse_options({"cudagraphs": "full"}, "max-autotune-no-cudagraphs", ()).cudagraphs == "full"
    with pytest.raises(ValueError, match="'reduce-overhead'"):
        parse_options({}, "fastest", ())


@pytest.mark.parametrize("wrong", ["bert-base", Encoder])
def test_compile_says_what_it_takes(wrong):
    with pytest.raises(TypeError, match=r"takes an nn\.Module instance"):
        ragged_compile.compile(wrong)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_call_that_records_no_gradient_packs_in_grad_mode(frozen):
    class Model(Encoder):
        forward = Encoder.forward if frozen else torch.no_grad()(Encoder.forward)

    eager = Model().requires_grad_(not frozen)
    model = compiled_copy(eager, strict=True)
    with torch.enable_grad():
        run_both(eager, model, batches())
        assert torch.is_grad_enabled()
    assert ragged_compile.stats(model).packed_calls == 3


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_no_attention_warns_or_raises(entry):
    model = Encoder(attend=lambda q, k, v, mask: q + v)
    with pytest.warns(ragged_compile.FallbackWarning, match="no attention"):
        check_padded(model, batches(), "no-attention", entry=entry)
    with pytest.raises(ragged_compile.NotPackedError, match="no attention"):
        compiled_copy(model, entry, strict=True)(**batches()[0])


def with_five_axes(q, k, v, mask):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], mask)[0]


def test_strict_raises_for_attention_that_stays_padded():
    with pytest.raises(ragged_compile.NotPackedError, match=r"4 axes at .*test_api.py:\d+"):
        compiled_copy(Encoder(attend=with_five_axes), strict=True)(**batches()[0])


def test_explain_names_each_attention_and_leaves_the_model_alone():
    model, before = Encoder(layers=3), ragged_compile.stats()
    text = str(ragged_compile.explain(model, **batches()[0]))
    assert "3 of 3 attentions packed, in 1 graph. 21 of 39 tokens computed: 46% saved." in text
    assert "packed: attention (key padding) x3" in text and "layers.0, ..., layers.2" in text
    assert f"models.py:{inspect.getsourcelines(type(model.layers[0]).forward)[1] + 2}" in text
    assert "kernel: cpp" in text and "not flash: it needs an NVIDIA GPU" in text
    assert "forward" not in vars(model) and ragged_compile.stats() == before


def test_explain_blames_the_line_that_reads_pad_rows():
    def head(x, keep):
        return x.mean(1)

    text = str(ragged_compile.explain(Encoder(head=head), **batches()[0]))
    assert "0 of 2 attentions packed" in text
    assert f"aten.mean reads every row, padding too at {__file__}:{head.__code__.co_firstlineno + 1}" in text


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_explain_uses_a_compiled_models_options(entry):
    model = compiled_copy(Encoder(), entry, pad_rows="exact", strict=True)
    assert "every row of this batch is needed" in str(ragged_compile.explain(model, **batches()[0]))
    assert ragged_compile.stats(model).calls == 0


def test_explain_tells_what_this_batch_ran_into():
    model = Encoder(mask=lambda keep: additive(key_mask(keep), -1e9), head=lambda x, keep: x[:, 0])
    batch = batches()[0]
    batch["attention_mask"][1] = 0
    assert "[hidden-row]" in str(ragged_compile.explain(model, **batch))


def test_the_types_that_users_receive_are_exported():
    model, batch = compiled_copy(Encoder()), batches()[0]
    assert type(ragged_compile.verify(model, **batch)) is ragged_compile.Verification
    assert type(ragged_compile.stats(model)) is ragged_compile.Stats
    assert type(ragged_compile.RecurrentState(1).plan([0, 1], [0], [1])) is ragged_compile.BatchSplit
    with pytest.raises(ragged_compile.UnavailableError):
        compiled_copy(Encoder(), kernel="flash")(**batch)


def test_the_manual_lists_every_fallback_reason():
    manual = (Path(__file__).parents[2] / "docs" / "what-packs.md").read_text()
    listed = re.findall(r"^\| `([a-z-]+)`( \(quiet\))? \|", manual, re.MULTILINE)
    assert {code: bool(quiet) for code, quiet in listed} == {reason.code: reason.quiet for reason in Reason}


def test_a_frame_that_dynamo_fails_on_runs_eagerly(monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError("planted")

    monkeypatch.setattr(torch._dynamo.symbolic_convert.InstructionTranslator, "run", fail)
    with pytest.warns(ragged_compile.FallbackWarning, match="Dynamo failed on a frame.*planted"):
        eager = Encoder()
        model = compiled_copy(eager)
        run_both(eager, model, batches(), real=None)
    assert ragged_compile.stats(model).fallbacks == {"internal-error": 3}
