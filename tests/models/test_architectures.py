"""Mixtures of experts, users' own ops, graph breaks, and a fixed sample of the coverage sweep."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from benchmarks.coverage.families import measure
from ragged_compile.ops.experts import expert_matmul
from tests.support.checks import check_packs, check_padded, compiled_copy, run_both
from tests.support.marks import slow_except
from tests.support.models import ENCODER, WIDTH, Encoder, batches, stock

EXPERTS = 4


class Experts(nn.Module):
    def __init__(self, capacity=None):
        super().__init__()
        self.router, self.capacity = nn.Linear(WIDTH, EXPERTS), capacity
        self.weights = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH, dtype=torch.bfloat16) / 8)

    def forward(self, x, keep):
        tokens = x.flatten(0, 1)
        gates, chosen = self.router(tokens).softmax(-1).topk(2)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        rows = F.grouped_mm(tokens[order // 2].bfloat16(), self.weights, offs=ends).float().relu()
        rows = rows * gates.flatten()[order, None]
        if self.capacity:
            place = torch.arange(len(experts)) - F.pad(ends, (1, 0))[experts]
            rows = rows * (place < self.capacity)[:, None]
        return x + rows[order.argsort()].view(*x.shape[:2], 2, -1).sum(2)


def test_routers_and_experts_see_only_real_tokens(rewrites):
    check_packs(Encoder(head=Experts(), layers=1), batches(), tolerance=2e-2, strict=True)
    assert expert_matmul in {node.target for node in rewrites[0][0].packed}


def test_padding_competes_for_a_capacity_limit():
    check_padded(Encoder(head=Experts(capacity=9), layers=1), batches(), "all-rows-needed")


def gate_op(name):
    @torch.library.custom_op(f"ragged_tests::{name}", mutates_args=())
    def gate(x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (x * y.sigmoid()) @ weight, x.sum(-1, keepdim=True)

    gate.register_fake(lambda x, y, weight: (torch.empty_like(x), x.new_empty(*x.shape[:-1], 1)))
    return gate


def test_a_custom_op_packs_once_it_is_declared():
    gate, weight = gate_op("gate"), torch.randn(WIDTH, WIDTH) / 8
    model = Encoder(head=lambda x, keep: torch.add(*gate(x, x.cos(), weight)))
    check_padded(model, batches(), "all-rows-needed")
    assert "unless ragged_compile.per_token declares" in str(ragged_compile.explain(model, **batches()[2]))
    assert ragged_compile.per_token(gate, arguments=["x", "y"]) is gate
    try:
        check_packs(model, batches(), strict=True)
    finally:
        del ragged_compile.passes.rules.RULES[torch.ops.ragged_tests.gate.default]


def test_per_token_refuses_what_it_cannot_declare():
    with pytest.raises(TypeError, match=r"torch\.library op"):
        ragged_compile.per_token(lambda x: x)
    with pytest.raises(ValueError, match="must name tensors of ragged_tests::other: x, y, weight"):
        ragged_compile.per_token(gate_op("other"), arguments=["z"])
    with pytest.raises(ValueError, match="writes to an argument"):
        ragged_compile.per_token(torch.ops.aten.add_.Tensor)


def with_a_message(x, keep):
    print("a message")
    warnings.warn("a warning", stacklevel=1)
    return x


@pytest.mark.filterwarnings("ignore:a warning")
@pytest.mark.parametrize(
    "between",
    [lambda x, keep: x + keep.sum().item() / 100, lambda x, keep: x + keep.nonzero().float().mean(), with_a_message],
    ids=["item", "nonzero", "messages"],
)
def test_compile_avoids_the_breaks_that_settings_can(between):
    compiled = check_packs(Encoder(between=between), batches(), strict=True)
    assert ragged_compile.stats(compiled).graphs == 1


def test_boolean_indexing_reads_the_marked_rows():
    check_packs(Encoder(head=lambda x, keep: x[keep].sum(0)), batches(), real=None, strict=True)


@pytest.mark.parametrize(
    "family",
    slow_except(
        [
            "mpnet",
            "t5",
            "deberta-v2",
            "modernbert",
            "gemma2",
            "gpt_oss",
            "mixtral",
            "bloom",
            "openai-gpt",  # The pad row before a real token sees only keys that a finite fill hides.
            "siglip2_vision_model",
            "wav2vec2",
            "detr",  # its sizes are products that torch rewrites as it learns equalities
        ],
        *("t5", "deberta-v2", "mixtral", "bloom", "wav2vec2"),
    ),
)
@pytest.mark.thorough
def test_a_sample_of_the_coverage_sweep(family):
    result = measure(family)
    assert result.verdict == "packs", result


@pytest.mark.parametrize("settings", [{}, {"share_att_key": True, "position_buckets": 8}])
def test_deberta_reads_its_position_tables_without_repeating_them(settings):
    eager = stock("deberta-v2", **ENCODER, relative_attention=True, pos_att_type=["p2c", "c2p"], **settings)
    model = compiled_copy(eager, strict=True)
    run_both(eager, model, batches())
    with torch.profiler.profile() as profile:
        model(**batches()[2])
    assert [event.name for event in profile.events()].count("ragged::linear_by_head") == 2 * len(eager.encoder.layer)


def test_a_graph_with_no_attention_may_use_anything():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            input_ids = torch.vmap(torch.abs)(input_ids)
            torch._dynamo.graph_break()
            return super().forward(input_ids, attention_mask)

    check_packs(Model(), batches(), strict=True)
