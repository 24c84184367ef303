"""The gradient of a tensor that the model both returns and goes on from."""

import math

import pytest
import torch

import ragged_compile
from ragged_compile import stats
from tests.models.test_training import labels_of, pooled, with_gradients  # noqa: F401
from tests.support.checks import assert_same, compiled_copy, real_of
from tests.support.models import DECODER, VOCABULARY, Encoder, batches, key_mask, stock


def by_retaining(loss, held):
    held[0].retain_grad()
    loss.backward()
    return held[0].grad


def by_a_hook_that_outlives_it(loss, held):
    seen = []
    held.pop().register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
    loss.backward()
    return seen[0]


def by_naming_it(loss, held):
    return torch.autograd.grad(loss, held[0])[0]


def check_gradients(eager, model, batch, run):
    """`run` gives the loss and a list of the one tensor. The weights' gradients are compared too."""
    for way in (by_retaining, by_a_hook_that_outlives_it, by_naming_it):
        results = []
        for each in (model, eager):
            each.zero_grad()
            gradient = way(*run(each))[real_of(batch)]
            results.append([gradient, *(p.grad for p in each.parameters() if p.grad is not None)])
        assert results[1][0].any()
        assert_same(*results)
    assert stats(model).packed_calls == 3


class WithHiddenState(Encoder):
    def forward(self, input_ids, attention_mask):
        mask = key_mask(attention_mask.bool())
        hidden = self.layers[0](self.token(input_ids), mask).tanh()
        return pooled(self.layers[1](hidden, mask), attention_mask).square().mean(), [hidden]


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_hidden_state(compiler):
    eager, batch = WithHiddenState(), batches()[0]
    check_gradients(eager, compiled_copy(eager, compiler=compiler, strict=True), batch, lambda each: each(**batch))


def test_batched_gradients():
    eager, batch, results = WithHiddenState(), batches()[0], []
    for each in (model := compiled_copy(eager), eager):
        results.append(
            torch.autograd.grad(each(**batch)[0], each.token.weight, torch.arange(3.0), is_grads_batched=True)
        )
    assert_same(*results)
    assert stats(model).packed_calls == 1


def test_logits_whose_loss_reads_a_pad_row_and_cost_nothing_unless_watched():
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | dict(num_hidden_layers=1, use_cache=False))
    model, batch = compiled_copy(eager, strict=True), batches("left")[0]

    def run(each):
        out = each(**batch, labels=labels_of(batch))
        return out.loss, [out.logits]

    for way in (by_retaining, by_naming_it):
        assert_same(*(way(*run(each))[real_of(batch)] for each in (model, eager)))
    assert_same(*([p.grad for p in each.parameters()] for each in (model, eager)))
    loss, _held = run(model)
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    sizes = {math.prod(shape) for event in profile.events() for shape in event.input_shapes[:1]}
    assert batch["input_ids"].numel() * VOCABULARY not in sizes and 23 * VOCABULARY in sizes  # 21 real, 2 that predict
    assert stats(model).packed_calls == 3


def test_attention_whose_weights_are_returned_runs_padded():
    kept = []

    def attend(q, k, v, mask):
        kept.append((q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1))
        return kept[-1] @ v

    eager, batch = Encoder(layers=1, attend=attend, head=pooled), batches()[0]
    with pytest.warns(ragged_compile.FallbackWarning, match="weights are returned"):
        gradients = [torch.autograd.grad(each(**batch).sum(), kept.pop()) for each in (compiled_copy(eager), eager)]
    assert_same(*gradients)
