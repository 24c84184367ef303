"""Unmodified transformers models."""

import pytest
import torch

import ragged_compile
from tests.support.checks import assert_same, check_packs, compiled_copy, real_of
from tests.support.marks import slow_except
from tests.support.models import DECODER, ENCODER, VOCABULARY, batch_of, batches, keep_of, stock

GPT2 = dict(n_embd=32, n_layer=2, n_head=4, vocab_size=VOCABULARY)
DISTILBERT = dict(dim=32, n_layers=2, n_heads=4, hidden_dim=48, vocab_size=VOCABULARY)
CASES = {
    "bert": ("bert", "AutoModel", ENCODER, "right"),
    "bert-left": ("bert", "AutoModel", ENCODER, "left"),
    "bert-classifier": ("bert", "AutoModelForSequenceClassification", ENCODER, "right"),
    "bert-hidden-states": ("bert", "AutoModel", ENCODER | dict(output_hidden_states=True), "right"),
    "roberta-masked-lm": ("roberta", "AutoModelForMaskedLM", ENCODER | dict(pad_token_id=0), "right"),
    "distilbert": ("distilbert", "AutoModel", DISTILBERT, "right"),
    "gpt2": ("gpt2", "AutoModelForCausalLM", GPT2, "right"),
    "llama": ("llama", "AutoModelForCausalLM", DECODER, "right"),
    "llama-classifier": ("llama", "AutoModelForSequenceClassification", DECODER, "right"),
    "qwen3-left": ("qwen3", "AutoModelForCausalLM", DECODER, "left"),
    "mistral-window": ("mistral", "AutoModel", DECODER | dict(sliding_window=4), "left"),
}


@pytest.mark.parametrize("name", CASES)
def test_packs(name):
    model_type, auto, settings, side = CASES[name]
    check_packs(stock(model_type, auto, **settings), batches(side), strict=True)


@pytest.mark.parametrize("entry", ["backend", "dynamic"])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_packs_under_plain_torch_compile(name, entry):
    model_type, auto, settings, side = CASES[name]
    check_packs(stock(model_type, auto, **settings), batches(side), entry=entry, strict=True)


def test_left_padded_loss_reads_the_last_pad_row_as_eager_does():
    labelled = [b | {"labels": b["input_ids"].masked_fill(~real_of(b), -100)} for b in batches("left")]
    check_packs(stock("llama", "AutoModelForCausalLM", **DECODER), labelled)


def test_positions_are_the_models_own():
    given = [b | {"position_ids": torch.randint(50, b["input_ids"].shape)} for b in batches("left")]
    check_packs(stock("llama", **DECODER), given)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check_packs(stock("llama", **DECODER), batches(), tolerance=6e-2, strict=True)


def test_inference_mode():
    model = stock("bert", **ENCODER)
    with torch.inference_mode():
        compiled, batch = compiled_copy(model, strict=True), batches()[0]
        assert_same(compiled(**batch), model(**batch), real_of(batch))
    assert ragged_compile.stats(compiled).packed_calls == 1


def test_generate_reaches_the_compiled_forward_and_goes_on_from_its_cache():
    model = stock("llama", "AutoModelForCausalLM", **DECODER)
    compiled, batch = compiled_copy(model), batches("left")[0]
    settings = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    got, want = compiled.generate(**batch, **settings), model.generate(**batch, **settings)
    assert_same((got.sequences, got.logits), (want.sequences, want.logits))
    assert ragged_compile.stats(compiled).packed_calls == 3  # the decode steps skip the cache's padding


@pytest.mark.parametrize("name", slow_except(["bert", "llama"], "bert"))
@pytest.mark.thorough
def test_at_most_four_graphs_over_500_shapes(name):
    model_type, auto, settings, _ = CASES[name]
    model = stock(model_type, auto, **settings | dict(num_hidden_layers=1, max_position_embeddings=40))
    compiled = compiled_copy(model)
    shapes = [(4, 4), (32, 32), (1, 1), (3, 1), (1, 40), (2, 40), (8, 8)]
    shapes += [(int(torch.randint(1, 9, ())), int(torch.randint(1, 41, ()))) for _ in range(493)]
    padded = 0
    for index, (rows, width) in enumerate(shapes):
        lengths = [width] * rows if index % 5 == 0 else torch.randint(1, width + 1, (rows,)).tolist()
        batch, padded = batch_of(keep_of(lengths, width)), padded + (min(lengths) < width)
        assert_same(compiled(**batch), model(**batch), real_of(batch))
    stats = ragged_compile.stats(compiled)
    assert stats.graphs <= 4
    assert (stats.plans, stats.packed_calls) == (sum(width > 1 for _, width in shapes), padded)
