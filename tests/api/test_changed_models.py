"""A model, or its process, changes after `compile`. The next call is that of the model as it now is."""

import copy
import io
import os
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ragged_compile
from tests.fuzz.situations import PROCESSES
from tests.support.checks import assert_same, compiled_copy, run_both, step_of, traced_graphs
from tests.support.models import DECODER, WIDTH, Encoder, Layer, batches, stock


def pooled(x, keep):
    return (x * keep[..., None]).sum(1)


def of_its_own_class():
    def forward(self, input_ids, attention_mask, scale=1):
        return Encoder.forward(self, input_ids, attention_mask) * scale

    torch.manual_seed(0)
    return type("Own", (Encoder,), {"forward": forward})(head=pooled, layers=1)


def tripled(self, input_ids, attention_mask, scale=1):
    return Encoder.forward(self, input_ids, attention_mask) * 3


def with_new_layers(twin):
    torch.manual_seed(1)
    twin._modules = twin._modules | {"layers": nn.ModuleList([Layer()])}
    return twin


def by_its_dict(model):
    vars(twin := object.__new__(type(model))).update(vars(model))
    return twin


CHANGES = {
    "a swapped class": lambda model: setattr(model, "__class__", type("New", (Encoder,), {"forward": tripled})),
    "a patched class": lambda model: setattr(type(model), "forward", tripled),
    "code that was reloaded in place": lambda model: setattr(
        type(model).forward, "__code__", tripled.__code__.replace()
    ),
    "a new default": lambda model: setattr(type(model).forward, "__defaults__", (5,)),
    "a shallow copy": lambda model: with_new_layers(copy.copy(model)),
    "a copy of a copy": lambda model: with_new_layers(copy.copy(copy.copy(model))),
    "a copy of its dict": lambda model: with_new_layers(by_its_dict(model)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_call_follows_a_change_and_packs(name):
    models, batch = [ragged_compile.compile(of_its_own_class(), compiler="eager"), of_its_own_class()], batches()[0]
    before = [model(**batch) for model in models]
    changed = [CHANGES[name](model) or model for model in models]
    got, want = (model(**batch) for model in changed)
    assert_same(got, want)
    assert not torch.allclose(want, before[1]) and ragged_compile.stats(changed[0]).packed_calls == 2
    assert_same(*(model(**batch) for model in models))
    assert_same(ragged_compile.restore(changed[0])(**batch), want)


def test_a_shallow_copy_generates_with_its_own_head():
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | {"num_hidden_layers": 1})
    head, twins = nn.Linear(WIDTH, DECODER["vocab_size"]), [copy.copy(compiled_copy(eager)), copy.copy(eager)]
    for twin in twins:
        twin._modules = twin._modules | {"lm_head": head}
    settings = batches("left")[0] | {"min_new_tokens": 2, "max_new_tokens": 2}
    assert_same(*(twin.generate(**settings) for twin in twins))
    assert ragged_compile.stats(twins[0]).packed_calls == 2


def test_a_pickle_holds_no_method_that_is_bound_to_the_model():
    torch.save(compiled_copy(Encoder(layers=1)), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not any(isinstance(x, types.MethodType | types.BuiltinMethodType) for x in vars(loaded).values())


READS = {
    "the world's size": ("in-a-group", lambda: dist.get_world_size() if dist.is_initialized() else 1),
    "the rank": ("in-a-group", lambda: 1 + dist.get_rank() if dist.is_initialized() else 1),
    "a group's rank": ("in-a-group", lambda: 1 + dist.get_rank(group=None) if dist.is_initialized() else 1),
    "a variable": ("with-a-variable", lambda: int(os.environ.get("FUZZED_SCALE", "1"))),
}


@pytest.mark.filterwarnings("ignore:.*stale-program")
@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("name", READS)
def test_a_call_that_dynamo_folded_is_asked_again(name, is_loaded, tmp_path):
    (process, read), batch = READS[name], batches()[0]
    eager = Encoder(head=lambda x, keep: pooled(x, keep) / read(), layers=1)
    before = (model := compiled_copy(eager))(**batch)
    with traced_graphs() as traced:
        assert torch.equal(model(**batch), before) and not traced
    if is_loaded:
        ragged_compile.save(model, tmp_path / "program")
    with PROCESSES[process]():
        model = ragged_compile.load(copy.deepcopy(eager), tmp_path / "program") if is_loaded else model
        assert_same(model(**batch), want := eager(**batch))
    assert not torch.allclose(want, before) and ragged_compile.stats(model).packed_calls


@pytest.mark.parametrize("entry", ["compile", "backend"])
@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (nn.Linear, "forward", lambda self, x: F.linear(x, self.weight)),
        (nn.LayerNorm, "forward", lambda self, x: x.tanh()),
        (nn.Embedding, "forward", lambda self, ids: self.weight[ids].sin()),
    ],
)
def test_a_patch_to_torch_itself(entry, owner, name, replacement, monkeypatch):
    eager, batch = Encoder(head=pooled, layers=1), batches()[0]
    before = (model := compiled_copy(eager, entry))(**batch)
    monkeypatch.setattr(owner, name, replacement)
    assert_same(model(**batch), want := eager(**batch))
    monkeypatch.undo()
    assert_same(model(**batch), before)
    assert not torch.allclose(want, before) and ragged_compile.stats(model).packed_calls == 3


