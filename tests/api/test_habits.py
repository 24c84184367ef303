"""Everyday PyTorch habits around a compiled model. Each gives eager's result, and later calls still pack."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import ragged_compile
from tests.support.checks import assert_same, compiled_copy, real_of, work_of
from tests.support.models import ENCODER, Encoder, batches, stock

BATCH, OTHER, _ = batches()
REAL = real_of(BATCH)


def assert_still_packs(compiled, eager):
    assert_same(compiled(**BATCH), eager(**BATCH), REAL)
    assert work_of(lambda: compiled(**BATCH)).linear < 0.65 * work_of(lambda: eager(**BATCH)).linear
    assert "internal-error" not in ragged_compile.stats(compiled).fallbacks


def pair(entry="compile"):
    eager = Encoder(head=lambda x, keep: x[:, 0])
    compiled = compiled_copy(eager, entry)
    compiled(**BATCH)
    return compiled, eager


def halve(module, args, out):
    return out / 2


def halve_after_a_break(module, args, out):
    torch._dynamo.graph_break()
    return out / 2


HOOKS = {
    "forward": lambda model: model.layers[0].mix.register_forward_hook(halve),
    "before": lambda model: model.layers[1].register_forward_pre_hook(lambda module, args: (args[0] * 2, args[1])),
    "with keywords": lambda model: model.layers[0].mix.register_forward_hook(
        lambda module, args, kwargs, out: out * 3, with_kwargs=True
    ),
    "breaking": lambda model: model.layers[0].mix.register_forward_hook(halve_after_a_break),
}


@pytest.mark.parametrize(
    "entry, name", [*(("compile", name) for name in HOOKS), ("backend", "forward"), ("backend", "with keywords")]
)
def test_a_late_hook_fires_until_it_is_removed(entry, name):
    compiled, eager = pair(entry)
    plain = eager(**BATCH)
    with HOOKS[name](compiled), HOOKS[name](eager):
        assert not torch.allclose(eager(**BATCH), plain)
        assert_same(compiled(**BATCH), eager(**BATCH))
    assert_still_packs(compiled, eager)


@pytest.mark.filterwarnings("ignore:.*(gradients|no-attention)")
def test_a_late_backward_hook_fires():
    (compiled, eager), seen = pair("backend"), []
    with torch.enable_grad():
        compiled(**BATCH)
        for model in (compiled, eager):
            with model.layers[1].mix.register_full_backward_hook(lambda module, before, after: seen.append(after)):
                model(**BATCH).sum().backward()
    assert_same(*seen)


def test_a_hook_that_keeps_its_output():
    (compiled, eager), seen = pair(), []
    for model in (compiled, eager):
        with model.layers[0].register_forward_hook(lambda module, args, out: seen.append(out)):
            model(**BATCH)
    assert type(seen[0]) is torch.Tensor
    assert_same(*seen)
    assert_still_packs(compiled, eager)


class Decorated(Encoder):
    @ragged_compile.compile(compiler="eager")
    def forward(self, input_ids, attention_mask):
        return Encoder.forward(self, input_ids, attention_mask)


def test_a_second_instance_with_a_hook_gets_its_own_graph():
    first, eager = Decorated(), Encoder()
    second = copy.deepcopy(first)
    eager.load_state_dict(first.state_dict())
    HOOKS["forward"](second), HOOKS["forward"](eager)
    first(**BATCH)
    assert_still_packs(second, eager)


@pytest.mark.filterwarnings("ignore:.*gradients")
@pytest.mark.slow
def test_captums_layer_attributions():
    captum = pytest.importorskip("captum.attr")
    eager = stock("bert", "AutoModelForSequenceClassification", **ENCODER)
    compiled, (ids, mask) = compiled_copy(eager), BATCH.values()

    def attribute(model):
        method = captum.LayerIntegratedGradients(lambda ids, mask: model(ids, mask).logits, model.bert.embeddings)
        return method.attribute(ids, torch.zeros_like(ids), target=1, additional_forward_args=(mask,), n_steps=2)

    assert_same(attribute(compiled), attribute(eager))
    assert_still_packs(compiled, eager)


def with_weights(model):
    return lambda weights: torch.func.functional_call(model, weights, (), BATCH)


def weights_of(model):
    return {name: weight.detach() for name, weight in model.named_parameters()}


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model(**BATCH)
    return torch.tensor(counter.get_total_flops())


TRANSFORMS = {
    "grad": lambda model: torch.func.grad(lambda weights: with_weights(model)(weights).sum())(weights_of(model)),
    "vmap": lambda model: torch.vmap(model)(*(torch.stack([BATCH[name], OTHER[name]]) for name in BATCH)),
    "a dispatch mode": flops,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformed_call_runs_plain_and_says_so(name):
    compiled, eager = pair()
    with pytest.warns(ragged_compile.FallbackWarning, match="transformed"):
        assert_same(TRANSFORMS[name](compiled), TRANSFORMS[name](eager))
    assert_still_packs(compiled, eager)


def test_functional_call_packs_with_the_given_weights():
    compiled, eager = pair()
    halved = {name: weight / 2 for name, weight in weights_of(eager).items()}
    assert_same(with_weights(compiled)(halved), with_weights(eager)(halved))
    assert ragged_compile.stats(compiled).packed_calls == 2


TRACERS = {
    "jit.trace": lambda model, *args: torch.jit.trace(model, args, check_trace=False),
    "export": lambda model, *args: torch.export.export(model, args).module(),
    "make_fx": lambda model, *args: make_fx(model)(*args),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TRACERS)
def test_a_tracer_records_the_plain_model(name):
    if name == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch no longer has it")
    compiled, eager = pair()
    traced = TRACERS[name](compiled, *BATCH.values())
    assert_same(traced(*OTHER.values()), eager(**OTHER))
    assert_still_packs(compiled, eager)


def test_a_bad_input_raises_and_changes_nothing():
    compiled, eager = pair()
    with pytest.raises(RuntimeError):
        compiled(BATCH["input_ids"], BATCH["attention_mask"][:, :-2])
    assert_still_packs(compiled, eager)
