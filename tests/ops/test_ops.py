"""`ragged::plan`, `ragged::run`, and the oracle that judges the kernels."""

import random

import pytest
import torch

from ragged_compile.kernels.attention.plan import Pattern, Plan
from ragged_compile.ops import attention, indices
from ragged_compile.ops.experts import expert_matmul
from tests.support.plans import CASES, Case, by_oracle, check_kernel, check_nan_stays_in_its_sequence, padding


def random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, width = rng.randint(1, 9), rng.randint(2, 24)
    visible = torch.rand(rows, width) < rng.random()
    keys = visible | (torch.rand(rows, width) < rng.choice([0, 0.2]))
    facts = [rng.choice([keys, torch.rand(rows, width) < 0.5]), keys, visible]
    if rng.random() < 0.5:
        facts += torch.randint(width + 1, (2, rows, width)).sort(0).values.unbind()
    return Case(facts, causal=rng.random() < 0.5, filler=rng.choice([0, 3]))


@pytest.mark.parametrize("case", [*CASES.values(), *map(random_case, range(60))])
def test_plan_and_oracle_equal_dense_attention(case):
    q, k, v = case.operands(kv_heads=4, dtype=torch.float64)
    out, lse = by_oracle(q, k, v, *case.plan(), 0.3)
    allowed = case.allowed()
    queries, keys = allowed.shape
    scores = torch.einsum("qhd,khd->qhk", q[:queries], k[:keys]).mul(0.3).masked_fill(~allowed[:, None], -torch.inf)
    torch.testing.assert_close(out[:queries], torch.einsum("qhk,khd->qhd", scores.softmax(2).nan_to_num(), v[:keys]))
    torch.testing.assert_close(lse[:queries], scores.logsumexp(2))
    assert not out[queries:].any()
    check_kernel("torch", case)
    check_kernel("cpp", case, head_dim=13, value_dim=70)


@pytest.mark.parametrize(
    ("name", "pattern", "offsets"),
    [
        ("full", Pattern.FULL, [0, 70, 71, 201]),
        ("chunks", Pattern.CAUSAL, [0, 8, 16, 20, 28, 29]),
        ("cached", Pattern.CAUSAL, [0, 3, 4, 44, 45]),
        ("cached-window", Pattern.WINDOW, [0, 3, 23, 24]),
        ("window", Pattern.WINDOW, [0, 200, 209]),
    ],
)
def test_the_plan_finds_the_simplest_pattern(name, pattern, offsets):
    plan = Plan.of(*CASES[name].plan())
    assert (plan.pattern, plan.q_offsets) == (pattern, offsets)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("sizes", [dict(head_dim=72, kv_heads=1), dict(head_dim=5, value_dim=12)])
def test_the_torch_kernel_takes_any_type_and_size(dtype, sizes):
    for name in ("many-short", "hidden-keys-causal"):
        check_kernel("torch", CASES[name], dtype, **sizes)


@pytest.mark.parametrize("kernel", ["torch", "cpp"])
def test_nan_stays_in_its_sequence(kernel):
    check_nan_stays_in_its_sequence(kernel, torch.float32)


@pytest.mark.parametrize("case", [padding([5, 0, 3], causal=True), Case(CASES["hidden-keys"].facts)])
def test_opcheck(case):
    torch.library.opcheck(attention.plan, (case.facts, [int(case.causal), case.size, 0], torch.device("cpu")))
    arguments = (*case.operands(), *case.plan(), 0.2, "auto")
    torch.library.opcheck(attention.run, arguments)
    torch.library.opcheck(attention.run_into, (*arguments, torch.zeros_like(arguments[0])))
    torch.library.opcheck(indices.check_index, (torch.arange(4), 4, False))
    torch.library.opcheck(expert_matmul, (torch.randn(5, 4), torch.randn(2, 4, 3), torch.arange(5) % 2))


def test_run_refuses_operands_that_the_plan_is_not_for():
    case = padding([5, 3])
    q, k, v = case.operands()
    with pytest.raises(ValueError, match="for 8 tokens, but q has 7"):
        attention.run(q[1:], k, v, *case.plan(), 0.2, "auto")
    with pytest.raises(ValueError, match="for 8 keys, but k has 7"):
        attention.run(q, k[1:], v[1:], *case.plan(), 0.2, "auto")


@pytest.mark.parametrize("softcap", [0.0, 3.0])
@pytest.mark.parametrize("seed", range(15))
def test_biases_and_soft_caps(seed, softcap):
    case = random_case(seed) if seed else CASES["full"]
    check_kernel("torch", case, scores=case.score_changes(softcap=softcap))
    check_kernel("auto", case, scores=case.score_changes(softcap=softcap), expected="torch" if softcap else "cpp")
