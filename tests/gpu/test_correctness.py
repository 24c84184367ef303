"""Every kernel against the oracle, and every graph mode against eager."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import ragged_compile
from ragged_compile.kernels.experts.dispatch import EXPERTS
from ragged_compile.ops.experts import expert_matmul
from tests.gpu.context import REHEARSAL
from tests.support import plans
from tests.support.checks import assert_same, compiled_copy, real_of, run_both
from tests.support.models import DECODER, ENCODER, Encoder, batch_of, keep_of, stock, with_holes

pytestmark = pytest.mark.thorough

BUCKETS = [16, 32, 64]
LAYOUTS = [9, 8], [1, 31], [4, 4, 3, 4, 4], [20, 30, 7], [2, 3], [40, 39]
MODES = {
    "off": {"cudagraphs": "off"},
    "piecewise": {"cudagraphs": "piecewise"},
    "full": {"cudagraphs": "full", "max_segments": 8},
}
TOLERANCE = 5e-2  # fp16 models


HALVES = [torch.float16, torch.bfloat16]
KERNELS = "torch", "triton", "flash", "efficient"
part, cases = pytest.mark.part, pytest.mark.parametrize


def _layouts(context, kernel, dtype, **sizes):
    layouts = plans.CASES if kernel in ("torch", "triton") else plans.SEGMENT_CASES
    for name in ["hidden-keys"] if REHEARSAL else layouts:
        plans.check_kernel(kernel, layouts[name], dtype, context.device, **sizes)


@part("kernels")
@cases("head_dim", [72] if REHEARSAL else [32, 64, 72, 128])
@cases(
    "kernel, dtype",
    [*itertools.product(KERNELS, HALVES), *((kernel, torch.float32) for kernel in KERNELS if kernel != "flash")],
    ids=str,
)
def test_every_layout(context, kernel, dtype, head_dim):
    _layouts(context, kernel, dtype, head_dim=head_dim)


@part("kernels")
@cases("kernel", KERNELS)
def test_the_largest_head_size(context, kernel):
    _layouts(context, kernel, torch.bfloat16, head_dim=256)


@part("kernels")
@cases("kernel", KERNELS)
def test_nan_stays_in_its_sequence(context, kernel):
    plans.check_nan_stays_in_its_sequence(kernel, torch.float16, context.device)


@part("score-changes")
@cases("dtype", [torch.bfloat16, torch.float32], ids=str)
@cases("kernel", ["torch", "triton"])
def test_bias_and_soft_cap(context, kernel, dtype):
    case = plans.CASES["hidden-keys" if REHEARSAL else "window"]
    plans.check_kernel(kernel, case, dtype, context.device, case.score_changes())


@part("score-changes")
@cases("name", ["window", "two-way-window"])
def test_windows_on_flash(context, name):
    plans.check_kernel("flash", plans.CASES[name], torch.float16, context.device)


@part("score-changes")
@cases("dtype, inputs", [(torch.bfloat16, 32), (torch.bfloat16, 36), (torch.float16, 70), (torch.float32, 32)], ids=str)
def test_expert_matmul(context, dtype, inputs):
    rows, weights = (torch.randn(*sizes, device=context.device).to(dtype) for sizes in ((150, inputs), (4, 72, inputs)))
    experts = torch.tensor([0, 3, 3, 3, 4], device=context.device).repeat(30)  # two get no row, and 4 is none
    expected = (weights[experts % 4].float() @ rows.float()[..., None])[..., 0] * (experts < 4)[:, None]
    with mock.patch.object(EXPERTS.oracle, "run", wraps=EXPERTS.oracle.run) as on_host:
        expert_matmul(rows, weights.mT, experts)
        replay, out = context.capture_as_user(lambda: expert_matmul(rows, weights.mT, experts))
    replay()
    assert_same(out.float(), expected, tolerance=TOLERANCE)
    assert on_host.call_count == 1  # the first use's check


def _batches(context):
    return [context.on_device(batch_of(keep_of(lengths))) for lengths in LAYOUTS]


def _compiled(context, eager, mode, kernel="auto"):
    return compiled_copy(
        eager, compiler=context.compiler, kernel=kernel, token_buckets=BUCKETS, strict=True, **MODES[mode]
    )


def _model(context, eager, mode, kernel, tolerance=TOLERANCE):
    model = _compiled(context, eager, mode, kernel)
    run_both(eager, model, _batches(context), tolerance=tolerance)
    stats, within_buckets = ragged_compile.stats(model), len(LAYOUTS) - 1
    assert stats.packed_calls == len(LAYOUTS), stats
    assert stats.replays == within_buckets * {"off": 0, "piecewise": 3, "full": 1}[mode], stats


REHEARSED = dict(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1) if REHEARSAL else {}
MODELS = {"bert": ENCODER | {"num_attention_heads": 1}, "llama": DECODER}
GRAPHS = [
    case for case in itertools.product(MODELS, MODES, ["flash", "triton", "torch"]) if case[1:] != ("full", "torch")
]
REHEARSED_GRAPHS = [*(("llama", mode, "flash") for mode in MODES), ("bert", "full", "triton")]


@part("graphs")
@cases("name, mode, kernel", REHEARSED_GRAPHS if REHEARSAL else GRAPHS)
def test_a_model(context, name, mode, kernel):
    _model(context, stock(name, **MODELS[name]).to(context.device, torch.float16), mode, kernel)


@part("lean-call")
@cases("work_of_a_read", [0, 10**9], ids=["counted", "too-small"])
@cases("name", ["llama"] if REHEARSAL else MODELS)
def test_the_default_on_changing_batches(context, name, work_of_a_read):
    context.gpu.work_of_a_read = work_of_a_read
    eager = stock(name, **MODELS[name] | REHEARSED).to(context.device, torch.float16)
    model = compiled_copy(eager, compiler=context.compiler, token_buckets=BUCKETS, strict=True)
    keeps = [keep_of(lengths, side=side) for lengths in LAYOUTS[:3] for side in ("right", "left")] + [with_holes()]
    run_both(eager, model, [context.on_device(batch_of(keep)) for keep in keeps[-2 * REHEARSAL :]], tolerance=TOLERANCE)
    stats = ragged_compile.stats(model)
    assert stats.replays == stats.calls and ("too-small" in stats.fallbacks) == bool(work_of_a_read), stats


@part("lean-call")
def test_the_planning_kernel(context):
    for rows, columns in [(3, 20)] if REHEARSAL else [(3, 20), (70, 130), (5, 1500)]:
        plans.check_device_planner(context.gpu, context.device, rows, columns)


@part("safety")
@cases("mode, kernel", [("piecewise", "flash"), ("full", "flash"), *[("full", "auto")] * (not REHEARSAL)])
def test_threads_and_streams(context, mode, kernel):
    eager = Encoder().to(context.device, torch.float16)
    model, given = (
        _compiled(context, eager, mode, kernel),
        _batches(context) * (2 if REHEARSAL else 40),
    )
    context.synchronize()

    def call(batch):
        with torch.no_grad(), context.new_stream():
            return model(**batch)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, given))
    context.synchronize()
    for got, batch in zip(results, given, strict=True):
        assert_same(got, eager(**batch), real_of(batch), TOLERANCE)


@part("safety")
@cases("mode", ["piecewise", "full"])
def test_warm_up_and_then_moved_weights(context, mode):
    eager = Encoder().to(context.device, torch.float16)
    model, given = _compiled(context, eager, mode, "flash"), _batches(context)
    ragged_compile.warmup(model, **given[0])
    warmed = ragged_compile.stats(model)
    run_both(eager, model, given, tolerance=TOLERANCE)
    assert ragged_compile.stats(model).captures == warmed.captures > 0
    for each in (eager, model):
        each.token.weight.data = each.token.weight.data * -1
    run_both(eager, model, given, tolerance=TOLERANCE)


def _state(context, kernel):
    unit = 1 if REHEARSAL else 8
    state = ragged_compile.AttentionState(
        4, 72, kernel=kernel, device=context.device, max_tokens=64 * unit, max_segments=4
    )
    q, k, v = torch.randn(3, 64 * unit, 4, 72, dtype=torch.bfloat16, device=context.device)
    state.plan([0, 3])
    state.run(q, k, v)
    replay, out = context.capture_as_user(lambda: state.run(q, k, v))
    for lengths in ([16] * 4, [12, 7, 4, 3], [24, 2, 0, 0], [1], []):
        lengths = [length * unit for length in lengths]
        state.plan([0, *itertools.accumulate(lengths)])
        replay()
        plans.assert_attends(out, q, k, v, lengths)


@part("attention-state")
@cases("kernel", ["triton", "flash"])
def test_attention_state_in_a_users_graph(context, kernel):
    _state(context, kernel)


@pytest.fixture(params=[pytest.param(name, marks=part(name)) for name in ("flashinfer", "flashinfer-fa3")])
def backend(context, request):
    """Its checks are all in bf16, with heads that pad to 128, so that one module is built."""
    with context.flashinfer():
        yield request.param


@cases("head_dim", [72, 128])
def test_flashinfer_on_every_layout(context, backend, head_dim):
    _layouts(context, backend, torch.bfloat16, head_dim=head_dim)


def test_flashinfer_keeps_nan_in_its_sequence(context, backend):
    plans.check_nan_stays_in_its_sequence(backend, torch.bfloat16, context.device)


def test_flashinfer_in_a_model(context, backend):
    eager = Encoder(width=72, heads=1).to(context.device, torch.bfloat16)
    for mode in MODES if backend == "flashinfer" else ("off", "piecewise"):
        _model(context, eager, mode, backend, 0.15)


@part("flashinfer")
def test_flashinfer_in_a_users_graph(context):
    with context.flashinfer():
        _state(context, "flashinfer")
