"""Every kernel against the oracle, and every graph mode against eager."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch

import ragged_compile
from ragged_compile.ops.experts import expert_matmul
from tests.gpu.context import Context
from tests.support import plans
from tests.support.checks import assert_same, compiled_copy, real_of, run_both
from tests.support.models import DECODER, ENCODER, Encoder, batch_of, keep_of, stock

BUCKETS = [16, 32, 64]
LAYOUTS = [9, 8], [1, 31], [4, 4, 4, 4, 4], [20, 30, 7], [2, 3], [40, 40]
MODES = {"off": {"cudagraphs": "off"}, "piecewise": {}, "full": {"cudagraphs": "full", "max_segments": 8}}
TOLERANCE = 5e-2  # fp16 models


def _layouts(context: Context, kernel: str, dtype: torch.dtype, **sizes: int) -> None:
    cases = plans.CASES if kernel in ("torch", "triton") else plans.SEGMENT_CASES
    for name in ["hidden-keys"] if context.rehearsal else cases:
        plans.check_kernel(kernel, cases[name], dtype, context.device, **sizes)


def kernels(context: Context) -> None:
    for kernel in ("torch", "triton", "flash"):
        dtypes = [torch.float16, torch.bfloat16] + [torch.float32] * (kernel != "flash")
        for dtype, head_dim in itertools.product(dtypes, [72] if context.rehearsal else [32, 64, 72, 128]):
            context.check(
                f"{kernel}, {dtype}, head size {head_dim}",
                _layouts,
                context,
                kernel,
                dtype,
                head_dim=head_dim,
            )
        context.check(f"{kernel}, head size 256", _layouts, context, kernel, torch.bfloat16, head_dim=256)
        context.check(
            f"{kernel} confines NaN",
            plans.check_nan_stays_in_its_sequence,
            kernel,
            torch.float16,
            context.device,
        )


def score_changes(context: Context) -> None:
    case = plans.CASES["hidden-keys" if context.rehearsal else "window"]
    for kernel, dtype in itertools.product(("torch", "triton"), (torch.bfloat16, torch.float32)):
        check = plans.check_kernel, kernel, case, dtype, context.device, case.score_changes()
        context.check(f"bias and soft cap, {kernel}, {dtype}", *check)
    if not context.rehearsal:
        for name in ("window", "two-way-window"):
            context.check(
                f"{name}, flash", plans.check_kernel, "flash", plans.CASES[name], torch.float16, context.device
            )
    context.check("expert matmul", _expert_matmul, context)


def _expert_matmul(context: Context) -> None:
    rows, weights = (torch.randn(*sizes, device=context.device).bfloat16() for sizes in ((50, 32), (4, 64, 32)))
    experts = torch.randint(4, (50,), device=context.device)
    expected = (weights[experts].float() @ rows.float()[..., None])[..., 0]
    assert_same(expert_matmul(rows, weights.mT, experts).float(), expected, tolerance=TOLERANCE)


def _batches(context: Context) -> list[dict[str, torch.Tensor]]:
    return [context.on_device(batch_of(keep_of(lengths))) for lengths in LAYOUTS]


def _compiled(context: Context, eager: torch.nn.Module, mode: str, kernel: str = "auto") -> torch.nn.Module:
    return compiled_copy(
        eager, compiler=context.compiler, kernel=kernel, token_buckets=BUCKETS, strict=True, **MODES[mode]
    )


def _model(context: Context, eager: torch.nn.Module, mode: str, kernel: str, tolerance: float = TOLERANCE) -> None:
    model = _compiled(context, eager, mode, kernel)
    run_both(eager, model, _batches(context), tolerance=tolerance)
    stats, within_buckets = ragged_compile.stats(model), len(LAYOUTS) - 1
    assert stats.packed_calls == len(LAYOUTS), stats
    assert stats.replays == within_buckets * {"off": 0, "piecewise": 3, "full": 1}[mode], stats


def graphs(context: Context) -> None:
    models = {
        "bert": stock("bert", **ENCODER | {"num_attention_heads": 1}),
        "llama": stock("llama", **DECODER),
    }
    for (name, eager), mode, kernel in itertools.product(models.items(), MODES, ("flash", "triton", "torch")):
        rehearsed = (name, kernel) == ("llama", "flash") or (name, mode, kernel) == ("bert", "full", "triton")
        if (mode, kernel) != ("full", "torch") and (rehearsed or not context.rehearsal):
            context.check(
                f"{name}, {mode}, {kernel}",
                _model,
                context,
                eager.to(context.device, torch.float16),
                mode,
                kernel,
            )


def _threads_and_streams(context: Context, eager: torch.nn.Module, mode: str) -> None:
    model, given = (
        _compiled(context, eager, mode, "flash"),
        _batches(context) * (2 if context.rehearsal else 40),
    )
    context.synchronize()

    def call(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.no_grad(), context.new_stream():
            return model(**batch)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, given))
    context.synchronize()
    for got, batch in zip(results, given, strict=True):
        assert_same(got, eager(**batch), real_of(batch), TOLERANCE)


def _warm_then_move_weights(context: Context, eager: torch.nn.Module, mode: str) -> None:
    model, given = _compiled(context, eager, mode, "flash"), _batches(context)
    ragged_compile.warmup(model, **given[0])
    warmed = ragged_compile.stats(model)
    run_both(eager, model, given, tolerance=TOLERANCE)
    assert ragged_compile.stats(model).captures == warmed.captures > 0
    for each in (eager, model):
        each.token.weight.data = each.token.weight.data * -1
    run_both(eager, model, given, tolerance=TOLERANCE)


def safety(context: Context) -> None:
    for mode in ("piecewise", "full"):
        eager = Encoder().to(context.device, torch.float16)
        context.check(f"threads and streams, {mode}", _threads_and_streams, context, eager, mode)
        context.check(f"warm-up, then moved weights, {mode}", _warm_then_move_weights, context, eager, mode)


def _state(context: Context, kernel: str) -> None:
    unit = 1 if context.rehearsal else 8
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


def attention_state(context: Context) -> None:
    for kernel in ("triton", "flash"):
        context.check(f"in a user's graph, {kernel}", _state, context, kernel)


def _flashinfer(context: Context, kernel: str) -> None:
    """Everything is bf16 with heads that pad to 128, so that one module is built."""
    with context.flashinfer():
        for head_dim in (72, 128):
            context.check(f"head size {head_dim}", _layouts, context, kernel, torch.bfloat16, head_dim=head_dim)
        context.check("confines NaN", plans.check_nan_stays_in_its_sequence, kernel, torch.bfloat16, context.device)
        eager = Encoder(width=72, heads=1).to(context.device, torch.bfloat16)
        for mode in MODES if kernel == "flashinfer" else ("off", "piecewise"):
            context.check(f"a model, {mode}", _model, context, eager, mode, kernel, 0.15)
        if kernel == "flashinfer":
            context.check("AttentionState in a user's graph", _state, context, kernel)


def flashinfer(context: Context) -> None:
    _flashinfer(context, "flashinfer")


def flashinfer_fa3(context: Context) -> None:
    _flashinfer(context, "flashinfer-fa3")
