"""With no padding mask, a causal model needs no row after the last one that it reads."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.checks import check_packs, check_padded, check_trains
from tests.support.marks import slow_except
from tests.support.models import Layer, batches, key_mask, labelled, positions, token_loss, with_forward

sdpa = F.scaled_dot_product_attention
LABELLED = [labelled(batch) for batch in batches()[1:]]


def by_flag(q, k, v, mask):
    return sdpa(q, k, v, is_causal=True)


def spelled_out(q, k, v, mask):
    query, key = positions(q[:, 0, :, 0])
    return (q @ k.mT * 0.3).masked_fill(key > query, -torch.inf).softmax(-1) @ v


def shifted_loss(self, input_ids, attention_mask, labels):
    return token_loss(self.head(self.hidden(input_ids, None))[:, :-1], labels[:, 1:])


@pytest.mark.parametrize("attend", slow_except([by_flag, spelled_out], by_flag))
def test_rows_after_the_last_label_are_skipped(attend):
    check_trains(with_forward(shifted_loss, attend=attend), LABELLED, 0.45, pad_rows="auto")


def test_an_unlabelled_prompt_is_still_computed():
    prompted = [batch | {"labels": batch["labels"].index_fill(1, torch.arange(4), -100)} for batch in LABELLED]
    check_trains(with_forward(shifted_loss, attend=by_flag), prompted[1:], 0.45)


def test_rows_after_the_gathered_one_are_skipped():
    def forward(self, input_ids, attention_mask):
        return self.head(self.hidden(input_ids, None)[torch.arange(len(input_ids)), (input_ids != 0).sum(1) - 1])

    check_packs(with_forward(forward, attend=by_flag), batches()[1:], real=None)


def test_a_stored_mask_is_trusted_only_while_it_is_causal():
    def forward(self, input_ids, attention_mask, labels):
        width = input_ids.shape[1]
        return token_loss(self.head(self.hidden(input_ids, self.allowed[:width, :width])), labels)

    model = with_forward(forward)
    model.register_buffer("allowed", torch.ones(30, 30, dtype=torch.bool).tril())
    compiled = check_packs(model, LABELLED[1:], real=None)
    for each in model, compiled:
        each.allowed[0, 15] = True
    torch.testing.assert_close(compiled(**LABELLED[1]), model(**LABELLED[1]))


def logits_and_loss(self, input_ids, attention_mask, labels):
    logits = self.head(self.hidden(input_ids, None))
    return logits, token_loss(logits, labels)


@pytest.mark.parametrize("pad_rows", ["auto", "zero"])
def test_returned_logits_are_computed_up_to_the_last_label(pad_rows):
    check_packs(with_forward(logits_and_loss, attend=by_flag), LABELLED[:1], pad_rows=pad_rows)


def test_a_two_way_layer_needs_every_row():
    check_padded(with_forward(shifted_loss), LABELLED[:1], "no-padding-mask")


def test_a_decoder_with_labels_and_no_mask_packs():
    def forward(self, input_ids, attention_mask, labels):
        mask = key_mask(attention_mask.bool())
        memory = self.encoder(self.token(input_ids), mask)[:, None]
        x = self.first(self.token(F.pad(labels[:, :-1], (1, 0)).clamp(min=0)), None)
        x = x + sdpa(x[:, None], memory, memory, mask)[:, 0]
        return token_loss(self.head(self.second(x, None)), labels)

    rolled = [batch | {"labels": batch["labels"].roll(1, 0)} for batch in LABELLED[1:]]
    check_trains(with_forward(forward, {"encoder": Layer()}, attend=by_flag), rolled, 0.45)


@pytest.mark.slow
def test_a_loss_that_is_taken_in_chunks_packs():
    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.hidden(input_ids, None)).flatten(0, 1)
        chunks = zip(logits.split(64), labels.flatten().split(64), strict=True)
        return torch.cat([F.cross_entropy(*chunk, reduction="none") for chunk in chunks]).sum() / 40

    check_trains(with_forward(forward, attend=by_flag), LABELLED[1:], 0.45)
