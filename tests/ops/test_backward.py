"""The backward of the ops, on each kernel, and attention's dropout."""

import pytest
import torch

import ragged_compile
from ragged_compile.core.remarks import UnavailableError
from ragged_compile.kernels.attention import dispatch, dropout
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.ops import attention, layout, unpack
from ragged_compile.ops.experts import expert_matmul
from tests.support import plans
from tests.support.models import keep_of

SEED = plans.seeds()
FEW = ["hidden-keys-causal", "cross", "cached-window", "nothing"]


@pytest.mark.parametrize("case", plans.CASES)
@pytest.mark.parametrize("kernel", ["torch", "cpp"])
def test_gradients_equal_dense_attentions(kernel, case):
    plans.check_backward(kernel, plans.CASES[case], head_dim=20, value_dim=40)
    plans.check_backward(kernel, plans.CASES[case], scores={"dropout": 0.3, "seed": SEED, "sinks": torch.randn(4)})


@pytest.mark.parametrize("case", FEW)
def test_triton_gradients(case):
    pytest.importorskip("triton")
    plans.check_backward("triton", plans.CASES[case], torch.float16, head_dim=20, value_dim=24, heads=2, kv_heads=1)


@pytest.mark.parametrize("case", FEW[:3])
@pytest.mark.parametrize("kernel", ["torch", "triton"])
def test_learned_bias_soft_cap_and_dropout(kernel, case):
    scores = plans.CASES[case].score_changes(heads=2) | {"dropout": 0.7, "seed": SEED}
    plans.check_backward(kernel, plans.CASES[case], scores=scores, heads=2, kv_heads=1)


@pytest.mark.parametrize("case", [*plans.SEGMENT_CASES, "window", "cached-window"])
def test_flash_gradients(gpu, case):
    plans.check_backward("flash", plans.CASES[case], torch.float16, head_dim=20)


def test_auto_passes_over_flashinfer_when_training(flashinfer):
    case = plans.CASES["causal"]
    operands, plan = case.operands(dtype=torch.float16), case.plan()
    attention.run(*operands, *plan, 0.1, "auto", trains=True)
    (chosen,) = Plan.of(*plan).choices.values()
    assert chosen.kernel.name == "flash" and chosen.passed_over["flashinfer-fa3"] == "it has no backward"
    with pytest.raises(UnavailableError, match="no backward"):
        attention.run(*operands, *plan, 0.1, "flashinfer", trains=True)


def test_a_wrong_backward_is_caught_on_first_use(monkeypatch):
    monkeypatch.setattr(dispatch.KERNELS["cpp"], "backward", lambda call, gradients: gradients.v.fill_(1))
    case = plans.CASES["causal"]
    with torch.enable_grad():
        q, k, v = (x.requires_grad_() for x in case.operands())
        with pytest.warns(ragged_compile.FallbackWarning, match="cpp kernel disagrees"):
            (actual,) = torch.autograd.grad(attention.run(q, k, v, *case.plan(), 0.2, "auto")[0].square().sum(), v)
        (expected,) = torch.autograd.grad(plans.dense_attention(case, q, k, v, 0.2).square().sum(), v)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def _gradcheck(function, *inputs):
    with torch.enable_grad():
        assert torch.autograd.gradcheck(function, [x.double().requires_grad_() for x in inputs])


def test_gradcheck_of_run():
    case = plans.padding([3, 1, 2], causal=True)
    plan, scores = case.plan(), case.score_changes(heads=2) | {"dropout": 0.25, "seed": SEED}

    def run(q, k, v, bias, sinks):
        return attention.run(q, k, v, *plan, 0.5, "torch", **scores | {"bias": bias, "sinks": sinks})

    inputs = *case.operands(2, 1, 2), torch.randn(1, 2, 3, 3), torch.randn(2)
    _gradcheck(run, *inputs)
    with torch.enable_grad():
        assert torch.autograd.gradgradcheck(run, [x.double().requires_grad_() for x in inputs], fast_mode=True)


def test_gradcheck_of_pack_unpack_and_experts():
    places = torch.cat([keep_of([3, 1]).nonzero(), torch.zeros(2, 2, dtype=torch.long)])  # two filler rows
    rows, where = layout.Rows(2, 3, 4, places), ((0, 1), (2, 1))
    _gradcheck(lambda x: layout.pack(x, rows, where), torch.randn(2, 2, 3))
    _gradcheck(lambda x: unpack.unpack(x, rows, places[1:2], where, [2, 2, 3], [0, 2, 1]), torch.randn(6, 2))
    experts = torch.tensor([2, 0, 3, 0])
    _gradcheck(lambda x, weights: expert_matmul(x, weights, experts), torch.randn(4, 2), torch.randn(3, 2, 3))


def test_opcheck_with_gradients():
    case = plans.padding([3, 1, 2])
    with torch.enable_grad():
        operands = [x.requires_grad_() for x in case.operands()]
        assert set(torch.library.opcheck(attention.run, (*operands, *case.plan(), 0.2, "auto")).values()) == {"SUCCESS"}


def test_dropout_keeps_the_right_share_independently():
    first, second = (dropout.kept(plans.seeds(step), 0.3, 4, range(200), range(200)).float() for step in (0, 1))
    assert abs(first.mean() - 0.7) < 0.005
    assert all((first.mean(others) - 0.7).abs().max() < 0.07 for others in ((0, 1), (0, 2), (1, 2)))
    for other in (second, *(first.roll(1, dim) for dim in range(3)), first.mT):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.015
