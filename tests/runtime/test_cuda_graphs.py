"""The real runner, on simulated CUDA graphs."""

import random

import pytest
import torch

import ragged_compile
from ragged_compile import _compat
from ragged_compile.kernels.attention.static_plan import StaticPlan
from ragged_compile.runtime.cuda import buffers, stretch
from tests.api.test_serving import call_from_threads, check_weight_updates
from tests.passes.test_needed_rows import Convolution
from tests.support import simulator
from tests.support.checks import assert_same, compiled_copy, real_of, run_both
from tests.support.marks import slow_except
from tests.support.models import (
    DECODER,
    ENCODER,
    Encoder,
    TwoTowers,
    batch_of,
    batches,
    causal,
    keep_of,
    key_mask,
    positions,
    stock,
    tower_batch,
)

BUCKETS = [16, 32, 64]
PIECEWISE = dict(kernel="torch", token_buckets=BUCKETS)
FULL = dict(cudagraphs="full", max_segments=5, token_buckets=BUCKETS)
warns = ragged_compile.FallbackWarning


def graphs_of(model):
    stats = ragged_compile.stats(model)
    return stats.captures, stats.replays


def of_lengths(*layouts):
    return [batch_of(keep_of(lengths, max(2, *lengths))) for lengths in layouts]


@pytest.mark.parametrize(
    "build",
    [
        Encoder,
        lambda: stock("bert", **ENCODER),
        lambda: stock("llama", "AutoModelForCausalLM", **DECODER),
        lambda: Encoder(head=lambda x, keep: x / keep.shape[1] + keep.shape[0]),
    ],
    ids=["plain", "bert", "llama", "scalars-from-the-padded-size"],
)
@pytest.mark.thorough
def test_piecewise_serves_a_kernel_that_cannot_be_captured(gpu, build):
    eager = build()
    model = compiled_copy(eager, **PIECEWISE)
    run_both(eager, model, [*batches("left"), *of_lengths([5, 6, 7, 3]), *batches()])
    assert graphs_of(model) == (2 * 3, 7 * 3)  # two buckets; three pieces


def test_cudagraphs_off_captures_nothing(gpu):
    eager = Encoder()
    model = compiled_copy(eager, cudagraphs="off", **PIECEWISE)
    run_both(eager, model, batches())
    assert graphs_of(model) == (0, 0)


def test_asking_for_graphs_with_no_gpu_is_told():
    eager = Encoder()
    with pytest.warns(warns, match="CUDA device"):
        run_both(eager, compiled_copy(eager, cudagraphs="piecewise"), batches())


@pytest.mark.parametrize(
    "kernel", slow_except(["auto", "triton", "flash", "flashinfer"], "auto", "flash", "flashinfer")
)
@pytest.mark.parametrize("mask", [key_mask, causal])
def test_one_full_graph_serves_every_layout_of_its_bucket(gpu, kernel, mask, request):
    if kernel == "flashinfer":
        request.getfixturevalue("flashinfer")
    eager = Encoder(mask=mask, heads=1).half()
    model = compiled_copy(eager, kernel=kernel, **FULL)
    run_both(eager, model, of_lengths([9, 8], [1, 31], [4, 4, 4, 4, 4], [0, 20, 0], [16, 16]), tolerance=2e-2)
    assert graphs_of(model) == (1, 5)


@pytest.mark.thorough
def test_a_windowed_full_graph_captured_on_short_rows_serves_long_ones(gpu):
    eager = Encoder(mask=lambda keep: causal(keep) & (torch.sub(*positions(keep)) < 6), heads=1).half()
    model = compiled_copy(eager, **FULL)
    run_both(eager, model, of_lengths([4, 5, 4, 5], [28, 2]), tolerance=2e-2)
    assert graphs_of(model) == (1, 2)


@pytest.mark.thorough
def test_the_dispatcher_steps_down_by_bound(gpu):
    eager = Encoder(heads=1)
    model = compiled_copy(eager, **FULL)
    replays = []
    for batch in of_lengths([2] * 5, [2] * 6, [32, 32], [33, 32], [0, 0]):
        before = graphs_of(model)[1]
        run_both(eager, model, [batch])
        replays.append(graphs_of(model)[1] - before)
    assert replays == [1, 3, 1, 0, 0]
    assert ragged_compile.stats(model).fallbacks == {"oversize-batch": 2, "nothing-to-skip": 3}


@pytest.mark.parametrize("options", [dict(max_segments=None), {}])
def test_full_steps_down_to_piecewise(gpu, options):
    eager = Encoder()
    model = compiled_copy(eager, kernel="torch", **FULL | options)
    with pytest.warns(warns, match="torch kernel can't be captured"):
        run_both(eager, model, batches()[:2])
    assert graphs_of(model) == (3, 6)


