"""A layer whose result is wholly overwritten gets a gradient of zeros, as in eager.

An optimiser decays a weight whose gradient is zero, but skips one that has none.
"""

import pytest
import torch

from tests.support.checks import check_trains
from tests.support.models import WIDTH, batches, key_mask, with_forward

OVERWRITES = {
    "assignment": lambda old, new: old.__setitem__(slice(None), new),
    "copy_": lambda old, new: old.copy_(new),
    "zero_": lambda old, new: old.zero_().add_(new),
    "fill_": lambda old, new: old.fill_(1).mul_(new),
    "through a view": lambda old, new: old.transpose(0, 1).copy_(new.transpose(0, 1)),
    "after another write": lambda old, new: old.mul_(2).copy_(new),
}


@pytest.mark.parametrize("name", OVERWRITES)
def test_an_overwritten_layer_gets_a_gradient_of_zeros(name):
    def forward(self, input_ids, attention_mask):
        x = self.hidden(input_ids, key_mask(attention_mask.bool()))
        OVERWRITES[name](y := self.extra(x), x)
        return (y * attention_mask[..., None]).mean()

    check_trains(with_forward(forward, {"extra": torch.nn.Linear(WIDTH, WIDTH)}), batches()[2:], 0.5)
