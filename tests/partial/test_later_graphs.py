"""Our own graphs take partial tensors: a decoder after its encoder, and a caller's own decode loop."""

import pytest
import torch
import torch.nn.functional as F

from ragged_compile import stats
from tests.support.checks import assert_same, compiled_copy, lacks_rows, leaves, reading_pad_rows, work_of
from tests.support.decode_loops import decode
from tests.support.models import DECODER, Encoder, Layer, batches, key_mask, stock


def two_models():
    eager = Encoder(layers=1), Layer()
    return [compiled_copy(each) for each in eager], eager


def through_both(models, batch, keep):
    return models[1](models[0](**batch), key_mask(keep))


def test_a_second_model_packs_on_the_first_ones_output():
    (compiled, eager), batch = two_models(), batches()[2]
    keep = batch["attention_mask"].bool()
    assert_same(through_both(compiled, batch, keep), through_both(eager, batch, keep), keep)
    ours, theirs = (work_of(lambda each=each: through_both(each, batch, keep)).linear for each in (compiled, eager))
    assert ours < 0.45 * theirs


def test_one_that_needs_a_missing_row_has_it_finished():
    (compiled, eager), batch = two_models(), batches()[2]
    wider = F.pad(batch["attention_mask"].bool(), (1, -1), value=True)
    with reading_pad_rows():
        for _ in range(2):
            assert_same(through_both(compiled, batch, wider), through_both(eager, batch, wider), wider)
    assert list(stats(compiled[0]).finished.values()) == [1]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("columns", [slice(1, None), slice(None, -1), slice(None, None, 2)], ids=str)
def test_a_second_model_packs_on_a_slice_of_the_columns(columns, trains):
    def pooled(first, second, keep):
        x = second(first(**batch), keep)
        return (x * keep[..., None]).sum(1)

    def second(x, keep):
        return layer(x[:, columns], key_mask(keep))

    eager, layer, batch = Encoder(layers=1), Layer(), batches()[2]
    compiled, keep = (compiled_copy(eager), compiled_copy(second)), batch["attention_mask"].bool()[:, columns]
    with torch.set_grad_enabled(trains):
        assert_same(pooled(*compiled, keep), pooled(eager, second, keep))
        assert all(stats(each).packed_calls == 1 and not stats(each).finished for each in compiled)
        wider = F.pad(keep, (1, -1), value=True)
        with reading_pad_rows():
            assert_same(pooled(*compiled, wider), pooled(eager, second, wider))


def test_both_learn_from_a_read_of_the_last_output_and_forget_it_together():
    (compiled, eager), batch = two_models(), batches()[2]
    keep = batch["attention_mask"].bool()
    with reading_pad_rows():
        assert_same(*(through_both(each, batch, keep).mean(1) for each in (compiled, eager)))
    assert [lacks_rows(through_both(compiled, batch, keep)) for _ in range(4)] == [False, False, False, True]
    assert lacks_rows(compiled[0](**batch))


@pytest.mark.parametrize("family, settings", [("llama", {}), ("mistral", {"sliding_window": 12})])
def test_a_decode_loop_of_ones_own_leaves_the_caches_padding_missing(family, settings):
    eager, batch = stock(family, "AutoModelForCausalLM", **DECODER | settings), batches("left")[0]
    model = compiled_copy(eager)
    got, want = (decode(each, batch, steps=4) for each in (model, eager))
    caches = [x for _, x in leaves(got.past_key_values)]
    assert all(map(lacks_rows, caches)) and {x.memory.value.recipe.depth for x in caches} == {1}
    assert stats(model).packed_calls == 5 and not stats(model).finished
    assert_same(got, want)


def test_a_step_whose_mask_shows_the_padding_gets_its_values():
    eager, batch = stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1}), batches("left")[0]
    with reading_pad_rows():
        assert_same(*(decode(each, batch, steps=2, shows_padding=True) for each in (compiled_copy(eager), eager)))


@pytest.mark.parametrize(
    "own",
    [
        {},
        {"cache_implementation": "static"},
        pytest.param({"num_beams": 2}, marks=pytest.mark.thorough),
        pytest.param({"cache_implementation": "static", "prefill_chunk_size": 5}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_the_cache_that_generate_hands_out_is_eagers(own):
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1})
    settings = dict(min_new_tokens=4, max_new_tokens=4, return_dict_in_generate=True, **own)
    settings |= batches("left")[0]
    model = compiled_copy(eager)
    got, want = (each.generate(**settings) for each in (model, eager))
    model.model.norm.register_forward_hook(lambda *given: pytest.fail("finishing ran a later hook"))
    assert all(lacks_rows(x) for _, x in leaves(got.past_key_values)) and torch.equal(got.sequences, want.sequences)
    assert_same(got.past_key_values, want.past_key_values)
