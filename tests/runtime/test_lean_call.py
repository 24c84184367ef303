"""The lean call's values, on simulated CUDA graphs and with its kernels in Triton's interpreter."""

import logging
import unittest.mock

import pytest
import torch

import ragged_compile
from ragged_compile import FallbackWarning
from ragged_compile.kernels.attention.triton import device_plan
from ragged_compile.kernels.attention.triton.device_plan import DevicePlanner
from ragged_compile.runtime.cuda.lean.fused import Fused
from tests.support.checks import assert_same, compiled_copy, real_of, run_both
from tests.support.marks import slow_except
from tests.support.models import (
    DECODER,
    ENCODER,
    Encoder,
    additive,
    batch_of,
    batches,
    causal,
    keep_of,
    key_mask,
    positions,
    stock,
    with_holes,
)

BUCKETS = [16, 32, 64]
ONE_HEAD = dict(num_attention_heads=1, num_hidden_layers=1)


def lean_copy(model, **options):
    return compiled_copy(model, **dict(token_buckets=BUCKETS, strict=True) | options)


def changing_batches():
    return [*batches(), batches("left")[0], batch_of(with_holes()), batch_of(keep_of([3, 0, 2], 30))]


def check_lean(gpu, eager, given, real=real_of, **options):
    """Each call is right, and is one read and one replay."""
    model = lean_copy(eager, **options)
    run_both(eager, model, given, real)
    stats = ragged_compile.stats(model)
    assert gpu.reads == stats.replays == len(given) and stats.packed_calls, stats
    return model


def window(keep):
    return key_mask(keep) & (torch.sub(*positions(keep)).abs() <= 2)


class ManyOutputs(Encoder):
    def forward(self, input_ids, attention_mask):
        x, early = super().forward(input_ids, attention_mask), self.position.weight[: input_ids.shape[1]].exp()
        return x, x.flatten(0, 1).tanh().view_as(x), x.shape[1] + 1, input_ids, early


MODELS = {
    "key padding": lambda: Encoder(heads=1),
    "causal": lambda: Encoder(causal, heads=1, layers=1),
    "window": lambda: Encoder(window, heads=1, layers=1),
    "hidden queries": lambda: Encoder(lambda keep: key_mask(keep) & keep[:, None, :, None], heads=1, layers=1),
    "pooled": lambda: Encoder(head=lambda x, keep: (x * keep[..., None]).sum(1) / keep.shape[1], heads=1, layers=1),
    "gathered": lambda: Encoder(head=lambda x, keep: x[torch.arange(len(x)), keep.sum(1) - 1], heads=1, layers=1),
    "written pads": lambda: Encoder(head=lambda x, keep: x.masked_fill(~keep[..., None], -1), heads=1, layers=1),
    "scalars": lambda: Encoder(between=lambda x, keep: x / keep.shape[1] + keep.sum(1)[:, None, None], heads=1),
    "many outputs": lambda: ManyOutputs(heads=1, layers=1),
    "bert": lambda: stock("bert", **ENCODER | ONE_HEAD),
    "llama with its cache": lambda: stock(
        "llama", "AutoModelForCausalLM", **DECODER | ONE_HEAD | dict(num_key_value_heads=1)
    ),
    "two masks": lambda: stock(
        "modernbert",
        **ENCODER | dict(num_attention_heads=1, local_attention=4, pad_token_id=0, global_attn_every_n_layers=2),
    ),
}


@pytest.mark.parametrize("name", slow_except(MODELS, "many outputs", "bert"))
@pytest.mark.thorough
def test_changing_batches(gpu, name):
    check_lean(gpu, MODELS[name](), changing_batches())


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1)])
@pytest.mark.thorough
def test_outputs_keep_their_axes_and_strides(gpu, order):
    eager, batch = Encoder(head=lambda x, keep: x.permute(order), heads=1, layers=1), batches()[0]
    got, want = lean_copy(eager)(**batch), eager(**batch)
    assert got.stride() == want.stride() and gpu.reads == 1
    assert_same(got.permute(order), want.permute(order), real_of(batch))


@pytest.fixture
def compiled(monkeypatch):
    """Sends the steps around the graph through Inductor, and lists them."""
    compiled, variant = [], Fused._compile

    def on_inductor(self, *sizes):
        self._compiler = "inductor"  # the pieces stay eager, as the simulator can't see Inductor's kernels
        compiled.append(self)
        return variant(self, *sizes)

    monkeypatch.setattr(Fused, "_compile", on_inductor)
    return compiled


@pytest.mark.thorough
def test_the_steps_around_the_graph_are_compiled_once_for_all_shapes(gpu, compiled):
    check_lean(gpu, MODELS["llama with its cache"](), changing_batches())
    assert len(compiled) == 3


@pytest.mark.thorough
def test_graphs_depend_on_the_bucket_and_not_on_the_shape(gpu):
    given = [
        batch_of(keep_of(lengths, 17 + extra)) for extra, lengths in enumerate([[9, 8], [4] * 8, [17, 1, 1], [6] * 5])
    ]
    assert ragged_compile.stats(check_lean(gpu, MODELS["key padding"](), given)).captures == 1


@pytest.mark.slow
def test_more_sequences_get_a_graph_of_their_own(gpu):
    given = [batch_of(keep_of([2] * rows, 4)) for rows in (9, 16, 13, 17)]
    assert ragged_compile.stats(check_lean(gpu, MODELS["causal"](), given)).captures == 2


