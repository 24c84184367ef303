"""A user's method that `generate` calls sees eager's values at every step, and `generate` keeps nothing alive."""

import gc
import threading
import weakref
from unittest import mock

import pytest
import torch

from ragged_compile import stats
from tests.models.test_decoding import generate, one_layer
from tests.support.checks import assert_same, compiled_copy

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*pad-rows-read")


def watching_the_outputs(stock, seen):
    def update(self, outputs, *args, **kwargs):
        seen.append(outputs.logits[:, -1].clone())
        return stock(self, outputs, *args, **kwargs)

    return update


def widening_the_mask(stock, seen):
    def prepare(self, input_ids, attention_mask=None, **kwargs):
        seen.append(input_ids)
        mask = torch.ones_like(attention_mask) if len(seen) > 2 else attention_mask
        return stock(self, input_ids, attention_mask=mask, **kwargs)

    return prepare


OVERRIDES = {
    "_update_model_kwargs_for_generation": watching_the_outputs,
    "prepare_inputs_for_generation": widening_the_mask,
}


@pytest.mark.parametrize("by", ["a subclass", "a patch of the class", "a patch of the model"])
@pytest.mark.parametrize("name", OVERRIDES)
def test_it_sees_eagers_values(name, by):
    model, results = compiled_copy(eager := one_layer()), []
    for each in model, eager:
        method = OVERRIDES[name](getattr(kind := type(each), name), seen := [])
        owner, own = (each, method.__get__(each)) if by == "a patch of the model" else (kind, method)
        if by == "a subclass":
            owner = each.__class__ = type("Mine", (kind,), {})
        with mock.patch.object(owner, name, own):
            results.append((generate(each), seen))
    assert_same(*results)
    assert stats(model).packed_calls


@pytest.fixture(params=["alone", "beside a thread"])
def company(request):
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait(None if request.param != "alone" else 0))
    thread.start()
    yield
    done.set()
    thread.join()


def test_the_cache_is_freed_without_the_cycle_collector(company):
    model, caches, stock = compiled_copy(one_layer()), [], transformers.DynamicCache.__init__
    generate(model, ends=None)

    def init(self, *args, **kwargs):
        caches.append(weakref.ref(self))
        stock(self, *args, **kwargs)

    gc.disable()
    try:
        with mock.patch.object(transformers.DynamicCache, "__init__", init):
            generate(model, ends=None)
        assert caches and all(cache() is None for cache in caches)
    finally:
        gc.enable()


def watching_the_scores(seen):
    return lambda self, ids, scores: (seen.append(scores.clone()), scores)[1]


def test_a_patched_processor_of_the_librarys_sees_eagers_scores():
    model, results, kind = compiled_copy(eager := one_layer()), [], transformers.RepetitionPenaltyLogitsProcessor
    for each in model, eager:
        seen = []
        with mock.patch.object(kind, "__call__", watching_the_scores(seen)):
            results.append((generate(each, repetition_penalty=1.2), seen))
    assert_same(*results)
    assert results[0][1] and stats(model).packed_calls
