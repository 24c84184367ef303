"""Masks and scores that only look like the usual ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from tests.support.checks import assert_same, check_packs, compiled_copy, run_both
from tests.support.models import WIDTH, Encoder, Layer, additive, batches, causal, keep_of, key_mask

sdpa = F.scaled_dot_product_attention


def assigned(keep):
    keep = keep.clone()
    keep[:, 1] = False
    return keep


def assigned_before_a_break(keep):
    keep = assigned(keep)
    torch._dynamo.graph_break()
    return keep


HIDE_A_COLUMN = {
    "assignment": assigned,
    "index_fill": lambda keep: keep.index_fill(1, torch.tensor([1]), False),
    "product": lambda keep: keep.long() * (torch.arange(keep.shape[1]) != 1) > 0,
    "cat": lambda keep: torch.cat([keep[:, :1], keep.new_zeros(len(keep), 1), keep[:, 2:]], 1),
}


@pytest.mark.parametrize("name", HIDE_A_COLUMN)
def test_a_key_hidden_by_position_is_no_padding(name):
    check_packs(Encoder(lambda keep: key_mask(HIDE_A_COLUMN[name](keep))), batches())


def test_a_key_that_was_hidden_before_a_graph_break_gets_its_row_when_that_is_read():
    model = Encoder(lambda keep: key_mask(assigned_before_a_break(keep)))
    run_both(model, compiled_copy(model), batches(), real=None)


def scores(q, k, mask, fill=-1e9):
    return q @ k.mT * 0.3 + additive(mask, fill)


def less_maximum(x):
    return x - x.max(-1, keepdim=True).values


def with_sink(x):
    return torch.cat([x, torch.ones(1, 4, 1, 1).expand(*x.shape[:3], 1)], -1).softmax(-1)[..., :-1]


def grouped_in_three_axes(q, k, v, mask):
    mixed = sdpa(q.flatten(0, 1), k[:, 0], v[:, 0], mask[:, 0].repeat_interleave(4, 0), enable_gqa=True)
    return mixed.unflatten(0, (-1, 4))


def top_keys(q, k, v, mask):
    weight = scores(q, k, mask).sum((1, 2), keepdim=True)
    return sdpa(q, k, v, weight >= weight.topk(2).values[..., -1:])


NOT_PLAIN_ATTENTION = {
    "maximum, then a sink": lambda q, k, v, mask: with_sink(less_maximum(scores(q, k, mask))) @ v,
    "maximum, then a cap": lambda q, k, v, mask: (less_maximum(q @ k.mT).tanh() + additive(mask, -1e9)).softmax(-1) @ v,
    "floor, then a scale": lambda q, k, v, mask: (scores(q, k, mask).clamp(min=-1e4) * 1e-4).softmax(-1) @ v,
    "max, then a scale": lambda q, k, v, mask: (scores(q, k, mask).max(torch.tensor(-1e4)) / 1e4).softmax(-1) @ v,
    "a bias undoes the fill": lambda q, k, v, mask: sdpa(q, k, v, additive(mask, -1e4) + 1e4 * torch.eye(q.shape[2])),
    "grouped heads in three axes": grouped_in_three_axes,
    "keys chosen by their scores": top_keys,
}


@pytest.mark.filterwarnings("ignore:.*(no-attention|unsupported-attention|hidden-row)")
@pytest.mark.parametrize("name", NOT_PLAIN_ATTENTION)
def test_scores_that_only_look_usual_keep_eagers_values(name):
    model = Encoder(attend=NOT_PLAIN_ATTENTION[name], layers=1)
    compiled = compiled_copy(model)
    run_both(model, compiled, batches(), tolerance=2e-3)
    stats = ragged_compile.stats(compiled)
    assert stats.packed_calls or stats.fallbacks


class Prefixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Layer(), Layer()

    def forward(self, x, keep):
        return self.second(self.first(x, causal(keep)), causal(keep))


@pytest.mark.parametrize("column", [5, 32])
def test_a_nan_stays_in_its_sequence_where_prefixes_are_shared(column):
    x = torch.cat([torch.randn(1, 30, WIDTH).expand(3, -1, -1), torch.randn(3, 10, WIDTH)], 1)
    model, keep = Prefixed(), keep_of([40, 33, 35])
    compiled = compiled_copy(model)
    compiled(x, keep)
    assert ragged_compile.stats(compiled).packed_tokens == keep.sum() - 2 * 30
    x[0, column, 0] = torch.nan
    assert_same(compiled(x, keep)[1:], model(x, keep)[1:], keep[1:])
    assert ragged_compile.stats(compiled).packed_calls == 2


def test_a_write_through_an_idle_dropout_reaches_its_operand():
    def between(x, keep):
        F.dropout(x, 0.1, training=False)[..., 0] = 1
        return x

    check_packs(Encoder(between=between), batches()[:1], share=1)


@pytest.mark.filterwarnings("ignore:.*hidden-row")
@pytest.mark.parametrize("side", ["right", "left"])
def test_random_numbers_are_eagers_whether_or_not_the_call_packs(side):
    def mask(keep):
        return additive(causal(keep), -1e9) + torch.rand(()) * 0

    model = Encoder(mask, head=lambda x, keep: x[:, 0] + torch.randn(WIDTH))
    compiled, batch, results = compiled_copy(model), batches(side)[0], []
    for each in (compiled, model):
        torch.manual_seed(1)
        results.append((each(**batch), torch.rand(3)))
    assert_same(*results)
    assert ragged_compile.stats(compiled).packed_calls == (side == "right")


def test_a_write_to_as_many_columns_as_a_tensor_says():
    class Resizing(Encoder):
        def forward(self, input_ids, attention_mask):
            x, count = self.token(input_ids), attention_mask[1].sum().item()
            torch._check(count > 0), torch._check(count <= x.shape[1])
            table = torch.zeros(x.shape[1], WIDTH)
            table[:count] = self.position.weight[0].expand(count, -1)
            return self.layers[0](x + table, key_mask(attention_mask.bool()))

    check_packs(Resizing(), batches())
