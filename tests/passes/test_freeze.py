"""`freeze=True`: linear layers are joined, and their weights packed ahead. And the C++ kernels for that."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from ragged_compile.kernels.linear import cpp
from ragged_compile.ops import linear as linear_ops
from ragged_compile.runtime import frozen_weights
from tests.support.checks import Work, assert_same, compiled_copy, run_both
from tests.support.models import DECODER, ENCODER, Encoder, batches, stock


class PackedLinears(Work):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is linear_ops.packed_linear:
            self.calls.append(args[3:])
        return super().__torch_dispatch__(op, types, args, kwargs)


@pytest.mark.parametrize("rows, inputs, outputs", [(0, 4, 3), (1, 1, 1), (7, 33, 17), (200, 70, 150)])
def test_the_kernel_equals_linear_and_gelu(rows, inputs, outputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    packed, exact = (cpp.pack_weight(weight), cpp.pack_bias(bias), outputs), F.linear(x, weight, bias)
    torch.testing.assert_close(linear_ops.packed_linear(x, *packed, False), exact, atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(linear_ops.packed_linear(x, *packed, True), F.gelu(exact), atol=2e-5, rtol=1e-5)


def test_its_gelu_is_as_close_as_torchs_own():
    x = torch.cat([torch.linspace(-12, 12, 9999), torch.tensor([torch.nan, 1e30, -1e30])])[:, None]
    one = cpp.pack_weight(torch.ones(1, 1)), cpp.pack_bias(torch.zeros(1))
    torch.testing.assert_close(
        linear_ops.packed_linear(x, *one, 1, True).double(), F.gelu(x.double()), atol=1e-6, rtol=2e-7, equal_nan=True
    )


@pytest.mark.parametrize(
    "model_type, settings, calls",
    [
        ("bert", ENCODER, [(96, False), (32, False), (48, True), (32, False)]),
        ("llama", DECODER, [(64, False), (32, False), (96, False), (32, False)]),
        (
            "gpt2",
            dict(n_embd=32, n_layer=2, n_head=4, vocab_size=97),
            [(96, False), (32, False), (128, False), (32, False)],
        ),
    ],
)
def test_layers_that_share_an_input_are_one_product(model_type, settings, calls):
    eager = stock(model_type, **settings)
    model = compiled_copy(eager, freeze=True, strict=True)
    run_both(eager, model, batches())
    with PackedLinears() as seen:
        model(**batches()[0])
    assert seen.calls == calls * 2


def test_weights_are_prepared_once_until_they_change_and_go_with_the_model(monkeypatch):
    packs, pack = [], cpp.pack_weight
    monkeypatch.setattr(cpp, "pack_weight", lambda weight: (packs.append(weight.is_cpu), pack(weight))[1])
    eager = Encoder(layers=1)
    model = compiled_copy(eager, freeze=True, compiler="inductor")
    run_both(eager, model, batches())
    assert sum(packs) == 2
    eager.load_state_dict(Encoder(layers=1).state_dict())
    model.load_state_dict(eager.state_dict())
    run_both(eager, model, batches())
    assert sum(packs) == 4
    weight, held = weakref.ref(model.layers[0].mix.weight), len(frozen_weights._prepared)
    del model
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


def test_autocasts_casts_are_made_once_and_training_ignores_it():
    eager, batch = Encoder(head=lambda x, keep: x[:, 0]), batches()[0]
    model = compiled_copy(eager, freeze=True)
    with torch.autocast("cpu", torch.bfloat16):
        run_both(eager, model, batches(), tolerance=5e-2)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(**batch)
    assert not any(event.name == "aten::_to_copy" and event.input_shapes[0] == [96, 32] for event in profile.events())
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(each(**batch).sum(), each.layers[0].qkv.weight) for each in (model, eager)))
