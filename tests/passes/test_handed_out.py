"""Which padding positions of an output the call computes at once, and which it leaves for a read."""

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from tests.support.checks import (
    assert_same,
    check_packs,
    compiled_copy,
    lacks_rows,
    reading_pad_rows,
    real_of,
    run_both,
    work_of,
)
from tests.support.models import DECODER, ENCODER, WIDTH, Encoder, batch_of, batches, keep_of, stock

NO_VECTORS = {
    "one number": lambda x, keep: x[..., 0],
    "one number, with its axis": lambda x, keep: x.sum(-1, keepdim=True),
    "one number, flat": lambda x, keep: x.mean(-1).flatten(),
    "features folded into columns": lambda x, keep: x.flatten(1),
}


def assigned(x, keep):
    x = x * 2
    x[~keep] = -1.0
    return x


WRITTEN = {
    "masked_fill": lambda x, keep: x.masked_fill(~keep[..., None], -torch.inf),
    "where, then a scale": lambda x, keep: torch.where(keep[..., None], x, -100.0) / 2,
    "assignment": assigned,
    "an added mask": lambda x, keep: x + ~keep[..., None] * torch.finfo(x.dtype).min,
    "a blend": lambda x, keep: x * keep[..., None] + 5 * ~keep[..., None],
    "one number": lambda x, keep: x[..., 0].masked_fill(~keep, -1e4),
}


SCRAMBLED = {
    "by a reshape": lambda x, keep: x.reshape(x.shape[1], len(x), WIDTH).transpose(0, 1),
    "then flattened": lambda x, keep: x.reshape(x.shape[1], len(x), WIDTH).transpose(0, 1).flatten(0, 1),
    "under another layer": lambda x, keep: x.view(x.shape[1], len(x), -1).permute(1, 0, 2).tanh(),
}


@pytest.mark.parametrize("name", SCRAMBLED)
def test_a_square_batch_whose_tokens_are_scrambled(name):
    model, batch = Encoder(head=SCRAMBLED[name], layers=1), batch_of(keep_of([1, 4, 2, 1]))
    run_both(model, compiled_copy(model), [batch], real=None)


def test_a_square_batch_of_a_time_major_model_packs():
    model, keep = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), keep_of([1, 4, 2, 1])
    compiled, batch = compiled_copy(model, "backend"), {"src": torch.randn(4, 4, 8), "src_key_padding_mask": ~keep}
    assert_same(compiled(**batch), model(**batch), keep.T)
    assert work_of(lambda: compiled(**batch)).linear <= 0.5 * work_of(lambda: model(**batch)).linear


@pytest.mark.parametrize("name", NO_VECTORS)
def test_an_output_with_no_vector_per_token_packs_too(name):
    check_packs(Encoder(head=NO_VECTORS[name], layers=1), batches(), real=None)


def test_a_question_answering_head_gives_eagers_argmax():
    model, batch = stock("bert", "AutoModelForQuestionAnswering", **ENCODER), batches()[0]
    compiled = check_packs(model, [batch])
    with reading_pad_rows():
        assert torch.equal(*(each(**batch).start_logits.argmax(1) for each in (compiled, model)))


@pytest.mark.parametrize("name", WRITTEN)
def test_what_the_model_writes_at_pad_positions_stays_and_costs_nothing(name):
    model, given = Encoder(head=WRITTEN[name], layers=1), batches()
    assert not lacks_rows(check_packs(model, given)(**given[0]))


ADDED = {
    "a product": lambda x, keep: x * 1e7 + ~keep[..., None] * -1e9,
    "a difference": lambda x, keep: x * 1e7 - (1 - keep[..., None].float()) * 1e9,
    "one number": lambda x, keep: x[..., 0] * 1e7 + torch.where(keep, 0.0, -1e9),
}


@pytest.mark.parametrize("by_the_caller", [False, True])
@pytest.mark.parametrize("name", ADDED)
def test_a_large_value_still_shows_under_an_added_mask(name, by_the_caller):
    eager, batch = Encoder(layers=1, **{} if by_the_caller else {"head": ADDED[name]}), batches()[0]
    got, want = (model := compiled_copy(eager))(**batch), eager(**batch)
    if by_the_caller:
        got, want = (ADDED[name](x, batch["attention_mask"].bool()) for x in (got, want))
    assert_same(got / 1e7, want / 1e7)
    assert ragged_compile.stats(model).packed_calls == 1


class Remembers(Encoder):
    def __init__(self, place):
        super().__init__(layers=1)
        self.place, self.last, self.kept = place, torch.zeros(2, 2, WIDTH), {"last": torch.zeros(2, 2, WIDTH)}
        self.register_buffer("memory", torch.zeros(5, 21, WIDTH))

    def forward(self, input_ids, attention_mask):
        earlier = sum(each.mean((0, 1)) for each in (self.last, self.kept["last"], self.memory))
        x = super().forward(input_ids, attention_mask)
        if self.place == "attribute":
            self.last = x
        elif self.place == "dict":
            self.kept["last"] = x
        else:
            self.memory[: x.shape[0], : x.shape[1]] = x
        scores = (self.token.weight[None, :1] @ x.mT).masked_fill(attention_mask[:, None] == 0, -1e9)
        return scores.softmax(-1) @ x + earlier  # as keys, its pad rows are hidden


@pytest.mark.parametrize("place", ["attribute", "dict"])
def test_what_forward_stores_is_exact(place):
    model = Remembers(place)
    compiled = compiled_copy(model, strict=True)
    run_both(model, compiled, batches(), real=None)
    assert type(compiled.last) is type(compiled.kept["last"]) is torch.Tensor
    assert ragged_compile.stats(compiled).fallbacks == {"all-rows-needed": 3}


def test_so_is_a_buffer_that_it_reads_unmasked():
    model = Remembers("buffer")
    compiled = compiled_copy(model)
    run_both(model, compiled, batches(), real=None)
    assert ragged_compile.stats(compiled).fallbacks == {"all-rows-needed": 3}


def shifted_loss(model, batch):
    losses = F.cross_entropy(model(**batch).logits[:, :-1].mT, batch["input_ids"][:, 1:], reduction="none")
    return (losses * batch["attention_mask"][:, 1:]).sum(1)


def test_the_pad_row_before_a_real_token_predicts_it():
    model, batch = stock("llama", "AutoModelForCausalLM", **DECODER), batches("left")[0]
    compiled = check_packs(model, [batch])
    assert_same(shifted_loss(compiled, batch), shifted_loss(model, batch))
    assert ragged_compile.stats(compiled).packed_tokens == 3 * (real_of(batch).sum() + 2)


def test_under_a_finite_fill_that_row_needs_all_columns_and_waits_for_a_read():
    model, batch = stock("llama", "AutoModelForCausalLM", attn_implementation="eager", **DECODER), batches("left")[0]
    compiled = compiled_copy(model, strict=True)
    assert lacks_rows(compiled(**batch).logits)
    with reading_pad_rows():
        assert_same(shifted_loss(compiled, batch), shifted_loss(model, batch))
