"""Attention that no ragged kernel computes runs padded, between packed layers."""

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from tests.support.checks import assert_same, check_padded, compiled_copy, real_of, run_both, step_of, work_of
from tests.support.marks import slow_except
from tests.support.models import Encoder, batches, causal, labelled, token_loss, with_forward

BEFORE, AFTER = (torch.nn.Parameter(torch.randn(4, 4)) for _ in range(2))


def by_convolutions(q, k, v, mask):
    scores = F.conv2d(q @ k.mT, BEFORE[..., None, None]).masked_fill(~mask, -torch.inf)
    return F.conv2d(scores.softmax(-1), AFTER[..., None, None]) @ v


def by_einsum(q, k, v, mask):
    scores = torch.einsum("bhij,hg->bgij", q @ k.mT, BEFORE) + ~mask * -1e9
    return torch.einsum("bhij,hg->bgij", scores.softmax(-1), AFTER) @ v


def by_distance(q, k, v, mask):
    scores = -(q[:, :, :, None] - k[:, :, None]).abs().sum(-1)
    return (scores.masked_fill(~mask, -1e4).flatten(0, 1).softmax(-1) @ v.flatten(0, 1)).view_as(q)


def masked_by_product(q, k, v, mask):
    return ((q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) * mask) @ v


def without_nans(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num(0) @ v


@pytest.mark.parametrize(
    "attend", slow_except([by_convolutions, by_einsum, by_distance, masked_by_product, without_nans], by_convolutions)
)
def test_the_layers_around_it_pack(attend):
    eager, given = Encoder(attend=attend), batches("left")[1:]
    model = compiled_copy(eager)
    run_both(eager, model, given)
    assert work_of(lambda: model(**given[-1])).linear <= 0.41 * work_of(lambda: eager(**given[-1])).linear
    assert "on padded scores" in str(ragged_compile.explain(model, **given[-1]))


def test_it_trains():
    def forward(self, input_ids, attention_mask, labels):
        return token_loss(self.head(self.hidden(input_ids, causal(attention_mask.bool()))), labels)

    eager, batch = with_forward(forward, attend=by_einsum), labelled(batches()[2])
    model = compiled_copy(eager)
    torch.testing.assert_close(step_of(model, batch), step_of(eager, batch), rtol=1e-3, atol=1e-4)
    assert ragged_compile.stats(model).saved_work > 0.5


def test_a_hidden_key_that_still_gets_weight_sends_the_call_back():
    def attend(q, k, v, mask):
        scores = (q @ k.mT).sin() - 1e36 * (q[..., :1] > 0)  # as low as the fill, for some queries
        return scores.masked_fill(~mask, -1e35).softmax(-1) @ v

    with pytest.warns(match="gives weight to a hidden key"):
        check_padded(Encoder(attend=attend, layers=1), batches()[:1], "hidden-row")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize("after", [lambda w: w + 0.1, lambda w: w.roll(1, -1), lambda w: w.mT, lambda w: w.flip(0)])
def test_weights_that_reach_hidden_keys_after_the_softmax_keep_their_values(after):
    def attend(q, k, v, mask):
        return after((q @ k.mT).sin().masked_fill(~mask, -1e9).softmax(-1)) @ v

    eager, batch = Encoder(attend=attend), batches()[0]
    assert_same(compiled_copy(eager)(**batch), eager(**batch), real_of(batch))


def heads_first(q, k, v, mask):
    rows, heads, length, _ = q.shape
    scores = (q @ k.mT).transpose(0, 1).flatten(0, 1).masked_fill(~mask[:, 0].repeat(heads, 1, 1), -1e9)
    return scores.softmax(-1).view(heads, rows, length, length).transpose(0, 1) @ v


def singular_at_zero(q, k, v, mask):
    return (q @ k.mT / k.norm(dim=-1)[:, :, None] + ~mask * -1e9).softmax(-1) @ v


def cut_and_padded(q, k, v, mask):
    length = q.shape[2]
    flat = F.pad(F.pad(q @ k.mT, (0, 1), value=1.0).flatten(2)[..., : length * length], (0, length))
    return (flat[..., length:].unflatten(2, (length, length)) + ~mask * -1e9).softmax(-1) @ v


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize("attend", slow_except([heads_first, singular_at_zero, cut_and_padded], singular_at_zero))
def test_near_misses_keep_eagers_values(attend):
    eager, batch = Encoder(attend=attend), batches()[2]
    assert_same(compiled_copy(eager)(**batch), eager(**batch), real_of(batch))
