"""Attention pooling reads only the rows that its mask shows, however it is spelled."""

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from tests.support.checks import assert_same, check_packs, check_padded, check_trains, compiled_copy
from tests.support.models import WIDTH, Encoder, batch_of, batches, keep_of

QUERY = torch.linspace(-1, 1, WIDTH)[None]


def scores_of(x):
    return F.linear(x.tanh(), QUERY)


def weights_of(x, keep, fill=-torch.inf):
    return scores_of(x).squeeze(-1).masked_fill(~keep, fill).softmax(-1)


POOLINGS = {
    "a product and a sum": lambda x, keep: (scores_of(x).masked_fill(~keep[..., None], -1e9).softmax(1) * x).sum(1),
    "bmm": lambda x, keep: torch.bmm(weights_of(x, keep).unsqueeze(1), x).squeeze(1),
    "values first": lambda x, keep: x.mT @ weights_of(x, keep, -1e4)[..., None],
    "channels first": lambda x, keep: (x.mT * weights_of(x, keep)[:, None]).sum(2, keepdim=True),
    "einsum": lambda x, keep: torch.einsum("bs,bsd->bd", weights_of(x, keep), x),
    "an added mask": lambda x, keep: (x * ((x @ QUERY[0]) / 3 + ~keep * -1e9).softmax(1)[..., None]).sum(-2),
    "where": lambda x, keep: torch.where(keep[..., None], scores_of(x), -1e30).softmax(1).mT @ x,
}
LOOKALIKES = {
    "over the batch": lambda x, keep: (scores_of(x).masked_fill(~keep[..., None], -1e9).softmax(0) * x).sum(1),
    "no mask": lambda x, keep: (scores_of(x).softmax(1) * x).sum(1),
    "a soft mask": lambda x, keep: (weights_of(x, keep, -3.0)[..., None] * x).sum(1),
    "smoothed": lambda x, keep: ((weights_of(x, keep) + 0.1)[..., None] * x).sum(1),
    "reversed": lambda x, keep: (weights_of(x, keep).flip(1)[..., None] * x).sum(1),
}


@pytest.mark.parametrize("name", POOLINGS)
@pytest.mark.usefixtures("without_dynamo")
def test_it_packs(name):
    check_packs(Encoder(head=POOLINGS[name], layers=1), batches("left"), real=None, strict=True)


def test_it_trains():
    check_trains(Encoder(head=POOLINGS["bmm"], layers=1), batches(), 0.45, lambda out: out.square().sum())


def test_its_weights_may_be_returned():
    def head(x, keep):
        return (weights := weights_of(x, keep)), (weights[..., None] * x).sum(1)

    check_packs(Encoder(head=head, layers=1), batches(), real=None, strict=True)


def test_it_is_enough_to_pack_a_model_with_no_other_attention():
    def pool(instances, keep):
        return POOLINGS["bmm"](project(instances).relu(), keep)

    project, compiled, keep = torch.nn.Linear(8, WIDTH), compiled_copy(pool), keep_of([9, 2, 4])
    assert_same(compiled(instances := torch.randn(3, 9, 8), keep), pool(instances, keep))
    assert ragged_compile.stats(compiled).saved_work == pytest.approx(1 - 15 / 27)


def test_an_empty_sequence_averages_its_pad_rows():
    eager, batch = Encoder(head=POOLINGS["where"], layers=1), batch_of(keep_of([5, 0, 2]))
    with pytest.warns(match="gives weight to a hidden key"):
        assert_same(compiled_copy(eager)(**batch), eager(**batch))


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.usefixtures("without_dynamo")
def test_a_pooling_that_reads_pad_rows_stays_padded(name):
    check_padded(Encoder(head=LOOKALIKES[name], layers=1), batches(), "all-rows-needed")


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min])
def test_scores_as_low_as_the_fill_give_the_pad_rows_weight(fill):
    def head(x, keep):
        scores = scores_of(x).squeeze(-1).masked_fill(x[:, :1, 0] < 99, fill)
        return (scores.masked_fill(~keep, fill).softmax(1)[..., None] * x).sum(1)

    eager, batch = Encoder(head=head, layers=1), batches()[0]
    with pytest.warns(match="large-scores|hidden-row"):
        assert_same(compiled_copy(eager)(**batch), eager(**batch))


@torch.enable_grad()
def test_scores_that_are_returned_keep_their_gradient():
    def head(x, keep):
        scores = scores_of(x).squeeze(-1) / 2
        return (scores.masked_fill(~keep, -1e9).softmax(1)[..., None] * x).sum(1).square().sum(), scores

    model, batch = compiled_copy(eager := Encoder(head=head, layers=1)), batches()[0]
    assert_same(*(torch.autograd.grad(*each(**batch)) for each in (model, eager)))
    assert ragged_compile.stats(model).packed_calls == 1
