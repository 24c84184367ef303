"""`freeze=True`: what is made from the weights is made once."""

import gc
import weakref

import torch

import ragged_compile
from ragged_compile.kernels.cpu import build, cpp_pieces
from ragged_compile.runtime.cpu import frozen_weights
from tests.support.checks import assert_same, compiled_copy, run_both
from tests.support.models import Encoder, batches


def test_weights_are_packed_once_until_they_change_and_go_with_the_model(monkeypatch):
    packs, pack = [], cpp_pieces.pack_weights
    monkeypatch.setattr(cpp_pieces, "pack_weights", lambda *given: (packs.append(1), pack(*given))[1])
    eager = Encoder(layers=1)
    model = compiled_copy(eager, freeze=True)
    run_both(eager, model, batches())
    assert len(packs) == 2
    eager.load_state_dict(Encoder(layers=1).state_dict())
    model.load_state_dict(eager.state_dict())
    run_both(eager, model, batches())
    assert len(packs) == 4
    for each in (eager, model):
        each.layers[0].mix.weight = torch.nn.Parameter(each.layers[0].mix.weight * 2)
    run_both(eager, model, batches())
    assert len(packs) == 5
    weight, held = weakref.ref(model.layers[0].mix.weight), len(frozen_weights._prepared)
    del model, each
    torch._dynamo.reset(), gc.collect()
    assert weight() is None and len(frozen_weights._prepared) <= held - 2


def test_a_warm_call_makes_no_weak_reference(monkeypatch):
    eager = Encoder()
    model = compiled_copy(eager, freeze=True, strict=True)
    run_both(eager, model, batches())
    monkeypatch.setattr(frozen_weights, "weakref", None)
    monkeypatch.setattr(frozen_weights, "_prepared", None)
    run_both(eager, model, batches())
    assert ragged_compile.stats(model).packed_calls == 6


def test_autocasts_casts_are_made_once_and_training_ignores_it(monkeypatch):
    monkeypatch.setattr(build, "refusal", lambda: "there is no compiler")
    eager, batch = Encoder(head=lambda x, keep: x[:, 0]), batches()[0]
    model = compiled_copy(eager, freeze=True)
    with torch.autocast("cpu", torch.bfloat16):
        run_both(eager, model, batches(), tolerance=5e-2)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(**batch)
    assert not any(event.name == "aten::_to_copy" and event.input_shapes[0] == [96, 32] for event in profile.events())
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(each(**batch).sum(), each.layers[0].qkv.weight) for each in (model, eager)))
