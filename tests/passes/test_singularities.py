"""The wrong values in unneeded rows must not become NaN gradients, raise an error, or show in a zero's sign."""

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from tests.support.checks import assert_same, check_packs, check_trains, compiled_copy, step_of
from tests.support.marks import slow_except
from tests.support.models import Encoder, batches


def model_of(over_pairs):
    """Its loss sums the real rows of a value over pairs of tokens, which can't be packed."""

    def head(x, keep):
        return (over_pairs(x, x * keep[..., None] + 1).sum(-1) * keep).mean()

    return Encoder(head=head, layers=1)


SINGULAR = {
    "a cosine": lambda q, d: q @ d.mT / (q.norm(dim=-1)[:, :, None] * d.norm(dim=-1)[:, None]),
    "shares of a sum": lambda q, d: (a := q.sigmoid() @ d.sigmoid().mT) / a.sum(-1, keepdim=True) @ d,
    "a logarithm": lambda q, d: (q.sigmoid() @ d.sigmoid().mT).log(),
    "a root": lambda q, d: (q.square() @ d.square().mT) ** 0.5,
    "a factor with no gradient": lambda q, d: (a := q @ d.mT) * a.detach().abs().log(),
    "a row of -inf": lambda q, d: (a := q @ d.mT).masked_fill(a == 0, -torch.inf).logsumexp(-1, keepdim=True),
}
REGULAR = {
    "the best match": lambda q, d: (q @ d.mT).amax(-1, keepdim=True),
    "a contrastive loss": lambda q, d: (q @ d.mT / 8).log_softmax(-1) ** 2,
    "a factor for each token": lambda q, d: (a := q @ d.mT) * a.detach().abs().amax(-1, keepdim=True).reciprocal(),
}


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize("name", slow_except(SINGULAR, "a cosine", "shares of a sum", "a factor with no gradient"))
def test_gradients_are_eagers_and_inference_still_packs(name):
    eager, batch = model_of(SINGULAR[name]), batches()[0]
    compiled = compiled_copy(eager)
    torch.testing.assert_close(step_of(compiled, batch), step_of(eager, batch), rtol=1e-3, atol=1e-3)
    assert_same(compiled(**batch), eager(**batch))
    assert ragged_compile.stats(compiled).packed_calls == 1


@pytest.mark.parametrize("name", REGULAR)
def test_a_regular_op_still_packs_in_training(name):
    check_trains(model_of(REGULAR[name]), batches()[2:], 0.5)


def test_a_loss_that_checks_its_range_meets_no_nan():
    def loss(q, d):
        shares = (a := q.sigmoid() @ d.sigmoid().mT) / a.sum(-1, keepdim=True)
        return F.binary_cross_entropy(shares, torch.zeros_like(shares), reduction="none")

    check_packs(model_of(loss), batches()[:1], real=None, strict=True)


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize(
    "phase", [torch.atan2, lambda x, y: (x + 1).copysign(y), lambda x, y: torch.complex(x, y).angle()]
)
@pytest.mark.usefixtures("without_dynamo")
def test_a_masked_value_keeps_the_sign_of_its_zeros(phase):
    def head(x, keep):
        masked = x * keep[..., None]
        return phase(masked[..., :4], masked[..., 4:8]).mean(1)

    eager, batch = Encoder(head=head, layers=1), batches()[0]
    assert_same(compiled_copy(eager)(**batch), eager(**batch))


INVERSES = {
    "a reciprocal": lambda x: 1 / x,
    "a quotient": lambda x: torch.ones(x.shape[-1]) / (-x / 2).mT.mT,
    "a negative power": lambda x: x.tanh() ** -1,
}


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize("name", INVERSES)
@pytest.mark.usefixtures("without_dynamo")
def test_a_division_by_a_masked_value_gives_the_infinity_of_its_sign(name):
    def head(x, keep):
        return INVERSES[name](x * keep[..., None]).clamp(-1, 1).mean(1)

    eager, batch = Encoder(head=head, layers=1), batches()[0]
    assert_same(compiled_copy(eager)(**batch), eager(**batch))


@pytest.mark.usefixtures("without_dynamo")
def test_a_divisor_that_cant_be_a_masked_zero_still_packs():
    def head(x, keep):
        return (1 / (1 + (x * keep[..., None]).exp())).mean(1)

    check_packs(Encoder(head=head, layers=1), batches()[:1], real=None)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="A partial tensor times zero is a plain tensor of +0.")
def test_a_callers_division_by_a_masked_value_gives_the_infinity_of_its_sign():
    eager, batch = Encoder(layers=1), batches()[0]
    got, want = (1 / (each(**batch) * batch["attention_mask"][..., None]) for each in (compiled_copy(eager), eager))
    assert_same(got.clamp(-1, 1), want.clamp(-1, 1))
