"""Each kind of model as users compile it, with no option. Most other tests run their pieces eagerly, for speed."""

import copy
import re
from pathlib import Path

import pytest
import torch

import ragged_compile
from tests.support.checks import assert_same, run_both, step_of
from tests.support.models import DECODER, ENCODER, HYBRID, VOCABULARY, batches, keep_of, labelled, stock

ONE_LAYER = dict(num_hidden_layers=1)
T5 = dict(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, vocab_size=VOCABULARY, decoder_start_token_id=0)
EXPERTS = DECODER | ONE_LAYER | dict(num_local_experts=4, num_experts_per_tok=2, use_cache=False)
SPEECH = ENCODER | ONE_LAYER | dict(conv_dim=[8], conv_stride=[2], conv_kernel=[4], feat_extract_norm="layer")
SPEECH |= dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
GREEDY = dict(min_new_tokens=3, max_new_tokens=3, do_sample=False)


def pair(*model, **settings):
    return (eager := stock(*model, **settings)), ragged_compile.compile(copy.deepcopy(eager))


def assert_packed(compiled, calls):
    stats = ragged_compile.stats(compiled)
    assert stats.packed_calls == calls and stats.saved_work > 0.1, stats


@pytest.mark.parametrize(
    "model_type, settings, side",
    [
        pytest.param("bert", ENCODER, "right", id="encoder"),
        pytest.param("mixtral", EXPERTS, "right", id="experts", marks=pytest.mark.thorough),
        pytest.param("qwen3_next", HYBRID | dict(use_cache=False), "left", id="hybrid", marks=pytest.mark.thorough),
    ],
)
def test_a_forward(model_type, settings, side):
    eager, compiled = pair(model_type, **settings)
    run_both(eager, compiled, batches(side), tolerance=1e-3)
    assert_packed(compiled, 3)


@pytest.mark.thorough
def test_speech():
    (eager, compiled), keep = pair("wav2vec2", **SPEECH), keep_of([90, 20, 35])
    batch = {"input_values": torch.randn(keep.shape) * keep, "attention_mask": keep.long()}
    frames = eager._get_feature_vector_attention_mask(44, keep.long())
    assert_same(*(model(**batch).last_hidden_state[frames] for model in (compiled, eager)), tolerance=1e-3)
    assert_packed(compiled, 1)


@pytest.mark.smoke
def test_generate():
    (eager, compiled), batch = pair("llama", "AutoModelForCausalLM", **DECODER | ONE_LAYER), batches("left")[0]
    assert torch.equal(compiled.generate(**batch, **GREEDY), eager.generate(**batch, **GREEDY))
    assert_packed(compiled, 3)


@pytest.mark.thorough
def test_an_encoder_decoders_generate():
    (eager, compiled), batch = pair("t5", "AutoModelForSeq2SeqLM", **T5), batches()[0]
    assert torch.equal(compiled.generate(**batch, **GREEDY), eager.generate(**batch, **GREEDY))
    assert ragged_compile.stats(compiled).saved_work > 0.1


@pytest.mark.smoke
@pytest.mark.thorough
def test_a_training_step():
    settings = ENCODER | ONE_LAYER | dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    models, batch = pair("bert", "AutoModelForMaskedLM", **settings), labelled(batches()[0])
    want, got = (step_of(model.train(), batch, lambda out: out.loss) for model in models)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    assert_packed(models[1], 1)


@pytest.mark.smoke
@pytest.mark.thorough
def test_the_readmes_example(capsys):
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    model, batch = names["model"], names["batch"]
    assert "kernel: cpp" in capsys.readouterr().out
    assert_packed(model, 1)
    expected = ragged_compile.restore(model)(**batch).last_hidden_state
    assert_same(names["hidden"], expected, batch["attention_mask"].bool(), 1e-3)
