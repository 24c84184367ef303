"""A decode step is one native call, and relies on the last step's checks only while nothing can change the model."""

import copy
import functools
import threading
import types
from unittest import mock

import pytest
import torch

import ragged_compile
from ragged_compile import _compat, stats
from ragged_compile.kernels.cpu import stages
from ragged_compile.ops.decode.plan import DecodePlan
from tests.models.test_decoding import ENDS, PROMPTS, generate, model_of
from tests.support.checks import assert_same, compiled_copy
from tests.support.marks import slow_except
from tests.support.models import batch_of, keep_of

transformers = pytest.importorskip("transformers")
ALL_LOGITS = dict(ends=None, return_dict_in_generate=True, output_logits=True)
NATIVE = {
    "greedy": ("llama", {}),
    "one prompt": ("llama", {"batch": batch_of(keep_of([5]))}),
    "static": ("llama", {"cache_implementation": "static"}),
    "beams": ("llama", {"num_beams": 2}),
    "a larger room": ("llama", {"tokens": 70}),
    "window": ("window", {}),
    "gpt2": ("gpt2", {}),
}


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch):
    monkeypatch.setattr(_compat, "inductor_compile", lambda module, *_: module)


def spying(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("case", slow_except(NATIVE, "greedy", "static"))
def test_a_step_runs_natively(case):
    family, settings = NATIVE[case]
    model = compiled_copy(eager := model_of(family), compiler="auto")
    for _ in range(2):
        with spying(stages.NativeStages, "run") as native:
            got = generate(model, **ALL_LOGITS | settings)
    assert_same(got, generate(eager, **ALL_LOGITS | settings), tolerance=1e-3)
    assert native.call_count >= 11


def test_finished_sequences_stay_out_of_the_native_call(native_calls):
    model = compiled_copy(eager := model_of(), compiler="auto")
    generate(model)
    native_calls.clear()
    with spying(DecodePlan, "__init__") as plans:
        assert torch.equal(generate(model), generate(eager))
    assert [call.args[4].count for call in plans.call_args_list] == [4, 3, 2, 2] + [1] * 7
    assert native_calls.count("run_stages") >= max(ENDS)


class Scale(torch.nn.Module):
    def __init__(self, inner, counts):
        super().__init__()
        self.inner, self.counts, self.calls, self.sign = inner, counts, 0, 1

    def forward(self, x):
        if self.counts:
            self.calls += 1
        return self.inner(x) * (-self.sign if self.calls > 4 else self.sign)


def flip(model, ids):
    model.lm_head.sign = 1 if ids.shape[-1] < 10 else -1


class Streamer:
    def __init__(self, model):
        self.model, self.ids = model, torch.zeros(5)

    def put(self, value):
        self.ids = torch.zeros(len(self.ids) + 1)
        flip(self.model, self.ids)

    def end(self):
        pass


def preparing(model):
    stock = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda input_ids, **kwargs: (
        flip(model, input_ids),
        stock(input_ids, **kwargs),
    )[1]
    return {}


def wrapping(model, on_its_class):
    owner, name = type(model) if on_its_class else model, "prepare_inputs_for_generation"
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def patched(*args, **kwargs):
        own = args[0] if on_its_class else model
        flip(own, kwargs["attention_mask"])
        return stock(*args, **kwargs)

    return mock.patch.object(owner, name, patched)


def in_two_loops(model):
    def twice(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs):
        for model.lm_head.sign in 1, -1:
            ids = model._sample(
                input_ids, logits_processor, stopping_criteria, generation_config, **copy.deepcopy(kwargs)
            )
        return ids

    return {"custom_generate": twice}


def reordering(model):
    class Cache(transformers.DynamicCache):
        def reorder_cache(self, order):
            flip(model, self.layers[0].keys.mT)
            super().reorder_cache(order)

    return {"past_key_values": Cache(), "num_beams": 2}


def counting(model):
    model.lm_head.counts = True
    return {}


DISTURBANCES = {
    "a processor": lambda model: {"logits_processor": [lambda ids, scores: (flip(model, ids), scores)[1]]},
    "a criterion": lambda model: {"stopping_criteria": [lambda ids, scores: (flip(model, ids), ids[:, 0] < 0)[1]]},
    "a streamer": lambda model: {"streamer": Streamer(model)},
    "a callback": lambda model: {"prefix_allowed_tokens_fn": lambda at, ids: (flip(model, ids), list(range(97)))[1]},
    "its inputs' preparation": preparing,
    "the model itself": counting,
    "a second loop": in_two_loops,
    "a cache of the user's": reordering,
}


def scaled():
    eager = model_of(num_hidden_layers=1)
    eager.lm_head = Scale(eager.lm_head, counts=False)
    return eager


@pytest.mark.parametrize("cause", slow_except(DISTURBANCES, "a processor", "the model itself", "a second loop"))
def test_a_change_between_two_steps_is_noticed(cause):
    model, undisturbed = compiled_copy(eager := scaled()), copy.deepcopy(eager)
    got, wanted = (generate(each, ends=None, tokens=8, **DISTURBANCES[cause](each)) for each in (model, eager))
    assert torch.equal(got, wanted) and stats(model).packed_calls
    assert not torch.equal(wanted, generate(undisturbed, ends=None, tokens=8))


def flipping_in_a_thread(model, streamer):
    """The streamer is the library's own. Its queue holds one item, so the reader keeps in step with `generate`."""

    def read():
        for step, _ in enumerate(streamer):
            if step == 4:
                model.lm_head.sign = -1

    streamer.text_queue.maxsize = 1
    return threading.Thread(target=read)


def test_a_change_by_another_thread_is_noticed():
    model, ids = compiled_copy(eager := scaled()), PROMPTS["input_ids"][:1]
    prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    undisturbed = generate(eager, prompt, ends=None, tokens=12)
    streamer = transformers.TextIteratorStreamer(types.SimpleNamespace(decode=lambda ids: "a " * len(ids)))
    (thread := flipping_in_a_thread(model, streamer)).start()
    got = generate(model, prompt, ends=None, tokens=12, streamer=streamer)
    thread.join()
    # The thread may be a step or two behind, so eager is given the change at the step where it shows.
    (at, *_) = (got != undisturbed)[0].nonzero()[:, 0].tolist()
    eager.lm_head.sign, start = -1, {"input_ids": got[:, :at], "attention_mask": torch.ones_like(got[:, :at])}
    assert torch.equal(got, generate(eager, start, ends=None, tokens=got.shape[1] - at))
    assert at <= ids.shape[1] + 7 and stats(model).plans


@pytest.mark.parametrize("on_its_class", [False, True])
def test_a_patch_that_takes_the_librarys_name_is_not_trusted(on_its_class):
    model, results = compiled_copy(eager := scaled()), []
    undisturbed = generate(eager, ends=None, tokens=8)
    for each in model, eager:
        with wrapping(each, on_its_class=on_its_class):
            results.append(generate(each, ends=None, tokens=8))
    assert torch.equal(*results) and not torch.equal(results[0], undisturbed) and stats(model).packed_calls


@pytest.mark.parametrize("has_a_closure", [False, True])
def test_steps_stay_compiled_after_a_break_that_has_no_graph_before_it(has_a_closure):
    eager = model_of(num_hidden_layers=1)
    model, stock = copy.deepcopy(eager), type(eager).forward

    def closed(self, *args, **kwargs):
        print(end="")
        return stock(self, *args, **kwargs)

    def plain(self, *args, **kwargs):
        print(end="")
        return type(self).forward(self, *args, **kwargs)

    model.forward = types.MethodType(functools.wraps(stock)(closed if has_a_closure else plain), model)
    ragged_compile.compile(model, compiler="eager", strict=True)
    assert torch.equal(generate(model, PROMPTS, None), generate(eager, PROMPTS, None))
    assert stats(model).packed_calls == stats(model).calls


def test_the_models_guards_are_checked_anew_for_each_generate():
    model = compiled_copy(eager := scaled())
    for sign in 1, 1, -1:
        model.lm_head.sign = eager.lm_head.sign = sign
        with spying(_compat.HeldFrame, "_thinned") as checks, spying(_compat.HeldFrame, "serving") as steps:
            assert torch.equal(generate(model, PROMPTS, None), generate(eager, PROMPTS, None))
        assert (checks.call_count, steps.call_count) == (1, 10)


def test_inductors_idle_threads_dont_slow_the_steps_but_a_timer_does():
    from torch._inductor.async_compile import AsyncCompile

    def quick_steps():
        with spying(_compat.HeldFrame, "serving") as steps:
            assert torch.equal(generate(model, PROMPTS, None), generate(eager, PROMPTS, None))
        return steps.call_count

    model = compiled_copy(eager := scaled())
    AsyncCompile.pool.cache_clear()
    with torch._inductor.config.patch(compile_threads=2):
        AsyncCompile.pool().submit(int).result()
    assert quick_steps() == 10
    (timer := threading.Timer(600, print)).start()
    try:
        assert quick_steps() == 0
    finally:
        timer.cancel()
