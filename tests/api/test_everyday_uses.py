"""Taggers, evaluation harnesses, workers, and models that would need a graph for each size."""

import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from ragged_compile.frontend import repeats
from tests.support.checks import assert_same, compiled_copy, reading_pad_rows, run_both, traced_graphs
from tests.support.models import Encoder, batch_of, batches, keep_of, key_mask, with_forward


def wider_and_wider(count):
    return [batch_of(keep_of([width, 2, 3, 2])) for width in range(8, 8 + count)]


class Chain(nn.Module):
    """It loops over the columns, as a CRF does."""

    def forward(self, scores, keep):
        total = scores[:, 0]
        for column in range(1, scores.shape[1]):
            total = torch.where(keep[:, column, None], total.tanh() + scores[:, column], total)
        return total


@torch.no_grad()
def test_a_loop_over_the_columns_does_not_compile_the_encoder_for_each_width():
    eager = Encoder(head=Chain())
    compiled, counts = compiled_copy(eager), []
    for batch in wider_and_wider(5):
        run_both(eager, compiled, [batch], real=None)
        counts.append(ragged_compile.stats(compiled).graphs)
    assert counts[-1] == counts[1] and ragged_compile.stats(compiled).packed_calls >= 4


@torch.no_grad()
def test_a_model_that_needs_a_graph_for_each_size_stops_compiling_and_says_why():
    def between(x, keep):
        return sum(x * 0.1 for _ in range(x.shape[1]))

    eager = Encoder(between=between)
    compiled = compiled_copy(eager)
    with pytest.warns(ragged_compile.FallbackWarning, match="8 different sizes"):
        run_both(eager, compiled, wider_and_wider(10))
    stats = ragged_compile.stats(compiled)
    assert stats.graphs == 8 and stats.packed_calls == 8 and stats.fallbacks == {"recompile-limit": 2}


def test_a_model_that_needs_a_graph_for_each_call_stops_compiling_until_it_settles(monkeypatch):
    def forward(self, input_ids, attention_mask):
        self.steps += self.counts
        return self.hidden(input_ids, key_mask(attention_mask.bool())) * self.steps

    monkeypatch.setattr(repeats, "_MOST_IN_A_ROW", 3)
    compiled = compiled_copy(eager := with_forward(forward, {"steps": 0, "counts": 1}))
    with pytest.warns(ragged_compile.FallbackWarning, match="in a row has needed a new graph"):
        run_both(eager, compiled, batches() * 3)
    assert ragged_compile.stats(compiled).graphs == 4
    eager.counts = compiled.counts = 0
    run_both(eager, compiled, batches() * 2)
    stats = ragged_compile.stats(compiled)
    assert (stats.graphs, stats.packed_calls) == (5, 7)


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_a_tagger_may_choose_by_bytes():
    eager = Encoder(head=lambda x, keep: torch.where(keep.byte()[..., None], x, 0).sum(1), layers=1)
    run_both(eager, compiled := compiled_copy(eager, strict=True), batches(), real=None)
    assert ragged_compile.stats(compiled).packed_calls == 3


@torch.library.custom_op("ragged_tests::untraceable", mutates_args=())
def untraceable(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@untraceable.register_fake
def _(x):
    raise RuntimeError("only the fake op objects")


def test_an_op_that_fails_only_in_a_trace_isnt_traced_on_every_call():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Encoder(layers=1)

        def forward(self, **batch):
            return untraceable(self.encoder(**batch)[:, 0])

    compiled = compiled_copy(eager := Tagger())
    with pytest.warns(ragged_compile.FallbackWarning, match="Dynamo failed on a frame"):
        run_both(eager, compiled, batches()[:2], real=None)
    with traced_graphs() as traced:
        run_both(eager, compiled, batches(), real=None)
    stats = ragged_compile.stats(compiled)
    assert not traced and stats.packed_calls == 4 and stats.fallbacks["internal-error"] == 2


@pytest.mark.thorough
@torch.no_grad()
def test_many_settings_that_each_meet_a_new_size_all_compile():
    def forward(self, input_ids, attention_mask):
        return self.hidden(input_ids, key_mask(attention_mask.bool())) * len(self.adapter)

    eager = with_forward(forward, {"adapter": ""})
    compiled = compiled_copy(eager)
    for batch in wider_and_wider(10):
        eager.adapter = compiled.adapter = eager.adapter + "a"
        run_both(eager, compiled, [batch])
    assert ragged_compile.stats(compiled).packed_calls == 10


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@torch.no_grad()
def test_attention_after_a_break_in_an_inner_function_is_compiled_for_each_setting():
    def body(self, input_ids, keep):
        x = self.token(input_ids) * len(self.adapter)
        torch._dynamo.graph_break()
        x = x[:, None]
        return self.head(F.scaled_dot_product_attention(x, x, x, key_mask(keep))[:, 0])

    eager = with_forward(lambda self, input_ids, attention_mask: body(self, input_ids, attention_mask.bool()))
    compiled = compiled_copy(eager)
    for name in "a", "ab":
        eager.adapter = compiled.adapter = name
        run_both(eager, compiled, batches()[:1])
    assert ragged_compile.stats(compiled).packed_calls == 2


def causal_model():
    def forward(self, input_ids):
        return self.head(self.hidden(input_ids, None))

    return with_forward(forward, attend=lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True))


