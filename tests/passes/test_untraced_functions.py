"""No guard covers what a function under `allow_in_graph` reads, so only one that reads its arguments alone packs."""

import pytest
import torch

import ragged_compile
from tests.fuzz import helpers
from tests.support.checks import check_packs, compiled_copy, run_both
from tests.support.models import Encoder, batches


def closing_over(settings):
    return torch.compiler.allow_in_graph(lambda x: x * settings.SCALE)


@torch.compiler.allow_in_graph
def through_a_module(x):
    return x * helpers.SCALE


@torch.compiler.allow_in_graph
@torch.no_grad()
def under_torchs_decorator(x):
    return x * helpers.SCALE


@torch.compiler.allow_in_graph
def through_a_default(x, settings=helpers):
    return x * settings.SCALE


class Scaler:
    __name__ = "scaler"

    def __call__(self, x):
        return x * helpers.SCALE


@torch.compiler.allow_in_graph
def pure(x, factor=2):
    return torch.tanh(x) * factor


STATEFUL = {
    "a global": helpers.opaque,
    "a module": through_a_module,
    "a closure": closing_over(helpers),
    "torch's name": helpers.disguised,
    "torch's decorator": under_torchs_decorator,
    "a default": through_a_default,
    "an object": torch.compiler.allow_in_graph(Scaler()),
}


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize("way", STATEFUL)
def test_a_change_of_what_it_reads_is_seen(way, monkeypatch):
    function = STATEFUL[way]
    model = compiled_copy(eager := Encoder(between=lambda x, keep: function(x)))
    for scale in 2.0, 0.25:
        monkeypatch.setattr(helpers, "SCALE", scale)
        run_both(eager, model, batches()[:1], real=None)
    assert ragged_compile.stats(model).fallbacks == {"unsupported-graph": 2}


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize("way", ["a layer", "its method", "its class"])
def test_a_layer_of_torchs_has_state_too(way):
    class Leaky(torch.nn.LeakyReLU):
        pass

    layer = torch.compiler.allow_in_graph(Leaky)(0.1) if way == "its class" else torch.nn.LeakyReLU(0.1)
    callee = layer.forward if way == "its method" else layer
    function = layer if way == "its class" else torch.compiler.allow_in_graph(lambda x: callee(x))
    model = compiled_copy(eager := Encoder(between=lambda x, keep: function(x)))
    for layer.negative_slope in 0.1, 0.9:
        run_both(eager, model, batches()[:1], real=None)
    assert ragged_compile.stats(model).calls == 2


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize(
    "name, call", [("relu", lambda x: x.relu()), ("__neg__", lambda x: -x), ("mine", lambda x: x.mine())]
)
def test_a_method_that_is_patched_into_tensors(name, call, monkeypatch):
    model = compiled_copy(eager := Encoder(between=lambda x, keep: call(x)))
    for scale in 2, 3:
        monkeypatch.setattr(torch.Tensor, name, (lambda k: lambda self: torch.tanh(self) * k)(scale), raising=False)
        run_both(eager, model, batches()[:1], real=None)
    assert ragged_compile.stats(model).calls == 2


def test_a_pure_one_packs():
    check_packs(Encoder(between=lambda x, keep: pure(x)), batches()[:1], strict=True)
