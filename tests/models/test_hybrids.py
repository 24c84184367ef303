"""Gated DeltaNet hybrids, which pack only where that equals the padded model."""

import copy
import pickle
import sys

import pytest
import torch

from ragged_compile import stats
from ragged_compile.core import running
from tests.models.test_generate import cache_of, generate, going_on
from tests.support.checks import Work, assert_same, compiled_copy, real_of, work_of
from tests.support.marks import slow_except
from tests.support.models import HYBRID, batch_of, keep_of, stock, with_holes


def hybrid(model_type="qwen3_next"):
    """Its state decays slowly, so a pad step that is wrongly skipped shows."""
    model = stock(model_type, "AutoModelForCausalLM", **HYBRID)
    model.model.layers[0].linear_attn.A_log.data.fill_(-3)
    return model


def states_of(output):
    layer = cache_of(output).layers[0]
    return layer.conv_states[0], layer.recurrent_states[0]


class Spans(Work):
    """The tokens that each recurrence runs on."""

    def __init__(self):
        super().__init__()
        self.tokens = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() in ("ragged::run_conv", "ragged::run_delta"):
            self.tokens[op.name()[12:]] = args[-1][1].tolist()
        return super().__torch_dispatch__(op, types, args, kwargs)


def test_left_padding_right_padding_and_holes_keep_the_padded_models_values():
    eager = hybrid()
    model = compiled_copy(eager, strict=True)
    for keep, use_cache, lengths in (
        (keep_of([70, 2, 9], side="left"), True, [70, 3, 10]),  # with the row that predicts the first token
        (keep_of([70, 2, 9]), True, None),  # pad steps decay the state, so only the other layers pack
        (keep_of([70, 2, 9]), False, [70, 2, 9]),
        (with_holes(), False, [19, 8, 5, 11]),
    ):
        batch = batch_of(keep)
        got, want = (each(**batch, use_cache=use_cache) for each in (model, eager))
        assert_same(got.logits, want.logits, real_of(batch))
        if use_cache:
            assert_same(states_of(got), states_of(want))
        with Spans() as spans:
            model(**batch, use_cache=use_cache)
        assert spans.tokens == ({"conv": lengths, "delta": lengths} if lengths else {})
        if not lengths:
            assert spans.runs and spans.linear < 0.4 * work_of(lambda batch=batch: eager(**batch)).linear


def test_leading_pads_of_a_later_turn_still_decay_the_state():
    eager = hybrid("qwen3_5_text")
    model = compiled_copy(eager)
    ids, mask = batch_of(torch.cat([keep_of([6, 0, 3], side="left"), keep_of([9, 4, 2], side="left")], 1)).values()
    got, want = (going_on(each, ids[:, :6], mask[:, :6], None) for each in (model, eager))
    with running.unrecorded():
        spare = copy.deepcopy(got)
    got, want = going_on(model, ids[:, 6:], mask, got), going_on(eager, ids[:, 6:], mask, want)
    assert_same(got.logits, want.logits, mask[:, 6:].bool())
    assert_same(states_of(got), states_of(want))
    with Spans() as spans:
        going_on(model, ids[:, 6:], mask, spare)
    assert spans.tokens["delta"] == [9, 5, 9]


def test_a_biased_convolution_fills_the_state_from_the_first_pad():
    eager, batch = hybrid(), batch_of(keep_of([12, 2], side="left"))
    conv = eager.model.layers[0].linear_attn.conv1d
    conv.bias = torch.nn.Parameter(torch.randn(conv.out_channels))
    model = compiled_copy(eager)
    assert_same(*(each(**batch, logits_to_keep=1).logits for each in (model, eager)))
    assert stats(model).packed_tokens == 24


@pytest.mark.thorough
def test_generate_in_few_graphs_and_for_the_compiled_model_alone():
    eager = hybrid()
    model = compiled_copy(eager, strict=True)
    for width in (300, 1, 2, 3, 4, 5, 64, 65, 1024):
        batch = batch_of(keep_of([width, max(1, width // 5)], side="left"))
        assert_same(generate(model, batch, 1), generate(eager, batch, 1), tolerance=5e-4)
    assert_same(generate(model, batch, 4), generate(eager, batch, 4), tolerance=5e-4)
    assert stats(model).graphs <= 4 and stats(model).packed_tokens < 0.65 * stats(model).padded_tokens
    assert not any("forward" in vars(each.model.layers[0].linear_attn) for each in (eager, model))
    assert b"ragged_compile" not in pickle.dumps(model)


def _patches(layer):
    library, forward = sys.modules[type(layer).__module__], type(layer).forward
    rule, norm = library.torch_chunk_gated_delta_rule, library.l2norm

    def stronger(q, k, v, g, beta, **rest):
        return rule(q, k, v, g=g, beta=beta * 2, **rest)

    stronger.__name__, stronger.__module__ = "torch_chunk_gated_delta_rule", library.__name__
    return {
        "the layer": (type(layer), "forward", lambda *args, **kwargs: forward(*args, **kwargs) * 0.5),
        "the rule": (library, "torch_chunk_gated_delta_rule", stronger),
        "its helper": (library, "l2norm", lambda x, **rest: norm(x, **rest) * 0.5),
    }


@pytest.mark.parametrize("name", slow_except(["the layer", "the rule", "its helper"], "the rule", "its helper"))
def test_a_users_patch_of_the_library_is_followed(name, monkeypatch):
    model, batch = compiled_copy(eager := hybrid()), batch_of(keep_of([9, 2, 5], side="left")) | {"use_cache": False}
    before = model(**batch).logits[:, -1]
    monkeypatch.setattr(*_patches(eager.model.layers[0].linear_attn)[name])
    assert_same(after := model(**batch).logits[:, -1], eager(**batch).logits[:, -1], tolerance=1e-3)
    assert not torch.allclose(before, after, atol=1e-3) and stats(model).packed_calls