def test_a_replay_with_no_fresh_plan_is_an_error(gpu, monkeypatch):
    monkeypatch.setattr(StaticPlan, "load", lambda self, table, header: None)
    with pytest.raises(RuntimeError, match="no fresh plan"):
        compiled_copy(Encoder(heads=1).half(), strict=True, kernel="flash", **FULL)(**batches()[0])


@pytest.mark.parametrize("options", [PIECEWISE, FULL])
def test_a_padded_region_runs_between_graphs(gpu, options):
    eager = Encoder(between=Convolution(zero_pads=True), heads=1)
    model = compiled_copy(eager, **options)
    run_both(eager, model, batches()[:2])
    assert graphs_of(model) == ((4, 8) if options is PIECEWISE else (2, 4))


def test_what_has_no_lean_form_still_gets_full_graphs_by_default(gpu):
    eager = Encoder(between=Convolution(zero_pads=True), heads=1)
    model = compiled_copy(eager, token_buckets=BUCKETS)
    run_both(eager, model, batches()[:2])
    assert graphs_of(model) == (2, 4) and not gpu.reads


def test_projections_that_share_an_input_are_one_product(gpu):
    def products(**options):
        model = compiled_copy(eager, kernel="torch", **dict(token_buckets=[1]) | options)
        with torch.profiler.profile() as profile:
            run_both(eager, model, [batch])
        return sum(event.name == "aten::linear" for event in profile.events())

    eager, batch = stock("bert", **ENCODER), batches()[0]
    assert products(cudagraphs="off") - products() == 2 * 2


def test_a_larger_bucket_renews_a_large_pool(gpu, monkeypatch):
    monkeypatch.setattr(stretch, "_POOL_WORTH_RENEWING", 1)
    eager, rising = Encoder(), of_lengths([9, 2], [20, 9], [40, 9])
    run_both(eager, compiled_copy(eager, **PIECEWISE), rising * 2)
    with simulator.installed() as fresh:
        torch._dynamo.reset()
        run_both(eager, compiled_copy(eager, **PIECEWISE), rising[::-1])
    assert gpu.pool.bytes == fresh.pool.bytes


def test_two_towers_capture_their_buckets_apart(gpu):
    eager = TwoTowers()
    model = compiled_copy(eager, **PIECEWISE)
    sizes = [3, 5], [20, 9], [40, 1]
    run_both(eager, model, [tower_batch(first, second) for first in sizes for second in sizes])
    assert graphs_of(model) == (3 * 7, 9 * 7)  # Each tower has three pieces, and one has a narrow fourth.


def test_weights_that_move_get_new_graphs(gpu):
    assert graphs_of(check_weight_updates(**PIECEWISE))[0] == 5 * 3  # the two in-place updates need none


def test_weights_that_never_stay_put_stop_being_captured(gpu, monkeypatch):
    monkeypatch.setattr(stretch, "_WEIGHT_SETS", 2)
    eager, kept = Encoder(), []
    model = compiled_copy(eager, **PIECEWISE)
    with pytest.warns(warns, match="keep moving"):
        for _ in range(6):
            kept.append(model.token.weight.data)
            model.token.weight.data = kept[-1].clone()
            run_both(eager, model, batches()[:1])
    assert graphs_of(model)[0] == 2 * 3
    run_both(eager, model, batches()[:1])
    assert graphs_of(model)[0] == 3 * 3


@pytest.mark.thorough
def test_threads_and_models_take_turns_at_the_pool(gpu):
    for eager in (Encoder(), Encoder(width=16)):
        model = compiled_copy(eager, **PIECEWISE)
        call_from_threads(eager, model)
        assert graphs_of(model)[1] == 64 * 3


@pytest.mark.parametrize("options", [PIECEWISE, FULL])
def test_nan_reaches_no_other_sequence_and_no_later_batch(gpu, options):
    eager = Encoder(heads=1)
    eager.token.weight[1] = torch.nan
    model = compiled_copy(eager, **options)
    poisoned, clean = of_lengths([9, 12, 9], [10, 8])
    poisoned["input_ids"][0, 0] = 1  # the row that filler rows copy
    run_both(eager, model, [poisoned, clean, poisoned])
    assert (model(**poisoned).isnan().any(2) & poisoned["attention_mask"].bool()).any(1).tolist() == [
        True,
        False,
        False,
    ]
    assert graphs_of(model)[1]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("capture invalidated")])
