"""`check=N` compares a graph's first calls with the uncompiled model."""

import copy

import pytest
import torch

import ragged_compile
from ragged_compile import FallbackWarning, NotPackedError
from ragged_compile.frontend.checking.check import Check
from ragged_compile.passes import rules
from tests.support.checks import assert_same, check_packs, compiled_copy, real_of, work_of
from tests.support.models import DECODER, WIDTH, Encoder, batches, stock

BATCH = batches()[0]


def running_sum(x, keep):
    return x + x.cumsum(1)


@pytest.fixture
def wrong_rule(monkeypatch):
    monkeypatch.setitem(rules.RULES, torch.ops.aten.cumsum, rules.pointwise)


class Stateful(Encoder):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input_ids, attention_mask):
        self.calls += 1
        return super().forward(input_ids, attention_mask) + torch.randn(WIDTH) * self.calls


def seeded(model):
    torch.manual_seed(1)
    return model(**BATCH), torch.rand(3), model.calls.clone()


@pytest.mark.parametrize("options, checks", [({}, 0), ({"check": 2}, 2)])
def test_it_checks_only_the_first_calls(options, checks, monkeypatch):
    seen, mismatch = [], Check.mismatch
    monkeypatch.setattr(Check, "mismatch", lambda *given: seen.append(1) or mismatch(*given))
    compiled = check_packs(Encoder(), batches(), **options)
    assert len(seen) == checks and ragged_compile.stats(compiled).calls == 4


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_a_difference_names_its_node_and_the_graph_runs_padded(entry, wrong_rule):
    model = Encoder(between=running_sum)
    compiled = compiled_copy(model, entry, check=1)
    line = running_sum.__code__.co_firstlineno + 1
    with pytest.warns(FallbackWarning, match=rf"mismatch.*cumsum \(aten.cumsum\).*test_check.py:{line}"):
        assert_same(compiled(**BATCH), model(**BATCH))
    assert_same(compiled(**BATCH), model(**BATCH))
    assert not work_of(lambda: compiled(**BATCH)).runs
    stats = ragged_compile.stats(compiled)
    assert (stats.packed_calls, stats.fallbacks) == (0, {"mismatch": 3})


def test_strict_raises_on_a_difference(wrong_rule):
    with pytest.raises(NotPackedError, match="mismatch"):
        compiled_copy(Encoder(between=running_sum), check=1, strict=True)(**BATCH)


def test_buffers_and_random_state_are_as_after_one_call():
    model = Stateful()
    compiled = compiled_copy(model, check=2)
    for _ in range(3):
        assert_same(seeded(compiled), seeded(model), real_of(BATCH))
    assert ragged_compile.stats(compiled).packed_calls == 3


def test_so_they_are_after_a_difference(wrong_rule):
    model = Stateful(between=running_sum)
    compiled = compiled_copy(model, check=1)
    with pytest.warns(FallbackWarning, match="mismatch"):
        assert_same(seeded(compiled), seeded(model))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_cache_is_written_once(cache):
    model = stock("llama", "AutoModelForCausalLM", **DECODER)
    compiled = compiled_copy(model, check=3)
    settings = batches("left")[0] | dict(min_new_tokens=4, max_new_tokens=4, cache_implementation=cache)
    assert torch.equal(compiled.generate(**settings), model.generate(**settings))
    assert ragged_compile.stats(compiled).packed_calls


def test_training_with_dropout_is_unchanged_by_it():
    model = stock("llama", "AutoModelForCausalLM", attention_dropout=0.2, **DECODER).train()

    def step(compiled):
        torch.manual_seed(1)
        with torch.enable_grad():
            loss = compiled(**BATCH, labels=BATCH["input_ids"].masked_fill(~real_of(BATCH), -100)).loss
            loss.backward()
        assert ragged_compile.stats(compiled).packed_calls == 1
        return loss, torch.rand(3), [weight.grad for weight in compiled.parameters()]

    assert_same(step(compiled_copy(model, check=1)), step(compiled_copy(copy.deepcopy(model))))


@pytest.mark.parametrize("given", [-1, True, 1.5, "2"])
def test_a_bad_count_is_refused(given):
    with pytest.raises(ValueError, match="not a number of calls"):
        compiled_copy(Encoder(), check=given)
