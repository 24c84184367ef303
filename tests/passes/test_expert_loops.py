"""Experts that a Python loop feeds by indexing get only the needed tokens."""

import pytest
import torch
from torch import nn

from tests.support.checks import check_packs, check_padded, check_trains
from tests.support.marks import slow_except
from tests.support.models import WIDTH, batches, key_mask, labelled, token_loss, with_forward


def by_assignment(y, x, weights, chosen, expert):
    at, slot = torch.where(chosen)
    y[at] += weights[at, slot, None] * expert(x[at])


def by_index_add(y, x, weights, chosen, expert):
    slot, at = chosen.t().nonzero(as_tuple=True)
    y.index_add_(0, at, expert(x[None, at].reshape(-1, WIDTH)) * weights[at, slot].unsqueeze(-1))


def by_mask(y, x, weights, chosen, expert):
    first = chosen[:, 0]
    y[first] = expert(x[first]) * weights[first, :1]


def by_index_select(y, x, weights, chosen, expert):
    at = chosen.any(-1).nonzero().squeeze(-1)
    y.index_add_(0, at, expert(x.index_select(0, at)))


def with_experts(send):
    def forward(self, input_ids, attention_mask, labels=None):
        hidden = self.first(self.token(input_ids), key_mask(attention_mask.bool()))
        x = hidden.flatten(0, 1)
        (weights, chosen), y = self.gate(x).softmax(-1).topk(2), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            send(y, x, weights, chosen == number, expert)
        hidden = hidden + y.view_as(hidden)
        return hidden if labels is None else token_loss(self.head(hidden), labels)

    experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    return with_forward(forward, {"gate": nn.Linear(WIDTH, 3), "experts": experts})


@pytest.mark.parametrize("send", slow_except([by_assignment, by_index_add, by_mask, by_index_select], by_assignment))
def test_experts_get_only_real_tokens(send):
    check_packs(with_experts(send), batches("left")[1:], share=0.5)


@pytest.mark.parametrize("send", slow_except([by_assignment, by_index_add], by_index_add))
def test_they_train(send):
    check_trains(with_experts(send), [labelled(batches()[2])], 0.5)


def centred(y, x, weights, chosen, expert):
    at, _ = torch.where(chosen)
    y[at] += expert(x[at] - x[at].sum(0))


def scaled_by_load(y, x, weights, chosen, expert):
    at, _ = torch.where(chosen)
    y[at] += expert(x[at]) / (at.shape[0] + 1)


def ranked(y, x, weights, chosen, expert):
    at, _ = torch.where(chosen)
    y[at] += expert(x[at]) * torch.ones_like(at).cumsum(0)[:, None]


def sent_to_a_neighbour(y, x, weights, chosen, expert):
    at, _ = torch.where(chosen)
    y[at - 1] += expert(x[at])


@pytest.mark.parametrize("send", slow_except([centred, scaled_by_load, ranked, sent_to_a_neighbour], scaled_by_load))
def test_an_expert_whose_tokens_meet_needs_them_all(send):
    check_padded(with_experts(send), batches()[:1], "all-rows-needed")