@torch.no_grad()
def test_a_causal_model_with_no_mask_leaves_out_a_trailing_run_of_one_id():
    eager, lengths = causal_model(), [32, 4, 9, 2]
    compiled, ids = compiled_copy(eager), batch_of(keep_of(lengths))["input_ids"]
    got, want = compiled(ids).log_softmax(-1), eager(ids).log_softmax(-1)
    for row, length in enumerate(lengths):
        torch.testing.assert_close(got[row, :length], want[row, :length], rtol=1e-4, atol=1e-4)
    stats = ragged_compile.stats(compiled)
    assert stats.saved_work > 0.5 and not stats.finished


@torch.no_grad()
def test_a_run_of_one_id_that_is_text_is_computed_when_it_is_read():
    eager = causal_model()
    compiled, ids = compiled_copy(eager), batch_of(keep_of([32, 4, 9, 2]), pad_id=7)["input_ids"]
    with reading_pad_rows():
        torch.testing.assert_close(compiled(ids)[:, -1], eager(ids)[:, -1], rtol=1e-4, atol=1e-4)
    assert ragged_compile.stats(compiled).finished


@torch.no_grad()
def first_rows(model, batch):
    return model(**batch)[:, 0].clone(), ragged_compile.stats(model).packed_calls


@pytest.mark.thorough
def test_a_model_packs_in_joblibs_workers():
    joblib = pytest.importorskip("joblib")
    eager, batch = Encoder(), batches()[0]
    compiled = compiled_copy(eager)
    for rows, packed_calls in joblib.Parallel(2)(joblib.delayed(first_rows)(compiled, batch) for _ in range(2)):
        torch.testing.assert_close(rows, eager(**batch)[:, 0], rtol=1e-4, atol=1e-4)
        assert packed_calls == 1


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_packs_in_the_workers_that_datasets_forks():
    datasets, eager, batch = pytest.importorskip("datasets"), Encoder(), batches()[0]
    compiled, _ = compiled_copy(eager), torch.ones(1 << 20).sum()  # The sum starts this process's threads.

    def embed(rows):
        first, packed_calls = first_rows(compiled, {name: torch.tensor(rows[name]) for name in batch})
        return {"first": first, "packed_calls": [packed_calls] * len(first)}

    table = datasets.Dataset.from_dict({name: rows.tolist() * 2 for name, rows in batch.items()})
    mapped = table.map(embed, batched=True, num_proc=2)[:]
    torch.testing.assert_close(torch.tensor(mapped["first"][:3]), eager(**batch)[:, 0], rtol=1e-4, atol=1e-4)
    assert min(mapped["packed_calls"]) == 1


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_compiled_function_packs_in_those_workers_too(is_warm):
    datasets, eager, batch = pytest.importorskip("datasets"), Encoder(layers=1), batches()[0]
    compiled = ragged_compile.compile(lambda **batch: eager(**batch), compiler="eager")
    if is_warm:
        first_rows(compiled, batch)

    def embed(rows):
        first, packed_calls = first_rows(compiled, {name: torch.tensor(rows[name]) for name in batch})
        return {"first": first, "packed_calls": [packed_calls] * len(first)}

    table = datasets.Dataset.from_dict({name: rows.tolist() * 2 for name, rows in batch.items()})
    mapped = table.map(embed, batched=True, num_proc=2)[:]
    assert_same(torch.tensor(mapped["first"][:3]), eager(**batch)[:, 0])
    assert min(mapped["packed_calls"]) == 1


def test_a_worker_that_gets_the_model_with_each_task_frees_each_copys_graphs():
    def alive():
        for _ in range(3):
            gc.collect()
        return sum(type(x).__name__ in ("LoadedGraph", "GuardManagerWrapper") for x in gc.get_objects())

    model, batch = compiled_copy(Encoder(layers=1)), batches()[0]
    wanted, before = first_rows(model, batch)[0], alive()
    with traced_graphs() as traced:
        for _ in range(4):
            rows, packed_calls = first_rows(pickle.loads(ForkingPickler.dumps(model)), batch)
            assert torch.equal(rows, wanted) and packed_calls == 1
    assert not traced and alive() <= before + 2  # Dynamo may keep what it ran last.


class Labelled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@torch.no_grad()
def test_a_graph_that_dynamo_wraps_for_a_tensor_subclass_runs():
    def forward(self, input_ids, attention_mask, scale):
        return self.hidden(input_ids, key_mask(attention_mask.bool())) * scale

    eager, batch = with_forward(forward), batches()[0] | {"scale": torch.tensor([2.0]).as_subclass(Labelled)}
    compiled = compiled_copy(eager)
    assert torch.allclose(compiled(**batch), eager(**batch), atol=1e-4) and ragged_compile.stats(compiled).graphs == 1