@pytest.mark.parametrize("name", slow_except(["key padding", "bert"], "bert"))
@pytest.mark.thorough
def test_a_small_call_reads_nothing_and_says_so(gpu, name):
    gpu.work_of_a_read, eager = 64 * 20_000, MODELS[name]()
    model = lean_copy(eager)
    run_both(eager, model, [batches()[0], batches("left")[0], batch_of(keep_of([0, 0], 9))])
    stats = ragged_compile.stats(model)
    assert (gpu.reads, stats.replays, stats.packed_calls, stats.fallbacks) == (0, 3, 0, {"too-small": 3})
    run_both(eager, model, [batches()[2]])
    assert (gpu.reads, ragged_compile.stats(model).packed_calls) == (1, 1)


def test_a_row_that_must_see_a_key_and_sees_none_runs_padded(gpu):
    eager = Encoder(lambda keep: additive(causal(keep), -1e9), head=lambda x, keep: x[:, 0], heads=1, layers=1)
    model = lean_copy(eager, strict=False)
    with pytest.warns(FallbackWarning, match="hidden-row"):
        run_both(eager, model, [batches()[0], batches("left")[0], batches()[1]], real=None)
    assert ragged_compile.stats(model).replays == 2


def test_a_buffer_is_written_once_on_each_call(gpu):
    class Counting(Encoder):
        def forward(self, input_ids, attention_mask):
            self.seen += attention_mask.sum()
            return super().forward(input_ids, attention_mask)

    eager = Counting(heads=1, layers=1)
    eager.register_buffer("seen", torch.zeros((), dtype=torch.long))
    assert check_lean(gpu, eager, batches()).seen == eager.seen > 0


@pytest.mark.thorough
def test_a_buffer_is_written_from_a_view_of_itself(gpu, compiled):
    class Averaging(Encoder):
        def forward(self, input_ids, attention_mask):
            earlier = self.history.t()
            x = self.layers[0](self.token(input_ids) + earlier[0], key_mask(attention_mask.bool()))
            self.history.copy_(earlier * 0.5 + x[:, 0].mean())
            return x[:, 0]

    eager = Averaging(heads=1, layers=1)
    eager.register_buffer("history", torch.randn(32, 32))
    assert_same(check_lean(gpu, eager, batches()[:2], real=None).history, eager.history)


@pytest.mark.thorough
def test_a_planning_kernel_that_fails_leaves_planning_to_the_host(gpu, monkeypatch):
    monkeypatch.setattr(DevicePlanner, "plan", unittest.mock.Mock(side_effect=RuntimeError("no C compiler")))
    eager = MODELS["causal"]()
    model = lean_copy(eager)
    with pytest.warns(FallbackWarning, match="kernel-failed.*no C compiler"):
        run_both(eager, model, batches()[:2])
    assert ragged_compile.stats(model).replays == 2


@pytest.mark.thorough
def test_a_batch_too_large_for_the_planning_kernel_still_gets_a_full_graph(gpu, monkeypatch):
    monkeypatch.setattr(device_plan, "_MOST_SCANNED", 100)
    eager = MODELS["causal"]()
    model = lean_copy(eager)
    run_both(eager, model, batches()[:2])
    assert (ragged_compile.stats(model).replays, gpu.reads) == (2, 0)


@pytest.mark.thorough
def test_a_wrong_plan_is_caught_at_capture(gpu, monkeypatch):
    plan = DevicePlanner.plan

    def off_by_one(self, *arguments):
        plan(self, *arguments)
        self._tables[:, 1] -= 1

    monkeypatch.setattr(DevicePlanner, "plan", off_by_one)
    eager = MODELS["key padding"]()
    with pytest.warns(FallbackWarning, match="disagrees"):
        run_both(eager, lean_copy(eager), batches()[:2])


@pytest.mark.thorough
def test_eager_steps_that_cannot_be_traced_are_planned_on_the_host(gpu):
    eager = Encoder(head=lambda x, keep: x[:, 0, : keep.sum().item() % 7 + 1], heads=1, layers=1)
    model = lean_copy(eager, strict=False)
    run_both(eager, model, batches()[:2], real=None)
    assert ragged_compile.stats(model).replays == 2


def test_a_kernel_that_cannot_be_captured_runs_piecewise(gpu):
    eager = Encoder(heads=1, width=264)  # Triton doesn't take such a head, and torch's memory-efficient kernel does.
    model = lean_copy(eager)
    with unittest.TestCase().assertLogs("ragged_compile", logging.INFO) as logs:
        run_both(eager, model, batches()[:2])
    assert ragged_compile.stats(model).replays == 2 * 3 and any("planned on the host" in line for line in logs.output)


@pytest.mark.slow
def test_after_warmup_any_side_of_padding_replays(gpu):
    eager = MODELS["bert"]()
    model = lean_copy(eager, token_buckets=[32, 64])
    ragged_compile.warmup(model, **batches()[0])
    warmed = ragged_compile.stats(model)
    run_both(eager, model, changing_batches())
    stats = ragged_compile.stats(model)
    assert (stats.captures, stats.replays) == (warmed.captures, warmed.replays + 6)


@pytest.mark.thorough
def test_the_tools_see_a_lean_call(gpu):
    model, batch = lean_copy(MODELS["key padding"](), check=1), batches()[0]
    model(**batch)
    assert ragged_compile.verify(model, **batch).packed
    assert "kernel: triton" in str(ragged_compile.explain(model.half(), **batch))
    assert gpu.reads == 3


def test_a_call_inside_a_users_capture_runs_padded(gpu):
    eager, (batch, other, _) = MODELS["key padding"](), batches()
    model = lean_copy(eager, strict=False)
    model(**batch)
    with pytest.warns(FallbackWarning, match="captured"), unittest.mock.patch.object(gpu, "is_capturing", lambda: True):
        assert_same(model(**other), eager(**other))
