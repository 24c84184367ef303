"""What partial tensors keep alive. The garbage collector is off, so a cycle counts as a leak."""

import gc
import itertools

import pytest
import torch
import torch.nn.functional as F

from ragged_compile import stats
from tests.support.checks import compiled_copy, lacks_rows
from tests.support.decode_loops import steps_of
from tests.support.marks import slow_except
from tests.support.models import DECODER, Encoder, batch_of, keep_of, stock
from tests.support.partials import bytes_of_tensors

STEPS = pytest.mark.parametrize("steps", slow_except([40, 1000], 40))


def batch(side="right"):
    return batch_of(keep_of([40, 5, 17, 9], side=side))


def growth(loop, steps):
    """In bytes, over that many steps of a loop that is warm."""
    for _ in itertools.islice(loop, 5):
        pass
    gc.collect()
    gc.disable()
    try:
        before = bytes_of_tensors()
        for _ in itertools.islice(loop, steps):
            pass
        return bytes_of_tensors() - before
    finally:
        gc.enable()


def test_an_unread_output_holds_little_beside_itself():
    model, kept = compiled_copy(Encoder(width=256, layers=1)), []
    grown = growth((kept.append(model(**batch())) for _ in itertools.count()), 10)
    assert all(map(lacks_rows, kept)) and grown <= 1.05 * 10 * kept[0].nbytes


@STEPS
def test_a_decode_loop_grows_by_its_cache_alone(steps):
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | {"head_dim": 64})
    model = compiled_copy(eager)
    ours, theirs = (growth(steps_of(each, batch("left")), steps) for each in (model, eager))
    assert ours <= 1.05 * theirs and not stats(model).finished


@STEPS
def test_a_training_loop_that_keeps_its_losses_doesnt_grow(steps):
    def loop(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3), []
        while True:
            with torch.enable_grad():
                out = model(**batch())
                losses.append(out[:, 0].square().mean())
                losses[-1].backward()
            optimizer.step()
            yield

    eager = Encoder(layers=1)
    model = compiled_copy(eager)
    assert growth(loop(model), steps) <= growth(loop(eager), steps) and not stats(model).finished


@STEPS
def test_predictions_that_are_kept_dont_keep_their_logits(steps):
    """Each holds the ids and the mask that could finish it, which are as large as it is, and a checksum."""

    def loop(model):
        predictions = []
        while True:
            yield predictions.append(model(**batch()).argmax(-1))

    eager = Encoder(layers=1, head=lambda x, keep: F.linear(x, x.new_ones(1000, x.shape[-1])))
    model = compiled_copy(eager)
    assert growth(loop(model), steps) <= 4 * growth(loop(eager), steps) and not stats(model).finished
