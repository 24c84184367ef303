"""Models that torchao has quantised."""

import copy

import pytest
import torch

import ragged_compile
from tests.support.checks import check_padded, compiled_copy, real_of, run_both, step_of
from tests.support.marks import slow_except
from tests.support.models import DECODER, Encoder, batches, stock

ao = pytest.importorskip("torchao.quantization")
Dynamic, WeightOnly = ao.Int8DynamicActivationInt8WeightConfig, ao.Int8WeightOnlyConfig
CONFIGS = {
    "dynamic": Dynamic(set_inductor_config=False),
    "weights only": WeightOnly(set_inductor_config=False),
    "asymmetric": Dynamic(act_mapping_type=ao.MappingType.ASYMMETRIC, set_inductor_config=False),
    "weights in groups": WeightOnly(granularity=ao.PerGroup(16), set_inductor_config=False),
}


def quantized(model, config):
    ao.quantize_(model, config)
    return model


def assert_equal_but_for_ties(eager, model):
    """A value on the edge between two integers may fall either way, and then moves its whole sequence a little."""
    errors = []
    for batch in batches():
        model(**batch)
        errors.append((model(**batch) - eager(**batch))[real_of(batch)].abs().amax(1))
    assert torch.cat(errors).quantile(0.2) < 1e-5 and torch.cat(errors).max() < 1e-2


def assert_packs(eager, **options):
    model = compiled_copy(eager, **{"compiler": "auto", "strict": True} | options)
    assert_equal_but_for_ties(eager, model)
    assert ragged_compile.stats(model).packed_calls == 6 and ragged_compile.stats(model).saved_work > 1 / 3
    return model


@pytest.mark.parametrize("name", slow_except(CONFIGS, "dynamic", "weights only"))
def test_it_packs_with_the_quantised_models_values(name, native_calls):
    assert_packs(quantized(Encoder(), CONFIGS[name]))
    assert native_calls[-1] == "run_stages" or name not in ("dynamic", "weights only")


def test_4_bit_weights_pack():
    int4 = pytest.importorskip("torchao.prototype.quantization.int4.inference_workflow")
    config = int4.PrototypeInt4WeightOnlyConfig(group_size=32, set_inductor_config=False)
    eager = quantized(Encoder(), config)
    assert any("Int4" in type(weight).__name__ for weight in eager.parameters())
    assert_packs(eager)


def test_the_unsigned_form_for_vnni(monkeypatch, native_calls):
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: True)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    assert_packs(quantized(Encoder(), CONFIGS["dynamic"]))
    assert native_calls[-1] == "run_stages"


@pytest.mark.parametrize("options", [{"compiler": "eager"}, {"entry": "backend"}, {"check": 2}])
def test_other_ways_in(options):
    assert_packs(quantized(Encoder(layers=1), CONFIGS["dynamic"]), **options)


def test_verify_and_a_graph_break():
    def between(x, keep):
        torch._dynamo.graph_break()
        return x

    eager = quantized(Encoder(between=between), CONFIGS["dynamic"])
    ragged_compile.verify(assert_packs(eager), **batches()[2])


@pytest.mark.slow
def test_under_cuda_graphs(gpu):
    model = assert_packs(quantized(Encoder(), CONFIGS["weights only"]), compiler="eager")
    assert ragged_compile.stats(model).replays


@pytest.mark.slow
def test_a_bf16_decoder(native_calls):
    eager = quantized(stock("llama", **DECODER).bfloat16(), CONFIGS["dynamic"])
    run_both(eager, compiled_copy(eager, compiler="auto", strict=True), batches() * 2, tolerance=0.15)
    assert native_calls[-1] == "run_stages"


def test_new_quantised_weights_are_used():
    eager = quantized(Encoder(layers=1), CONFIGS["dynamic"])
    model = assert_packs(eager, freeze=True)
    eager = quantized(Encoder(layers=1), CONFIGS["dynamic"])
    model.load_state_dict(copy.deepcopy(eager.state_dict()))
    assert_equal_but_for_ties(eager, model)


def test_a_scale_over_the_whole_batch_runs_padded_and_says_why():
    eager = quantized(Encoder(layers=1), Dynamic(granularity=ao.PerTensor(), set_inductor_config=False))
    with pytest.warns(ragged_compile.FallbackWarning, match="scale is taken over the whole batch"):
        check_padded(eager, batches(), "shared-scale")


def test_with_gradients_it_runs_padded():
    eager = quantized(Encoder(layers=1, head=lambda x, keep: x[:, 0].sum()), CONFIGS["weights only"])
    model, batch = compiled_copy(eager), batches()[0]
    with pytest.warns(ragged_compile.FallbackWarning, match="only without gradients"):
        torch.testing.assert_close(step_of(model, batch), step_of(eager, batch))
