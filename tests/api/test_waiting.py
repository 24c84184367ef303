"""What a job waits for: no compile for a rare call, a line of progress, and a word when there is nothing to gain."""

import io
import logging
import sys
import time
import unittest

import pytest
import torch
from torch import nn

import ragged_compile
from ragged_compile import FallbackWarning
from ragged_compile.core import progress, running
from ragged_compile.frontend.model import find
from tests.support.checks import assert_same, compiled_copy, run_both, step_of, traced_graphs
from tests.support.models import DECODER, ENCODER, Encoder, batch_of, batches, keep_of, stock

ONE_LAYER, QUERY = dict(num_hidden_layers=1), batch_of(keep_of([7]))


def test_a_first_query_runs_eagerly_until_such_calls_have_cost_a_compile():
    eager = Encoder(layers=1)
    model = compiled_copy(eager, strict=True)
    run_both(eager, model, batches()[:1])
    find(model).store.longest_compile = 1e9
    with traced_graphs() as traced:
        run_both(eager, model, [QUERY] * 3)
        assert not traced and ragged_compile.stats(model).fallbacks == {"nothing-to-skip": 3}
        find(model).store.longest_compile = 1e-9
        run_both(eager, model, [QUERY] * 3)
    assert len(traced) == 1


@pytest.mark.parametrize("first, then", [([7], [7]), ([7, 3], [4])])
def test_a_first_call_and_a_padded_sequence_compile_at_once(first, then):
    eager = Encoder(layers=1)
    with traced_graphs() as traced:
        run_both(eager, compiled_copy(eager), [batch_of(keep_of(lengths, 7)) for lengths in (first, then)])
    assert len(traced) == 1 + (first != then)


@pytest.mark.parametrize("lengths", [[6], [6, 6, 6]])
def test_generate_does_not_stall_on_a_batch_with_no_padding(lengths):
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | ONE_LAYER)
    model, settings = compiled_copy(eager), dict(max_new_tokens=3, min_new_tokens=3, do_sample=False)
    model.generate(**batches("left")[0], **settings)
    find(model).store.longest_compile, last = 1e9, batch_of(keep_of(lengths))
    with traced_graphs() as traced:
        assert torch.equal(model.generate(**last, **settings), eager.generate(**last, **settings))
    assert not traced


def test_a_last_batch_of_one_drops_the_same_elements_for_a_seed_however_many_come():
    model = compiled_copy(Encoder(between=_dropping, layers=1).train())
    step_of(model, batches()[0], torch.sum)
    results = []
    with traced_graphs() as traced:
        for budget, needs_gradients in (1e9, False), (1e-9, True):
            find(model).store.longest_compile = budget
            torch.manual_seed(0)
            with torch.set_grad_enabled(needs_gradients):
                results.append(model(**QUERY).detach())
    assert not traced and torch.equal(*results)


def _dropping(x, keep):
    return nn.functional.dropout(x, 0.5) * keep[..., None]


@pytest.mark.parametrize(
    "family, settings, labels",
    [
        ("bert", ENCODER | dict(num_labels=3), torch.tensor([0, 2, 1])),
        ("bert", ENCODER | dict(num_labels=1), torch.rand(3)),
        ("llama", DECODER | dict(num_labels=3, pad_token_id=0, use_cache=False), torch.rand(3, 3)),
    ],
)
def test_a_classifier_that_fills_in_its_problem_type_is_traced_once(family, settings, labels):
    eager = stock(family, "AutoModelForSequenceClassification", **settings | ONE_LAYER)
    model, batch = compiled_copy(eager), batches()[0] | {"labels": labels}
    with traced_graphs() as traced:
        for _ in range(2):
            assert_same(*(step_of(each, batch, lambda out: out.loss) for each in (model, eager)))
    assert len(traced) == 1 and model.config.problem_type == eager.config.problem_type is not None


def test_a_classifier_that_leaves_its_problem_type_unset_keeps_it_so():
    eager = stock("deberta-v2", "AutoModelForSequenceClassification", **ENCODER | ONE_LAYER)
    model, batch = compiled_copy(eager), batches()[0] | {"labels": torch.tensor([0, -1, 1])}
    assert_same(model(**batch).loss, eager(**batch).loss)
    assert model.config.problem_type is None


def test_a_call_that_fails_fills_in_nothing():
    model = compiled_copy(stock("bert", "AutoModelForSequenceClassification", **ENCODER | ONE_LAYER))
    batch = batches()[0] | {"labels": torch.rand(3, 2)}
    batch["input_ids"][0, 0] = 10**6
    with pytest.raises(IndexError):
        model(**batch)
    assert model.config.problem_type is None


def test_a_model_with_nothing_to_gain_says_so_once_and_compiles_no_more():
    eager = Encoder(mask=lambda keep: None, layers=1)
    model, full = compiled_copy(eager), batch_of(keep_of([6, 6]))
    with pytest.warns(FallbackWarning, match="nothing-to-gain.*Leave out") as caught, traced_graphs() as traced:
        run_both(eager, model, [full] * 20 + [batch_of(keep_of([1, 1])), QUERY], real=None)
    assert (len(caught), len(traced)) == (1, 1)


def test_single_queries_are_not_told_that_they_gain_nothing():
    eager = Encoder(layers=1)
    run_both(eager, model := compiled_copy(eager), [QUERY] * 20)
    assert ragged_compile.stats(model).fallbacks == {"nothing-to-skip": 20}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.0)
    monkeypatch.delenv("RAGGED_COMPILE_QUIET", raising=False)


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_a_long_compile_logs_one_line_and_a_warm_call_none(impatient, entry):
    model = compiled_copy(Encoder(layers=1), entry)
    with unittest.TestCase().assertLogs("ragged_compile", logging.WARNING) as logs:
        model(**batches()[0])
    assert len(logs.output) == 1 and "compiling" in logs.output[0]
    with unittest.TestCase().assertNoLogs("ragged_compile", logging.WARNING):
        model(**batches()[0])


def test_a_terminal_gets_one_line_that_counts_up(impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    compiled_copy(Encoder(layers=1))(**batches()[0])
    *earlier, last = terminal.getvalue().split("\r")
    assert "compiling Encoder" in earlier[-1] and last.startswith("ragged_compile: compiled Encoder in")
    assert terminal.getvalue().count("\n") == 1


@pytest.mark.parametrize("way", ["variable", "logger", "short"])
def test_it_can_be_silenced_and_a_short_compile_is_silent(impatient, monkeypatch, way):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("RAGGED_COMPILE_QUIET", str(int(way == "variable")))
    monkeypatch.setattr(progress.log, "disabled", way == "logger")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 60.0 * (way == "short"))
    with running.compiling():
        time.sleep(0.05)
    assert not terminal.getvalue()
