"""Models that bitsandbytes or optimum-quanto has quantised."""

import pytest
import torch

import ragged_compile
from tests.support.checks import check_trains, compiled_copy, real_of, run_both, step_of
from tests.support.models import DECODER, Encoder, batch_of, batches, keep_of, labelled, stock

pytestmark = pytest.mark.thorough


def loaded_twice(folder, has_biases=False, **settings):
    pytest.importorskip("bitsandbytes")
    import transformers

    stock(
        "llama",
        "AutoModelForCausalLM",
        **DECODER | dict(hidden_size=64, intermediate_size=128, head_dim=32, attention_bias=has_biases),
    ).save_pretrained(folder)
    config, load = transformers.BitsAndBytesConfig(**settings), transformers.AutoModelForCausalLM.from_pretrained
    return [load(folder, quantization_config=config, device_map="cpu", use_cache=False) for _ in range(2)]


@pytest.mark.parametrize("quantises_scales", [False, True])
def test_qlora_has_eagers_gradients_and_packs(tmp_path, quantises_scales):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()

    settings = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=quantises_scales)
    with torch.enable_grad():
        eager, compiled = map(adapted, loaded_twice(tmp_path, **settings))
    ragged_compile.compile(compiled, compiler="eager")
    for batch in map(labelled, batches()):
        got, want = (step_of(each, batch, lambda out: out.loss) for each in (compiled, eager))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    assert ragged_compile.stats(compiled).packed_calls == 3


def test_4_bit_layers_that_cast_their_biases_pack_from_the_second_call(tmp_path):
    pair = loaded_twice(tmp_path, has_biases=True, load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    eager, compiled = (model.train() for model in pair)
    run_both(eager, ragged_compile.compile(compiled, compiler="eager"), batches(), real_of, tolerance=0.1)
    stats = ragged_compile.stats(compiled)
    assert stats.packed_calls == 2 and stats.fallbacks == {"compiling": 1}
    assert [x.dtype for x in compiled.parameters()] == [x.dtype for x in eager.parameters()]


def test_dora_has_eagers_gradients_and_packs():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, use_dora=True)
    with torch.enable_grad():
        eager = peft.get_peft_model(stock("llama", "AutoModelForCausalLM", **DECODER, use_cache=False), config).train()
    check_trains(eager, list(map(labelled, batches())), 0.6, lambda out: out.loss, strict=True)


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
def test_4_bit_inference_packs_once_the_library_has_arranged_its_weights(tmp_path):
    eager, compiled = loaded_twice(tmp_path, load_in_4bit=True)
    with torch.no_grad():
        run_both(eager, ragged_compile.compile(compiled, compiler="eager"), batches(), real_of)
    assert ragged_compile.stats(compiled).packed_calls >= 2


@pytest.mark.filterwarnings("ignore")
def test_8_bit_outliers_are_chosen_over_the_padded_batch(tmp_path):
    eager, compiled = loaded_twice(tmp_path, load_in_8bit=True, llm_int8_threshold=1.5)
    with torch.no_grad():
        run_both(eager, ragged_compile.compile(compiled, compiler="eager"), batches()[:2], real=None)
    assert not ragged_compile.stats(compiled).saved_work


def test_quantos_int8_weights_pack():
    quanto = pytest.importorskip("optimum.quanto")
    eager, compiled = Encoder(), Encoder()
    compiled.load_state_dict(eager.state_dict())
    for model in eager, compiled:
        quanto.quantize(model, weights=quanto.qint8)
        quanto.freeze(model)
    with torch.no_grad():
        run_both(eager, ragged_compile.compile(compiled, compiler="eager"), batches(), real_of)
    assert ragged_compile.stats(compiled).packed_calls == 3


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_cache_gives_eagers_tokens_and_traces_at_a_second_width():
    pytest.importorskip("optimum.quanto")
    model = compiled_copy(eager := stock("llama", "AutoModelForCausalLM", **DECODER))
    settings = dict(max_new_tokens=6, eos_token_id=None, cache_implementation="quantized")
    for width in 32, 24:
        batch = batch_of(keep_of([width, 3, 9, 2], side="left")) | settings
        got, wanted = (each.generate(**batch, cache_config={"backend": "quanto"}) for each in (model, eager))
        assert torch.equal(got, wanted)
    assert "internal-error" not in ragged_compile.stats(model).fallbacks
