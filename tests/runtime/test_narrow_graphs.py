"""A last layer that needs few rows runs on those alone, under every kind of simulated CUDA graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from ragged_compile.runtime.pieces import Piece
from tests.support.checks import compiled_copy, run_both
from tests.support.marks import slow_except
from tests.support.models import DECODER, ENCODER, WIDTH, Encoder, batch_of, batches, causal, keep_of, stock

SMALL, ONE_HEAD = dict(heads=1, layers=2), dict(num_attention_heads=1, num_hidden_layers=2)
WAYS = {
    "lean": dict(),
    "full": dict(cudagraphs="full", kernel="flash"),
    "piecewise": dict(cudagraphs="piecewise", kernel="torch"),
}


class Weighted(Encoder):
    """Its narrow rows read an input of their own, which is gathered from the padded batch."""

    def __init__(self):
        super().__init__(**SMALL)
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids, attention_mask):
        x = super().forward(input_ids, attention_mask)
        return self.last(x * input_ids[..., None].cumsum(1).sin().to(x.dtype))[:, 0]


class Labelled(Encoder):
    """It has more narrow rows than sequences."""

    def forward(self, input_ids, attention_mask):
        logits = F.linear(super().forward(input_ids, attention_mask), self.token.weight)
        labels = input_ids.masked_fill((attention_mask == 0) | (input_ids % 4 == 0), -100)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


MODELS = {
    "first token": lambda: Encoder(head=lambda x, keep: x[:, 0], **SMALL),
    "last token": lambda: Encoder(causal, head=lambda x, keep: x[torch.arange(len(x)), keep.sum(1) - 1], **SMALL),
    "an input of its own": Weighted,
    "labelled rows": lambda: Labelled(**SMALL),
    "reranker": lambda: stock("bert", "AutoModelForSequenceClassification", **ENCODER | ONE_HEAD),
    "prefill": lambda: stock("llama", "AutoModelForCausalLM", **DECODER | ONE_HEAD | dict(num_key_value_heads=1)),
}


@pytest.fixture
def rows_run(monkeypatch):
    """The token counts at which pieces have run, in order."""
    seen, stock_call = [], Piece.__call__
    monkeypatch.setattr(Piece, "__call__", lambda self, rows, *rest: seen.append(rows) or stock_call(self, rows, *rest))
    return seen


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", slow_except(MODELS, "first token", "an input of its own", "labelled rows", "prefill"))
@pytest.mark.thorough
def test_the_last_layer_is_captured_at_the_size_of_the_batch(gpu, rows_run, name, way):
    gpu.least_segments, dtype = 4, torch.float16 if way == "full" else torch.float32
    eager, flags = MODELS[name]().to(dtype), dict(logits_to_keep=1) if name == "prefill" else {}
    side = "left" if name == "prefill" else "right"
    given = [batch_of(keep_of(lengths, side=side)) | flags for lengths in ([20, 9, 7], [11, 8, 5, 9], [5, 12, 3])]
    model = compiled_copy(eager, token_buckets=[32, 64], strict=True, **WAYS[way])
    run_both(eager, model, given, real=None, tolerance=2e-2 if way == "full" else 1e-4)
    stats = ragged_compile.stats(model)
    assert stats.packed_calls == 3 and not stats.fallbacks, stats
    assert stats.replays == 3 or way == "piecewise"
    assert set(rows_run) == ({32, 64} if name == "labelled rows" else {4, 32, 64})


@pytest.mark.parametrize("way", ["lean", "piecewise"])
@pytest.mark.thorough
def test_a_warm_up_leaves_nothing_to_capture(gpu, way):
    eager = MODELS["first token"]()
    model = compiled_copy(eager, token_buckets=[16, 32, 64], strict=True, **WAYS[way])
    ragged_compile.warmup(model, **batches()[0])
    captures = ragged_compile.stats(model).captures
    run_both(eager, model, [batch_of(keep_of(lengths)) for lengths in ([20, 9, 7], [5, 2], [12, 3, 9])], real=None)
    assert ragged_compile.stats(model).captures == captures


def test_a_call_that_reads_nothing_is_right(gpu):
    gpu.work_of_a_read, eager = 10**9, MODELS["first token"]()
    model = compiled_copy(eager, token_buckets=[64], strict=True)
    run_both(eager, model, batches()[:1], real=None)
    assert (gpu.reads, ragged_compile.stats(model).replays) == (0, 1)
