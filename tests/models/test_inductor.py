"""Each kind of model on real Inductor pieces, as users run it. Most other tests run pieces eagerly, for speed."""

import pytest
import torch

import ragged_compile
from ragged_compile import _compat
from ragged_compile.ops.experts import expert_matmul
from tests.support.checks import assert_same, compiled_copy, run_both
from tests.support.models import DECODER, ENCODER, HYBRID, batches, key_mask, stock, with_forward

pytestmark = pytest.mark.thorough


@pytest.fixture
def ran(monkeypatch):
    """The ops of the pieces whose compiled code was run."""
    seen, compile_piece = set(), _compat.inductor_compile

    def spy(module, mode, inputs):
        ops = {getattr(node.target, "overloadpacket", None) for node in module.graph.nodes}
        compiled = compile_piece(module, mode, inputs)
        return lambda *arguments: seen.update(ops) or compiled(*arguments)

    monkeypatch.setattr(_compat, "inductor_compile", spy)
    monkeypatch.setattr("ragged_compile.runtime.pieces._pieces", {})
    return seen


def on_inductor(eager):
    return compiled_copy(eager, compiler="inductor", strict=True)


def check(eager, given):
    model = on_inductor(eager)
    run_both(eager, model, given, tolerance=1e-3)
    assert ragged_compile.stats(model).packed_calls == len(given)


def test_an_encoder(ran):
    check(stock("bert", **ENCODER), batches())
    assert {torch.ops.aten.embedding, torch.ops.aten.layer_norm, torch.ops.ragged.linear} <= ran


def test_a_decoder_that_goes_on_from_its_cache(ran):
    eager, batch = stock("llama", "AutoModelForCausalLM", **DECODER | dict(num_hidden_layers=1)), batches("left")[0]
    model = on_inductor(eager)
    settings = dict(
        min_new_tokens=2, max_new_tokens=2, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    got, want = (each.generate(**batch, **settings, prefill_chunk_size=7) for each in (model, eager))
    assert_same((got.sequences, got.logits), (want.sequences, want.logits), tolerance=1e-3)
    assert ragged_compile.stats(model).packed_calls == 3 and torch.ops.aten.rsqrt in ran


def test_a_hybrid(ran):
    check(stock("qwen3_next", **HYBRID, use_cache=False), batches("left"))
    assert torch.ops.aten.softplus in ran  # of the delta rule's gates


def test_experts(ran):
    experts = dict(num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=2, use_cache=False)
    check(stock("mixtral", **DECODER | experts), batches())
    assert expert_matmul.overloadpacket in ran


def test_training(ran):
    settings = dict(num_hidden_layers=1, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    eager = stock("bert", "AutoModelForTokenClassification", **ENCODER | settings).train()
    model = on_inductor(eager)
    for batch in batches():
        labels = (batch["input_ids"] % 2).masked_fill(batch["attention_mask"] == 0, -100)
        with torch.enable_grad():
            losses = [each(**batch, labels=labels).loss for each in (model, eager)]
            got, want = (
                torch.autograd.grad(x, [*each.parameters()]) for x, each in zip(losses, (model, eager), strict=True)
            )
        assert_same((losses[0], got), (losses[1], want), tolerance=1e-3)
    assert ragged_compile.stats(model).packed_calls == 3 and torch.ops.aten.cross_entropy_loss in ran


SHORTCUTS = {
    "a cast and back": lambda x: (x - x.half().float()) * 1000,
    "a product in bf16": lambda x: ((x * 300).bfloat16() * torch.linspace(0.1, 1, 32).bfloat16()).float().sin(),
    "expm1": lambda x: (x * 1e-8).expm1() * 1e8,
    "floor division": lambda x: x.round() // 0.1,
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_fused_code_takes_no_shortcut_that_eager_doesnt(name, ran):
    def forward(self, input_ids, attention_mask):
        x = SHORTCUTS[name](self.token(input_ids))
        return x, self.hidden(input_ids, key_mask(attention_mask.bool())) + x

    check(with_forward(forward), batches()[:1])
    assert torch.ops.aten.layer_norm in ran
