"""Warm-up for all traffic, compiling in the background, and worker processes."""

import copy
import multiprocessing
import pickle
import random
import time

import pytest
import torch

import ragged_compile
from ragged_compile import FallbackWarning
from ragged_compile.frontend.saving import background
from tests.support.checks import assert_same, compiled_copy, real_of, run_both, traced_graphs
from tests.support.models import DECODER, Encoder, batch_of, batches, keep_of, stock

pytestmark = pytest.mark.thorough


def test_one_warm_up_serves_slices_and_whole_tensors_of_any_shape():
    eager, large, chance = Encoder(layers=1), batch_of(keep_of([30, 3, 17, 8, 30])), random.Random(0)
    model = compiled_copy(eager)
    ragged_compile.warmup(model, **{name: x[:1, :9] for name, x in large.items()})
    with traced_graphs() as traced:
        for _ in range(60):
            rows, columns, cut = (
                chance.choice([1, 2, 5]),
                chance.choice([1, 2, 5, 30]),
                chance.choice([torch.clone, torch.detach]),
            )
            run_both(eager, model, [{name: cut(x[:rows, :columns]) for name, x in large.items()}])
    assert not traced and ragged_compile.stats(model).packed_calls > 10


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_slice_of_the_ids_still_reaches_the_caller(mode):
    class Clamps(Encoder):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids.clamp_(max=9), attention_mask)

    model, batch = compiled_copy(Clamps(layers=1)), batches()[0]
    with mode():
        model(**{name: x[:2] for name, x in batch.items()})
    assert batch["input_ids"][:2].max() == 9 < batch["input_ids"].max() and ragged_compile.stats(model).packed_calls


@pytest.mark.slow
def test_warm_up_covers_prefill_and_decode():
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1})
    model, settings = compiled_copy(eager), {"max_new_tokens": 5, "do_sample": False}
    ragged_compile.warmup(model, **batches("left")[0], generate=settings)
    with traced_graphs() as traced:
        for lengths in [9, 3, 5], [7], [6, 6], [1], [1, 1], [70, 2]:
            batch = batch_of(keep_of(lengths, side="left"))
            assert torch.equal(model.generate(**batch, **settings), eager.generate(**batch, **settings))
    assert not traced and ragged_compile.stats(model).packed_calls


def call_until(done, eager, model, seconds=120):
    deadline = time.monotonic() + seconds
    while not done(ragged_compile.stats(model)) and time.monotonic() < deadline:
        run_both(eager, model, batches()[:1])
        time.sleep(0.1)
    return ragged_compile.stats(model)


@pytest.mark.parametrize("forks", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_in_the_background_no_call_traces(forks, monkeypatch):
    monkeypatch.setattr(background, "_can_fork", lambda: forks)
    eager, batch = Encoder(layers=1), batches()[0]
    model, state = compiled_copy(eager, background=True, compiler="auto", strict=True), torch.get_rng_state()
    with traced_graphs() as traced:
        assert torch.equal(model(**batch), eager(**batch)) and torch.equal(state, torch.get_rng_state())
        assert ragged_compile.stats(model).fallbacks == {"compiling": 1}
        assert call_until(lambda stats: stats.packed_calls, eager, model).packed_calls == 1
        run_both(eager, model, batches())
    assert not traced and ragged_compile.stats(model).packed_calls == 4


def test_a_graph_break_stays_eager_in_the_background_until_it_is_warmed_up():
    def between(x, keep):
        torch._dynamo.graph_break()
        return x

    model = compiled_copy(eager := Encoder(between=between), background=True)
    with pytest.warns(FallbackWarning, match="can't compile in the background: the graph breaks"):
        assert not call_until(lambda stats: "not-saved" in stats.fallbacks, eager, model).packed_calls
    ragged_compile.warmup(model, **batches()[0])
    before = ragged_compile.stats(model).packed_calls
    run_both(eager, model, batches())
    assert ragged_compile.stats(model).packed_calls == before + 3


def test_a_bad_first_request_and_shared_buffers_leave_no_trace():
    class Counting(Encoder):
        def forward(self, input_ids, attention_mask):
            self.calls += 1
            return super().forward(input_ids, attention_mask)

    eager, bad = Counting(layers=1), batches()[0]
    eager.register_buffer("calls", torch.zeros(()))
    model = compiled_copy(eager, background=True).share_memory()
    with pytest.raises(IndexError):
        model(**bad | {"input_ids": bad["input_ids"] + 1000})
    assert call_until(lambda stats: stats.packed_calls, eager, model).packed_calls == 1
    assert model.calls == eager.calls + 1


def test_dropout_and_check_have_no_background():
    eager = Encoder(layers=1, between=lambda x, keep: torch.nn.functional.dropout(x, 1e-9))
    with pytest.warns(FallbackWarning, match="can't compile in the background: it has dropout"):
        model = compiled_copy(eager, background=True)
        assert not call_until(lambda stats: "not-saved" in stats.fallbacks, eager, model).packed_calls
    with pytest.raises(ValueError, match="check needs the traced graphs"):
        compiled_copy(eager, background=True, check=1)


def test_the_bare_backend_has_no_background():
    with pytest.raises(Exception, match=r"needs ragged_compile\.compile"):
        compiled_copy(Encoder(), "backend", background=True)(**batches()[0])


def serve(model, batch, answers):
    torch.set_num_threads(torch.get_num_threads() % 2 + 1)
    with torch.no_grad(), traced_graphs() as traced:
        answers.put(
            pickle.dumps((model(**batch)[real_of(batch)], ragged_compile.stats(model).packed_calls, len(traced)))
        )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_packs_without_tracing(method):
    eager, (first, _, batch), context = Encoder(layers=1), batches(), multiprocessing.get_context(method)
    model, answers = compiled_copy(eager, compiler="auto"), context.Queue()
    model(**first)
    worker = context.Process(target=serve, args=(model, batch, answers), daemon=True)
    worker.start()
    result, packed_calls, traced = pickle.loads(answers.get(timeout=120))
    worker.join()
    assert_same(result, eager(**batch)[real_of(batch)])
    assert (packed_calls, traced) == (1 + (method == "fork"), 0)


RESHAPES = {
    "a new axis": lambda x: x.unsqueeze_(-1),
    "a transpose": lambda x: x.t_(),
    "a write and a new axis": lambda x: x.mul_(2).unsqueeze_(0),
    "nothing": lambda x: x,
}


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize("name", RESHAPES)
def test_a_slice_that_the_model_reshapes_or_hands_back_is_the_callers_own(name):
    class Reshapes(Encoder):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask)[:, 0], RESHAPES[name](attention_mask)

    model, batch, results = compiled_copy(eager := Reshapes(layers=1)), batches()[0], []
    for each in model, eager:
        whole = copy.deepcopy(batch)
        given = {key: x[:, :-1] for key, x in whole.items()}
        first, mask = each(**given)
        results.append((first, mask.add_(1), given, whole))
    torch.testing.assert_close(*results)
    assert ragged_compile.stats(model).graphs
