"""An autocast region inside `forward` changes the same types as in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.checks import check_packs
from tests.support.models import DECODER, ENCODER, Encoder, batches, stock


def bf16(**flags):
    return torch.autocast("cpu", torch.bfloat16, **flags)


class InRegion(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        with bf16():
            return self.model(**batch).last_hidden_state


@pytest.mark.parametrize(
    "family, sizes, compiler", [("bert", ENCODER, "inductor"), ("llama", DECODER, "eager")], ids=["bert", "llama"]
)
def test_around_a_stock_model(family, sizes, compiler):
    model = InRegion(stock(family, **sizes | dict(num_hidden_layers=1)))
    check_packs(model, batches()[:1], tolerance=0.1, compiler=compiler)


def float_after(x, keep):
    with bf16():
        y = F.linear(x, torch.ones(3, 32) / 32)
    return y, y.float()


def switched_off_inside(x, keep):
    with bf16():
        with bf16(enabled=False):
            y = x @ torch.ones(32, 32) / 32
        return y, y @ torch.ones(32, 3) / 32


@pytest.mark.parametrize("head", [float_after, switched_off_inside, bf16()(lambda x, keep: x @ torch.eye(32))])
def test_around_a_head(head):
    check_packs(Encoder(head=head, layers=1), batches()[:1], tolerance=0.05, share=0.7)


def test_around_attention_alone():
    def attend(q, k, v, mask):
        with bf16():
            return F.scaled_dot_product_attention(q, k, v, mask).float()

    check_packs(Encoder(attend=attend), batches(), tolerance=0.05)
