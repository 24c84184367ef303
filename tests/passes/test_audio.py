"""Convolutions over time, the relative shift, CTC and packed LSTMs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support.checks import assert_same, check_packs, check_trains, compiled_copy
from tests.support.marks import slow_except
from tests.support.models import ENCODER, WIDTH, Encoder, batches, keep_of, key_mask, stock, with_forward

CONVOLUTIONS = {
    "strided": dict(kernel_size=5, stride=2, padding=2),
    "unpadded": dict(kernel_size=4, stride=3),
    "dilated": dict(kernel_size=3, dilation=2, padding="same"),
    "grouped": dict(kernel_size=4, padding=2, groups=4, bias=False),
    "sparse": dict(kernel_size=2, stride=4, padding=1),
}


def convolved_then_attended(self, input_ids, attention_mask):
    x = self.later(F.gelu(self.earlier(self.token(input_ids).mT))).mT
    keep = torch.arange(x.shape[1]) * attention_mask.shape[1] < attention_mask.sum(1, keepdim=True) * x.shape[1]
    return (self.first(x, key_mask(keep)) * keep[..., None]).mean(1)


@pytest.mark.parametrize("name", slow_except(CONVOLUTIONS, "strided"))
def test_convolutions_compute_only_the_frames_that_are_read(name):
    parts = {"earlier": nn.Conv1d(WIDTH, WIDTH, 3, padding=1), "later": nn.Conv1d(WIDTH, WIDTH, **CONVOLUTIONS[name])}
    model = with_forward(convolved_then_attended, parts)
    given = [{"input_ids": torch.randint(9, (3, n)), "attention_mask": keep_of([7, n, 20]).long()} for n in (90, 121)]
    compiled = check_trains(model, given, 0.5, loss_of=lambda out: out.square().sum())
    assert_same(compiled(**given[0]), model(**given[0]))
    with torch.profiler.profile(record_shapes=True) as seen:
        compiled(**given[1])
    widths = [event.input_shapes[0] for event in seen.events() if event.name == "aten::convolution"]
    is_packed = [sizes[0] == 1 and sizes[-1] < 0.55 * 3 * 121 for sizes in widths]
    # Where the later one keeps the width, packing the earlier would add its neighbour rows to every layer.
    assert is_packed == [name != "dilated", True]


@pytest.mark.parametrize("mode", slow_except(["reflect", "replicate", "circular"], "reflect"))
def test_a_convolution_that_pads_with_its_own_frames(mode):
    convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, padding_mode=mode)
    model = Encoder(between=lambda x, keep: x + convolution(x.mT).mT)
    check_packs(model, [batches(side)[2] for side in ("left", "right")], share=0.55)


def test_frames_that_are_stacked_by_a_reshape():
    def forward(self, frames, attention_mask):
        padded = F.pad(frames, (0, 0, 0, -frames.shape[1] % 4))
        stacked = self.stack(padded.reshape(len(frames), padded.shape[1] // 4, -1))
        return self.first(stacked, key_mask(attention_mask.bool()))

    given = [{"frames": torch.randn(3, 4 * n - 1, 5), "attention_mask": keep_of([n, 2, 3]).long()} for n in (9, 14)]
    check_packs(with_forward(forward, {"stack": nn.Linear(20, WIDTH)}), given)


def transformer_xl_shift(scores):
    rows, heads, length, _ = scores.shape
    skewed = F.pad(scores, (1, 0)).view(rows, heads, 2 * length, length)[:, :, 1:]
    return skewed.reshape(rows, heads, length, -1)[..., :length]


def flattened_shift(scores):
    rows, heads, length, _ = scores.shape
    flat = F.pad(F.pad(scores, (0, 1)).flatten(2), (0, length - 1))
    return flat.view(rows, heads, length + 1, 2 * length - 1)[:, :, :length, length - 1 :]


@pytest.mark.parametrize("shift", slow_except([transformer_xl_shift, flattened_shift], transformer_xl_shift))
@pytest.mark.parametrize("side", slow_except(["right", "left"], "left"))
def test_the_relative_shift_keeps_rows_apart(shift, side):
    table = torch.randn(99, WIDTH // 4)

    def attend(q, k, v, mask):
        scores = q @ k.mT + shift(q @ table[: 2 * q.shape[2] - 1].mT)
        return (scores * 0.3).masked_fill(~mask, -torch.inf).softmax(-1) @ v

    def forward(self, input_ids, attention_mask):
        return self.hidden(input_ids, key_mask(attention_mask.bool()))

    check_packs(with_forward(forward, attend=attend), batches(side)[1:], share=0.5)


@pytest.mark.parametrize("entry", slow_except(["compile", "backend"], "backend"))
def test_ctc_reads_only_the_frames_before_each_length(entry):
    def forward(self, input_ids, attention_mask):
        logits, frames = self.head(self.hidden(input_ids, key_mask(attention_mask.bool()))), attention_mask.sum(1)
        return F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), input_ids, frames, (frames + 2) // 3)

    check_trains(with_forward(forward), batches()[2:], 0.45, entry=entry)


@pytest.mark.slow
def test_attention_after_a_packed_lstm_packs():
    def forward(self, input_ids, attention_mask):
        packed = pack_padded_sequence(self.token(input_ids), attention_mask.sum(1), True, enforce_sorted=False)
        x, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.first(x, key_mask(attention_mask.bool()))

    check_packs(with_forward(forward, {"lstm": nn.LSTM(WIDTH, WIDTH, batch_first=True)}), batches(), share=0.85)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["wav2vec2", "hubert", "wav2vec2-conformer"])
def test_speech_models_train_packed(family):
    front = dict(conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(8, 3), num_conv_pos_embeddings=4)
    norms = dict(feat_extract_norm="layer", do_stable_layer_norm=True, num_conv_pos_embedding_groups=2)
    model = stock(family, "AutoModelForCTC", **ENCODER | dict(vocab_size=12), **front, **norms)
    keep = keep_of([1280, 100, 160, 80])
    batch = dict(input_values=torch.randn(keep.shape) * keep, attention_mask=keep.long())
    batch["labels"] = torch.randint(1, 12, (4, 3))
    check_trains(model, [batch], 0.55, loss_of=lambda out: out.loss)
    compiled = compiled_copy(model)
    assert_same(compiled(**batch).loss, model(**batch).loss)
