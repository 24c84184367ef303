"""A repeated op's result is copied rather than worked out, and nothing can tell."""

import collections
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ragged_compile._compat import features
from ragged_compile.passes import pipeline
from ragged_compile.passes.graph.nodes import is_tensor, value
from tests.support.checks import check_packs, check_trains, compiled_copy, forget_graphs, run_both, traced_graphs
from tests.support.models import DECODER, ENCODER, Encoder, batches, stock

SETTINGS = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False)


def lowered(eager):
    """Describes each tensor op of the lowered graph, with its layout and the first op that shares its memory."""
    graphs, lower = [], pipeline.lower

    def spy(*given):
        module = lower(*given)
        nodes = [node for node in module.graph.nodes if is_tensor(node)]
        memory = [value(node).untyped_storage()._cdata for node in nodes]
        for node, own in zip(nodes, memory, strict=True):
            sizes = [_hint(x) for x in (*value(node).shape, *value(node).stride())]
            sources = [nodes.index(x) for x in node.all_input_nodes if is_tensor(x)]
            graphs.append(
                (
                    node.op == "placeholder" or node.target,
                    sources,
                    sizes,
                    value(node).dtype,
                    memory.index(own),
                    node.stack_trace,
                )
            )
        return module

    forget_graphs()
    with mock.patch.object(pipeline, "lower", spy):
        run_both(eager, compiled_copy(eager), batches()[:1])
    return graphs


def _hint(size):
    return size if isinstance(size, int) else size.node.hint


@pytest.mark.filterwarnings("ignore:.*feature-off")
@pytest.mark.parametrize("family, settings", [("bert", ENCODER), ("llama", DECODER)])
def test_the_lowered_graph_is_the_same_either_way(monkeypatch, family, settings):
    eager = stock(family, **settings | dict(num_hidden_layers=3))
    quick = lowered(eager)
    monkeypatch.setattr(features.QUICK_TRACING, "failure", RuntimeError("switched off"))
    assert quick == lowered(eager)


def test_more_layers_work_out_few_more_ops():
    given = batches("left")[0]

    def dispatches(layers):
        forget_graphs()
        eager = stock("llama", "AutoModelForCausalLM", **DECODER | dict(num_hidden_layers=layers))
        with mock.patch.object(FakeTensorMode, "dispatch", autospec=True, side_effect=FakeTensorMode.dispatch) as spy:
            got = compiled_copy(eager).generate(**given, **SETTINGS)
        assert torch.equal(got, eager.generate(**given, **SETTINGS))
        return collections.Counter(str(call.args[1]) for call in spy.call_args_list if call.args[1].namespace == "aten")

    dispatches(1)
    few, many = dispatches(2), dispatches(6)
    assert many.total() < 2 * few.total()
    assert many["aten.cat.default"] == few["aten.cat.default"] > 0  # Each layer's cache has sizes of its own.


def test_a_repeat_is_told_apart_by_its_modes_its_types_and_its_aliases():
    def between(x, keep):
        plain, whole = torch.nn.functional.linear(x, x.new_ones(32, 32) / 32), keep * 1
        with torch.autocast("cpu", torch.bfloat16):
            cast = torch.nn.functional.linear(x, x.new_ones(32, 32) / 32)
        first, second = x * 1, x * 1
        first[..., :4].mul_(2)
        second[..., :4].mul_(3)
        facts = cast.element_size() + (whole * 1).element_size() + (whole * 1.0).element_size()
        return plain + first * second / facts + (second[..., :4]._base is None)

    eager = Encoder(between=between, layers=1)
    run_both(eager, compiled_copy(eager), batches())


def test_layers_whose_caches_were_equal_by_chance_may_differ_later():
    class Layer:
        def __init__(self, columns):
            self.keys = torch.randn(2, columns)

    def total(layers):
        return layers[0].keys.sum(1) / layers[0].keys.shape[1] + layers[1].keys.sum(1) / layers[1].keys.shape[1]

    compiled = torch.compile(total, backend="ragged", dynamic=True)
    with traced_graphs() as traced, pytest.warns(match="no-attention"):
        for columns in (5, 5), (6, 6), (4, 7):
            torch.testing.assert_close(compiled(layers := list(map(Layer, columns))), total(layers))
    assert len(traced) == 2


GAINS_A_GRADIENT = {
    "by index_copy_": lambda x: torch.empty_like(x).index_copy_(0, torch.arange(len(x)), x),
    "by copy_": lambda x: torch.zeros_like(x.detach()).copy_(x),
    "never, if detached": lambda x: x + x.detach() * (2 + x.detach().requires_grad),
}


@pytest.mark.parametrize("name", GAINS_A_GRADIENT)
def test_a_repeat_has_no_gradient_that_the_first_result_gained_later(name):
    def between(x, keep):
        return GAINS_A_GRADIENT[name](GAINS_A_GRADIENT[name](x))

    eager = Encoder(between=between, head=lambda x, keep: x[:, 0].square().mean())
    check_trains(eager, batches()[:1], share=0.9)


def test_a_weight_that_is_detached_twice_without_gradients():
    weight = torch.nn.Parameter(torch.randn(32))
    eager = Encoder(between=lambda x, keep: x * weight.view(1, 32).detach() + weight.view(1, 32).detach())
    check_packs(eager, batches()[:1], strict=True)
