"""Experts that are spelled as a copy of one expert's weights for each token."""

import pytest
import torch
from torch import nn

import ragged_compile
from ragged_compile.ops.experts import expert_matmul
from tests.support.checks import check_packs, check_trains, compiled_copy, run_both
from tests.support.models import DECODER, WIDTH, Encoder, batches, stock

FORMS = {
    "rows first": lambda x, weights, ids: torch.bmm(x[:, None], weights[ids]).squeeze(1),
    "weights first": lambda x, weights, ids: torch.bmm(weights[ids], x[..., None]).squeeze(-1),
    "negative ids": lambda x, weights, ids: torch.bmm(x.unsqueeze(1), weights[ids - 4])[:, 0],
    "index_select": lambda x, weights, ids: x[:, None].bmm(weights.index_select(0, ids))[:, 0],
}


class Routed(Encoder):
    def __init__(self, form):
        super().__init__(layers=1)
        self.form, self.router, self.experts = form, nn.Linear(WIDTH, 4), nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 6)

    def forward(self, input_ids, attention_mask):
        x = super().forward(input_ids, attention_mask)
        rows = x.flatten(0, 1)
        return self.form(rows, self.experts, self.router(rows).argmax(1)).view_as(x) * attention_mask[..., None]


def products(rewrites):
    graph = rewrites[-1][0].analysis.module.graph
    return len(graph.find_nodes(op="call_function", target=expert_matmul))


@pytest.mark.parametrize("form", FORMS)
def test_no_weights_are_copied(rewrites, form):
    check_packs(Routed(FORMS[form]), batches(), share=0.8)
    assert products(rewrites) == 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.bfloat16])
def test_a_cast_that_rounds_the_picked_weights_is_kept(dtype):
    eager = Routed(lambda x, weights, ids: torch.bmm(x[:, None], weights[ids].to(dtype).float())[:, 0])
    eager.experts.mul_(20)
    run_both(eager, model := compiled_copy(eager), batches()[:1], tolerance=1e-3)
    assert ragged_compile.stats(model).packed_calls == 1


def test_they_train(rewrites):
    check_trains(Routed(FORMS["weights first"]), batches(), 0.8, lambda out: out.square().mean())
    assert products(rewrites) == 1


def test_the_batched_form_of_transformers(rewrites):
    model = stock("mixtral", **DECODER | dict(num_hidden_layers=1, use_cache=False), num_local_experts=4)
    model.config._experts_implementation = "batched_mm"
    compiled = compiled_copy(model)
    run_both(model, compiled, batches())
    assert products(rewrites) == 2 and ragged_compile.stats(compiled).packed_calls == 3