@pytest.mark.parametrize("entry", ["compile", "backend"])
@pytest.mark.parametrize("calls_before", [0, 1])
@pytest.mark.parametrize("name", ["layer_norm", "embedding"])
def test_a_wrapper_around_one_of_torchs_functions_runs_once(entry, calls_before, name, monkeypatch):
    eager, batch, original = Encoder(layers=1), batches()[0], getattr(F, name)
    model = compiled_copy(eager, entry)
    for _ in range(calls_before):
        model(**batch)
    monkeypatch.setattr(F, name, lambda *args, **kwargs: original(*args, **kwargs) * 2)
    with pytest.warns(ragged_compile.FallbackWarning, match=f"{name} has been replaced"):
        assert_same(model(**batch), eager(**batch))
    monkeypatch.undo()
    model(**batch)
    assert ragged_compile.stats(model).packed_calls == 1 + calls_before


@pytest.mark.parametrize("name", READS)
def test_the_backend_asks_a_folded_call_again(name):
    (process, read), batch = READS[name], batches()[0]
    eager = Encoder(head=lambda x, keep: pooled(x, keep) / read(), layers=1)
    before = (model := compiled_copy(eager, "backend"))(**batch)
    with PROCESSES[process]():
        assert_same(model(**batch), want := eager(**batch))
    assert not torch.allclose(want, before) and ragged_compile.stats(model).packed_calls == 2


@torch.no_grad()
def test_a_constant_that_is_read_from_a_class_may_change_between_calls():
    class Settings:
        scale = 2.0

    eager = Encoder(between=lambda x, keep: x * Settings.scale, layers=1)
    model = compiled_copy(eager)
    for Settings.scale in 2.0, 0.5:
        run_both(eager, model, batches()[:1])
    assert ragged_compile.stats(model).packed_calls == 2


SHARED = None
SHARED_KINDS = {
    "a layer": (lambda k: nn.LeakyReLU(k), lambda item, x: item(x)),
    "a dict": (lambda k: {"scale": k}, lambda item, x: x * item["scale"]),
    "an object": (lambda k: types.SimpleNamespace(scale=k), lambda item, x: x * item.scale),
}


@pytest.mark.parametrize("replaced", ["the global", "the attribute"])
@pytest.mark.parametrize("kind", SHARED_KINDS)
def test_an_object_that_is_both_a_global_and_an_attribute(kind, replaced, monkeypatch):
    make, use = SHARED_KINDS[kind]

    class Sharing(Encoder):
        def forward(self, **batch):
            first, second = (self.own, SHARED) if replaced == "the global" else (SHARED, self.own)
            return use(second, use(first, super().forward(**batch)))

    model = compiled_copy(eager := Sharing(head=pooled, layers=1))
    monkeypatch.setitem(globals(), "SHARED", make(0.5))
    model.own = eager.own = SHARED
    run_both(eager, model, batches()[:1])
    if replaced == "the global":
        globals()["SHARED"] = make(3.0)
    else:
        model.own = eager.own = make(3.0)
    run_both(eager, model, batches()[:1])
    assert ragged_compile.stats(model).packed_calls == 2


@pytest.mark.parametrize("use", [lambda k: k if k > 0 else 1.0, lambda k: min(k, 4.0), lambda k: max(0.0, k)])
def test_a_float_that_changes_and_is_compared(use):
    class Annealed(Encoder):
        def forward(self, **batch):
            return super().forward(**batch) * use(self.factor)

    model = compiled_copy(eager := Annealed(head=pooled, layers=1), strict=True)
    for model.factor in 0.5, 1.5, 5.0, -1.0:
        eager.factor = model.factor
        run_both(eager, model, batches()[:1])
    assert ragged_compile.stats(model).packed_calls == 4


@pytest.mark.parametrize(
    "before, after", [(torch.no_grad(), torch.enable_grad()), (torch.enable_grad(), torch.no_grad())]
)
def test_another_decorator_for_gradients(before, after):
    def helper(x):
        return x.tanh()

    class Decorated(Encoder):
        def forward(self, **batch):
            x = super().forward(**batch)
            return (x + self.helper(x)).square().mean()

    model = compiled_copy(eager := Decorated(head=pooled, layers=1))
    batch = batches()[0]
    for decorator in before, after:
        model.helper = eager.helper = decorator(helper)
        assert_same(step_of(model, batch), step_of(eager, batch), tolerance=1e-3)
    assert ragged_compile.stats(model).packed_calls == 2
