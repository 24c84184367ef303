"""Rows that a mask has zeroed are skipped only where neither a value nor a gradient can tell."""

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from tests.support.checks import assert_same, compiled_copy
from tests.support.models import WIDTH, Encoder, batches

pytestmark = pytest.mark.filterwarnings("ignore:.*pad-rows-read")
TABLE = torch.randn(WIDTH, WIDTH) / 6
AFTER = {
    "a linear layer": lambda x: F.linear(x, TABLE),
    "a scale and an activation": lambda x: F.linear((x * 2).tanh(), TABLE),
    "a convolution": lambda x: F.conv1d(x.mT, TABLE[..., None].expand(-1, -1, 3), padding=1).mT,
}


@pytest.mark.parametrize("name", AFTER)
def test_a_zeroed_output_gets_its_gradient_in_the_pad_rows_too(name):
    def head(x, keep):
        return (zeroed := x * keep[..., None]), AFTER[name](zeroed).sum(1)

    def gradient(model):
        zeroed, total = model(**batch)
        return torch.autograd.grad(total.square().sum(), zeroed)

    model, batch = compiled_copy(eager := Encoder(head=head, layers=1)), batches()[0]
    with torch.enable_grad():
        assert_same(gradient(model), gradient(eager), tolerance=1e-3)
    assert ragged_compile.stats(model).plans


FACTORS = {
    "a logarithm": lambda keep: (keep * 2.0).log(),
    "a reciprocal": lambda keep: 1 / keep.float(),
    "a table of positions": lambda keep: (keep.shape[1] - 1.0 - torch.arange(keep.shape[1])).log()[None],
    "a fill": lambda keep: torch.where(keep, 1.0, torch.inf),
}


@pytest.mark.parametrize("name", FACTORS)
def test_zero_times_infinity_stays_nan(name):
    eager = Encoder(head=lambda x, keep: (x * keep[..., None] * FACTORS[name](keep)[..., None]).sum(1), layers=1)
    model, batch = compiled_copy(eager), batches()[0]
    assert_same(model(**batch), want := eager(**batch))
    assert want.isnan().any() and ragged_compile.stats(model).plans
