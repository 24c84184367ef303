"""Stock models under an everyday flag or wrapper."""

import copy
import pickle

import pytest
import torch

import ragged_compile
from ragged_compile.ops import offloaded
from tests.support.checks import Work, assert_same, check_packs, check_trains, compiled_copy, real_of, work_of
from tests.support.marks import slow_except
from tests.support.models import DECODER, ENCODER, VOCABULARY, batches, labelled, stock

BATCH = batches()[2]


def assert_packs_like(model, eager, **flags):
    assert_same(model(**BATCH, **flags), eager(**BATCH, **flags), real_of(BATCH))
    packed, padded = (work_of(lambda each=each: each(**BATCH, **flags)) for each in (model, eager))
    assert packed.runs and packed.linear < 0.6 * padded.linear


@pytest.mark.parametrize("entry", slow_except(["compile", "backend"], "compile"))
def test_hidden_states_from_a_model_with_a_head(entry):
    model = stock("bert", "AutoModelForSequenceClassification", **ENCODER)
    check_packs(model, [BATCH | {"output_hidden_states": True}], entry=entry)


def test_a_router_loss_that_masks_its_padding():
    experts = dict(num_local_experts=4, num_experts_per_tok=2, output_router_logits=True, router_aux_loss_coef=0.5)
    model = stock("mixtral", "AutoModelForCausalLM", **DECODER, **experts).train()
    check_trains(model, [labelled(BATCH)], 0.5, loss_of=lambda out: out.loss)


@pytest.mark.parametrize("place", slow_except(["cpu", "disk"], "disk"))
@pytest.mark.parametrize("options", slow_except([{}, {"compiler": "auto", "freeze": True}], {}))
def test_offloaded_weights_are_loaded_layer_by_layer(place, options, tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    eager = stock("bert", **ENCODER)
    model, where = copy.deepcopy(eager), {"disk": [tmp_path], "cpu": []}[place]
    getattr(accelerate, f"{place}_offload")(model, *where, execution_device=torch.device("cpu"))
    ragged_compile.compile(model, **{"compiler": "eager"} | options)
    assert_same(model(**BATCH), eager(**BATCH), real_of(BATCH))
    attended, read = [], offloaded.OffloadedWeight.read
    with Work() as work:
        monkeypatch.setattr(offloaded.OffloadedWeight, "read", lambda self: attended.append(work.runs) or read(self))
        model(**BATCH)
    assert len(attended) == len([*eager.parameters()]) and set(attended) == {0, 1, 2}
    assert all(weight.is_meta for weight in model.parameters())
    assert_same(ragged_compile.restore(model)(**BATCH), eager(**BATCH))


def with_adapters(*names):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(stock("bert", **ENCODER | {"num_hidden_layers": 1}), config, names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    return model.eval()


def test_a_new_adapter_strength_compiles_only_once_more():
    eager = with_adapters("default")
    model = compiled_copy(eager)
    for strength in 1.0, 0.8, 0.6, -0.4:
        for layer in (layer for each in (model, eager) for layer in each.modules() if hasattr(layer, "set_scale")):
            layer.set_scale("default", strength)
        assert_packs_like(model, eager)
    assert ragged_compile.stats(model).graphs == 2


def test_each_sequence_chooses_its_adapter():
    eager = with_adapters("first", "second")
    assert_packs_like(compiled_copy(eager), eager, adapter_names=["first", "second", "__base__", "first", "first"])


def t5():
    sizes = dict(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_decoder_layers=1, num_heads=4, vocab_size=VOCABULARY)
    return stock("t5", "AutoModelForSeq2SeqLM", **sizes, decoder_start_token_id=0)


def scores_of(model, **changes):
    return model.generate(**BATCH | changes, max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores


def test_generate_packs_the_encoder_and_leaves_its_other_callers_alone():
    eager = t5()
    model = copy.deepcopy(compiled_copy(eager))
    assert_same(scores_of(model), scores_of(eager))
    assert work_of(lambda: scores_of(model)).linear < 0.6 * work_of(lambda: scores_of(eager)).linear
    assert_same(model.get_encoder()(**BATCH), eager.get_encoder()(**BATCH))
    for plain in pickle.loads(pickle.dumps(model)), ragged_compile.restore(model):
        assert not work_of(lambda plain=plain: scores_of(plain)).runs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pad-rows-read")
def test_the_encoder_stays_exact_for_a_decoder_that_ignores_the_mask():
    eager = t5()
    stack = type(eager.decoder)

    class Unmasked(stack):
        def forward(self, **kwargs):
            return stack.forward(self, **kwargs | {"encoder_attention_mask": None})

    eager.decoder.__class__ = Unmasked
    model = compiled_copy(eager)
    for _ in range(2):
        assert_same(scores_of(model), scores_of(eager))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(hidden-row|pad-rows-read)")
def test_the_encoder_stays_exact_for_a_row_with_no_token_and_under_a_hook():
    eager, steps = t5(), []
    model = compiled_copy(eager)
    scores_of(model)
    emptied = {"attention_mask": BATCH["attention_mask"].index_fill(0, torch.tensor(2), 0)}
    assert_same(scores_of(model, **emptied), scores_of(eager, **emptied))
    model = compiled_copy(eager)
    model.lm_head.register_forward_hook(lambda *given: steps.append(1))
    scores_of(model)
    assert steps == [1]


@pytest.mark.filterwarnings("ignore:.*(gradients|no-attention|pad-rows-read)")
def test_a_users_hook_that_has_the_name_of_the_librarys_is_kept():
    def make_inputs_require_grads(module, given, output):
        return output.requires_grad_(True) * 3

    model = compiled_copy(eager := stock("bert", **ENCODER))
    for each in model, eager:
        each.enable_input_require_grads()
        each.get_input_embeddings().register_forward_hook(make_inputs_require_grads)
    assert_same(model(**BATCH), eager(**BATCH))
    assert ragged_compile.stats(model).plans