def test_a_failed_capture_steps_down_and_other_buckets_still_work(gpu, monkeypatch, error):
    eager, capture, attempts = Encoder(), gpu.capture, []

    def fail_the_second(function):
        attempts.append(function)
        if len(attempts) == 2:
            raise error
        return capture(function)

    monkeypatch.setattr(gpu, "capture", fail_the_second)
    model = compiled_copy(eager, **PIECEWISE)
    with pytest.warns(warns, match=f"couldn't be captured.*{error}"):
        run_both(eager, model, batches())
    stats = ragged_compile.stats(model)
    assert (stats.packed_calls, stats.replays, stats.fallbacks, len(attempts)) == (
        3,
        3,
        {"no-cuda-graph": 2},
        5,
    )


def test_a_graph_that_replays_wrongly_is_dropped_at_first_use(gpu, monkeypatch):
    replay = simulator.Graph.replay

    def skip_a_kernel(self):
        self.kernels = self.kernels[:-1]
        replay(self)

    monkeypatch.setattr(simulator.Graph, "replay", skip_a_kernel)
    eager = Encoder()
    model = compiled_copy(eager, **PIECEWISE)
    with pytest.warns(warns, match="disagrees"):
        run_both(eager, model, batches())
    assert graphs_of(model)[1] == 0


@pytest.mark.thorough
def test_captures_and_memory_level_off_over_2000_shapes(gpu, monkeypatch):
    leased, take = {}, buffers.Lease.take

    def note(*arguments):
        buffer = take(*arguments)
        leased[buffer.data_ptr()] = buffer.untyped_storage().nbytes()
        return buffer

    monkeypatch.setattr(buffers.Lease, "take", note)
    eager, rng, levels = Encoder(width=8, layers=1, heads=1), random.Random(0), []
    model = compiled_copy(eager, **PIECEWISE)
    for index in range(2000):
        lengths = [rng.randint(1, rng.choice([4, 14])) for _ in range(rng.randint(1, 6))]
        (batch,) = of_lengths(lengths)
        assert_same(model(**batch), eager(**batch), real_of(batch))
        if index in (499, 1999):
            levels.append((graphs_of(model)[0], gpu.pool.bytes, sum(leased.values())))
    assert levels[0] == levels[1] and levels[0][0] <= 2 * len(BUCKETS) * 2  # graphs, buckets, pieces


@pytest.mark.slow
def test_layers_and_smaller_buckets_reuse_the_pool(gpu):
    def pool_after(layers, buckets):
        with simulator.installed() as fresh:
            model = compiled_copy(Encoder(layers=layers), kernel="torch", token_buckets=buckets)
            ragged_compile.warmup(model, **batches()[0])
            return fresh.pool.bytes

    assert pool_after(9, BUCKETS) == pool_after(3, BUCKETS[-1:])


@pytest.mark.parametrize("options", [PIECEWISE, FULL])
@pytest.mark.thorough
def test_after_warmup_no_call_compiles_or_captures(gpu, options, monkeypatch, capsys):
    order = []
    monkeypatch.setattr(stretch.Stretch, "make_room_for", lambda self, size: order.append(size))
    eager = Encoder(heads=1, layers=1)
    model = compiled_copy(eager, **options)
    ragged_compile.warmup(model, **batches()[2])
    assert list(dict.fromkeys(order)) == BUCKETS[::-1] and "capturing" in capsys.readouterr().err

    warmed = ragged_compile.stats(model)
    traffic = of_lengths([3, 1], [7], [40], [30, 30], [2] * 9, [9, 9, 9]) + [batch_of(keep_of([1] * n)) for n in (1, 3)]
    with torch.compiler.set_stance("fail_on_recompile"):
        run_both(eager, model, traffic)
    stats = ragged_compile.stats(model)
    assert (stats.graphs, stats.captures) == (
        warmed.graphs,
        warmed.captures,
    ) and stats.replays >= warmed.replays + 6


def test_warmup_on_a_cpu_compiles_ahead(monkeypatch):
    compiled = []
    monkeypatch.setattr(_compat, "inductor_compile", lambda module, *_: compiled.append(module) or module)
    eager = Encoder(width=28)
    model = compiled_copy(eager, compiler="inductor")
    with torch.enable_grad():
        ragged_compile.warmup(model, **of_lengths([5])[0])
    assert len(compiled) == 3
    with torch.compiler.set_stance("fail_on_recompile"):
        run_both(eager, model, batches())
    assert len(compiled) == 3
    with pytest.raises(ValueError, match="isn't compiled"):
        ragged_compile.warmup(eager, **batches()[0])
