"""Logits that only a loss reads are computed for labelled rows, a chunk at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ragged_compile.ops import chunked_loss
from tests.support.checks import Work, check_trains, step_of
from tests.support.models import WIDTH, batches, causal, labelled, with_forward

CLASSES = 1100
LOSSES = {
    "flattened": lambda logits, labels: F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1)),
    "transposed and capped": lambda logits, labels: F.cross_entropy(
        (logits / 3).tanh().transpose(1, 2), labels, label_smoothing=0.1
    ),
    "shifted": lambda logits, labels: F.cross_entropy(logits[:, :-1].reshape(-1, CLASSES), labels[:, 1:].reshape(-1)),
}


class Logits(Work):
    most_rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if isinstance(result, torch.Tensor) and CLASSES in result.shape and WIDTH not in result.shape:
            self.most_rows = max(self.most_rows, result.numel() // CLASSES)
        return result


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_are_never_whole(name, monkeypatch):
    def forward(self, input_ids, attention_mask, labels):
        return LOSSES[name](self.head(self.hidden(input_ids, causal(attention_mask.bool()))), labels)

    monkeypatch.setattr(chunked_loss, "_MOST_LOGITS", 0)
    monkeypatch.setattr(chunked_loss, "_LEAST_ROWS", 8)
    given = [labelled(batch) for batch in batches()]
    model = check_trains(with_forward(forward, {"head": nn.Linear(WIDTH, CLASSES)}), given, share=0.6, strict=True)
    with Logits() as seen:
        step_of(model, given[2])
    assert seen.most_rows == 8
