"""A pattern may look through a cast only if that cast loses no more than rounding does anyway."""

import pytest
import torch

import ragged_compile
from tests.support.checks import check_packs, compiled_copy, run_both
from tests.support.models import Encoder, batches


def through(x, dtype):
    return x.to(dtype).float()


def masked(scores, shown):
    return scores.masked_fill(~shown, -torch.inf)


ATTENTIONS = {
    "weights in float8": lambda q, k, v, m: through(masked(q @ k.mT, m).softmax(-1), torch.float8_e5m2) @ v,
    "weights in bfloat16": lambda q, k, v, m: masked(q @ k.mT, m).softmax(-1, dtype=torch.bfloat16).float() @ v,
    "scores in bfloat16": lambda q, k, v, m: masked(through(q @ k.mT * 8, torch.bfloat16), m).softmax(-1) @ v,
    "values that are wider": lambda q, k, v, m: (
        masked((q.half() @ k.half().mT).float(), m).softmax(-1) @ (v + 1e3) - 1e3
    ),
    "a factor past half's range": lambda q, k, v, m: (
        masked((q.half() @ k.half().mT).float() * torch.full((1, 4, 1, 1), 2e5) / 2e5, m).softmax(-1).half() @ v.half()
    ).float(),
    "a whole divisor": lambda q, k, v, m: masked(q @ k.mT / torch.full((), 1.9, dtype=torch.long), m).softmax(-1) @ v,
    "a coarse scale": lambda q, k, v, m: masked(q @ k.mT * torch.full((), 3.01).bfloat16(), m).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_keeps_what_a_cast_does(name):
    model = compiled_copy(eager := Encoder(attend=ATTENTIONS[name], layers=1))
    run_both(eager, model, batches()[:1], tolerance=1e-3 if "wider" in name or "half" in name else 1e-4)
    assert ragged_compile.stats(model).saved_work > 0.3


def test_attention_in_a_wider_type_is_still_a_ragged_op():
    def attend(q, k, v, shown):
        return masked(q @ k.mT, shown).softmax(-1, dtype=torch.float64).float() @ v

    check_packs(Encoder(attend=attend, layers=1), batches()[:1])
