"""Calls that go round a compiled model's `forward`."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ragged_compile
from tests.support.checks import assert_same, compiled_copy, reading_pad_rows, real_of, run_both, work_of
from tests.support.models import DECODER, batches, stock


@pytest.fixture
def eager():
    return stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1, "use_cache": False})


def test_the_backbone_packs_also_in_a_copy_and_not_once_restored(eager):
    model = compiled_copy(eager, strict=True)
    twin, other = copy.deepcopy(model), type(eager)(eager.config).eval()
    twin.load_state_dict(other.state_dict())
    for plain, compiled in (eager, model), (other, twin):
        run_both(plain.model, compiled.model, batches())
        assert ragged_compile.stats(compiled).packed_calls == 3
    assert b"ragged_compile" not in pickle.dumps(model)
    replica = model.model._replicate_for_data_parallel()
    assert replica._compiled_call_impl is None
    ragged_compile.restore(model)
    assert not work_of(lambda: model.model(**batches()[0])).runs
    assert [vars(part).keys() for part in model.modules()] == [vars(part).keys() for part in eager.modules()]


class Tagger(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.mix = encoder, torch.nn.Conv1d(32, 4, 3, padding=1)

    def forward(self, **batch):
        return self.predict(**batch)

    def predict(self, **batch):
        return self.mix(self.encoder(**batch)[0].mT).mT


@pytest.mark.parametrize("is_another_model", [False, True])
def test_a_models_own_code_that_we_never_saw_gets_the_backbones_pad_rows(eager, is_another_model):
    plain = Tagger(eager.model)
    twin, batch = copy.deepcopy(plain), batches()[0]
    compiled = ragged_compile.compile(Tagger(twin.encoder) if is_another_model else twin, compiler="eager")
    with reading_pad_rows():
        assert_same(twin.predict(**batch), plain(**batch))
    assert ragged_compile.stats(compiled).fallbacks == {"pad-rows-read": 1}


def test_a_wrapper_of_the_whole_model_packs_its_backbone_until_that_is_restored(eager):
    class Scorer(torch.nn.Module):
        def forward(self, **batch):
            return self.lm.model(**batch)[0][:, 0]

    scorer, batch = Scorer(), batches()[0]
    scorer.lm = compiled_copy(eager)
    assert_same(scorer(**batch), eager.model(**batch)[0][:, 0])
    assert torch.equal(ragged_compile.restore(scorer.lm.model)(**batch)[0], eager.model(**batch)[0])
    assert ragged_compile.stats(scorer.lm).packed_calls == 1


def test_verify_compares_with_a_backbone_that_is_really_plain(eager):
    model = compiled_copy(eager, pad_rows="zero")
    assert ragged_compile.verify(model, **batches()[0]).zeroed_rows
    assert not ragged_compile.stats(model).calls


def test_layers_that_run_unseen_are_told_of_once(eager):
    def by_layers(model, input_ids, attention_mask):
        x = model.model.embed_tokens(input_ids)
        return model.model.layers[0](x, position_embeddings=model.model.rotary_emb(x, torch.arange(x.shape[1])[None]))

    model, batch = compiled_copy(eager), batches()[0]
    with pytest.warns(
        ragged_compile.FallbackWarning, match="LlamaDecoderLayer.*outside its forward.*test_watchers"
    ) as told:
        for _ in range(2):
            assert_same(by_layers(model, **batch), by_layers(eager, **batch), real_of(batch))
    assert len(told) == 1 and ragged_compile.stats(model).fallbacks == {"bypassed": 2}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_the_backbone_recomputes_it_packed(eager, use_reentrant):
    def gradient(model):
        x = model.model.embed_tokens(batch["input_ids"])
        hidden = checkpoint(
            lambda x: model.model(None, batch["attention_mask"], inputs_embeds=x)[0], x, use_reentrant=use_reentrant
        )
        hidden[real_of(batch)].square().sum().backward()
        return model.model.embed_tokens.weight.grad

    model, batch = compiled_copy(eager), batches()[0]
    with torch.enable_grad():
        assert_same(gradient(model), gradient(eager), tolerance=1e-3)
    assert ragged_compile.stats(model).plans == 2
