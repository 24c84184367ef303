"""A decode step is one native call, and relies on the last step's checks only while nothing can change the model."""

import copy
from unittest import mock

import pytest
import torch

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
    "t5": ("t5", {}),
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
    model.prepare_inputs_for_generation = lambda ids, *a, **k: (flip(model, ids), stock(ids, *a, **k))[1]
    return {}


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
}


def scaled():
    eager = model_of(num_hidden_layers=1)
    eager.lm_head = Scale(eager.lm_head, counts=False)
    return eager


@pytest.mark.parametrize("cause", slow_except(DISTURBANCES, "a processor", "the model itself"))
def test_a_change_between_two_steps_is_noticed(cause):
    model, undisturbed = compiled_copy(eager := scaled()), copy.deepcopy(eager)
    got, wanted = (generate(each, ends=None, tokens=8, **DISTURBANCES[cause](each)) for each in (model, eager))
    assert torch.equal(got, wanted) and stats(model).packed_calls
    assert not torch.equal(wanted, generate(undisturbed, ends=None, tokens=8))


def test_the_models_guards_are_checked_anew_for_each_generate():
    model = compiled_copy(eager := scaled())
    for sign in 1, 1, -1:
        model.lm_head.sign = eager.lm_head.sign = sign
        with spying(_compat.HeldFrame, "_thinned") as checks, spying(_compat.HeldFrame, "serving") as steps:
            assert torch.equal(generate(model, PROMPTS, None), generate(eager, PROMPTS, None))
        assert (checks.call_count, steps.call_count) == (1, 10)
