"""torch's varlen flash and FlashInfer, on stand-ins for their compiled code; and the choice among kernels."""

import logging
import unittest

import pytest
import torch

import ragged_compile
from ragged_compile.kernels.attention import dispatch, flashinfer_prefill, varlen_flash
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.registry import Choice
from ragged_compile.ops import attention
from tests.support.checks import check_packs, compiled_copy, run_both
from tests.support.models import Encoder, batches
from tests.support.plans import CASES, SEGMENT_CASES, cached, check_kernel, check_nan_stays_in_its_sequence, padding


@pytest.fixture(params=["flash", "flashinfer", "flashinfer-fa3"])
def kernel(request, gpu):
    if request.param != "flash":
        request.getfixturevalue("flashinfer")
    return request.param


@pytest.mark.parametrize("name", SEGMENT_CASES)
def test_every_layout(kernel, name):
    check_kernel(kernel, CASES[name], torch.float16, head_dim=64)


@pytest.mark.parametrize("sizes", [dict(head_dim=72), dict(head_dim=32), dict(head_dim=20, value_dim=36)])
def test_head_sizes_are_zero_padded_with_the_true_scale(kernel, sizes):
    check_kernel(kernel, CASES["full"], torch.bfloat16, **sizes)


def test_nan_stays_in_its_sequence(kernel):
    check_nan_stays_in_its_sequence(kernel, torch.float16)


def test_windows_go_to_a_library_kernel_where_it_agrees_exactly(kernel):
    check_kernel(kernel, CASES["window"], torch.float16)
    if kernel == "flash":
        check_kernel(kernel, CASES["two-way-window"], torch.float16)
    else:
        with pytest.raises(RuntimeError, match="no right edge"):
            check_kernel(kernel, CASES["two-way-window"], torch.float16)


def test_misaligned_rows_are_copied(kernel):
    case = padding([5, 3])
    q, k, v = (x[..., 1:] for x in case.operands(head_dim=65, dtype=torch.float16))
    out, expected = (attention.run(q, k, v, *case.plan(), 0.1, name)[0] for name in (kernel, "torch"))
    torch.testing.assert_close(out, expected, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("full", dict(dtype=torch.float32), "fp16 and bf16, not torch.float32"),
        ("full", dict(dtype=torch.float16, head_dim=264), "up to 256"),
        ("backwards", dict(dtype=torch.float16), "whole, causal or sliding segments"),
    ],
)
def test_a_named_kernel_that_cannot_serve_says_what_to_do(kernel, name, settings, message):
    with pytest.raises(RuntimeError, match=f"{message}.*kernel='auto'"):
        check_kernel(kernel, CASES[name], **settings)


def test_a_named_kernel_raises_through_a_model(monkeypatch):
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        compiled_copy(Encoder(), kernel="flash")(**batches()[0])
    monkeypatch.setattr(flashinfer_prefill, "_installed", lambda: False)
    with pytest.raises(RuntimeError, match="pip install flashinfer-python"):
        compiled_copy(Encoder(), kernel="flashinfer")(**batches()[0])


def chosen(name, dtype, head_dim=64):
    q, k, v = CASES[name].operands(dtype=dtype, head_dim=head_dim)
    willing, passed_over = dispatch.FORWARD.candidates(
        AttentionCall.of(q, k, v, Plan.of(*CASES[name].plan()), 1.0, q, None)
    )
    return Choice(willing[0], passed_over)


def test_the_fixed_order_takes_the_first_kernel_that_fits(gpu):
    assert chosen("full", torch.bfloat16).kernel.name == "flash"
    assert chosen("window", torch.bfloat16).kernel.name == "flash"
    assert chosen("backwards", torch.bfloat16).kernel.name == "triton"
    assert chosen("full", torch.float32).kernel.name == "triton"
    assert chosen("full", torch.float16, head_dim=512).kernel.name == "efficient"
    gpu.capability = (7, 5)
    assert chosen("full", torch.float16).kernel.name == chosen("window", torch.float32).kernel.name == "efficient"
    assert chosen("backwards", torch.float16).kernel.name == chosen("full", torch.bfloat16).kernel.name == "torch"


def test_auto_takes_flashinfer_only_once_it_is_built(flashinfer, monkeypatch, tmp_path):
    from flashinfer.jit import env

    monkeypatch.setattr(env, "FLASHINFER_JIT_DIR", tmp_path)
    assert "minutes" in chosen("full", torch.float16).passed_over["flashinfer-fa3"]
    name = "batch_prefill_with_kv_cache_dtype_q_f16_dtype_kv_f16_dtype_o_f16_dtype_idx_i32"
    name += "_head_dim_qk_64_head_dim_vo_64_posenc_0_use_swa_False_use_logits_cap_False_f16qk_False_sm90"
    (tmp_path / name).mkdir()
    (tmp_path / name / f"{name}.so").touch()
    flashinfer_prefill._is_built.cache_clear()
    assert chosen("full", torch.float16).kernel.name == "flashinfer-fa3"
    assert not flashinfer_prefill._is_built("fa2", torch.float16, 64, False)
    flashinfer_prefill._is_built.cache_clear()
    assert not flashinfer


def test_naming_flashinfer_announces_its_build(flashinfer):
    flashinfer_prefill._announce_build.cache_clear()
    with unittest.TestCase().assertLogs("ragged_compile", logging.WARNING) as logs:
        check_kernel("flashinfer", CASES["full"], torch.float16)
    assert "takes minutes" in logs.output[0]


def test_flashinfer_plans_once_per_batch_and_shares_its_workspace(flashinfer):
    model = Encoder(layers=3).half()
    check_packs(model, batches(), kernel="flashinfer", cudagraphs="off", tolerance=2e-2)
    (module,) = flashinfer.values()
    assert module.plans == 3
    check_kernel("flashinfer", CASES["causal"], torch.float16)  # another configuration, so another wrapper
    assert len(dispatch.KERNELS["flashinfer"]._shared) == 2 and len(module.workspaces) == 1


def test_two_live_plans_take_turns_at_one_wrapper(flashinfer):
    cases = [padding([5, 3]), padding([2, 6])]
    plans, operands = [case.plan() for case in cases], cases[0].operands(dtype=torch.float16)
    for plan in plans * 2:
        out, expected = (attention.run(*operands, *plan, 0.1, name)[0] for name in ("flashinfer", "torch"))
        torch.testing.assert_close(out, expected, atol=4e-3, rtol=4e-3)


def test_the_stand_in_catches_the_staging_race(flashinfer, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "fence", lambda: lambda: None)
    monkeypatch.setattr("flashinfer.prefill.torch.cuda.Event.query", lambda _: True)  # Its own fence, from 0.7.8 on.
    check_kernel("flashinfer", padding([5, 3]), torch.float16)
    with pytest.raises(RuntimeError, match="staging buffer"):
        for lengths in [2, 6], [1, 7]:  # Some releases take turns between two buffers.
            check_kernel("flashinfer", padding(lengths), torch.float16)


def wrong(self, call):
    call.out.copy_(call.q)


def crashing(self, *arguments):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(("run", "message"), [(wrong, "disagrees with the oracle"), (crashing, "no kernel image")])
def test_a_kernel_that_fails_its_first_use_is_replaced(gpu, monkeypatch, run, message):
    monkeypatch.setattr(varlen_flash.VarlenFlashKernel, "run", run)
    with pytest.warns(ragged_compile.FallbackWarning, match=message):
        model = check_packs(Encoder(heads=1).half(), batches(), cudagraphs="off", tolerance=2e-2)
    assert ragged_compile.stats(model).fallbacks == {"kernel-failed": 4}
    assert "kernel: triton" in str(ragged_compile.explain(model, **batches()[0]))


def test_a_kernel_that_fails_on_a_later_call_hands_over(gpu, monkeypatch):
    eager = Encoder(heads=1).half()
    model = check_packs(eager, batches()[:1], cudagraphs="off", tolerance=2e-2)
    assert "kernel: flash" in str(ragged_compile.explain(model, **batches()[0]))
    monkeypatch.setattr(varlen_flash.VarlenFlashKernel, "run", crashing)
    with pytest.warns(ragged_compile.FallbackWarning, match="no kernel image"):
        run_both(eager, model, batches()[:1], tolerance=2e-2)
    assert ragged_compile.stats(model).packed_calls >= 2
    assert "kernel: triton" in str(ragged_compile.explain(model, **batches()[0]))


@pytest.mark.parametrize("segments", [65_535, 65_536])
def test_libraries_refuse_more_segments_than_a_grid_has_rows(gpu, segments):
    keep = torch.ones(segments, 1, dtype=torch.bool)
    plan = Plan.of(*attention.plan([keep, keep, keep], [0, segments, 0], torch.device("cpu")))
    q = torch.zeros(segments, 1, 8, dtype=torch.float16)
    willing, _ = dispatch.FORWARD.candidates(AttentionCall.of(q, q, q, plan, 1.0, q, None))
    assert {"flash", "efficient"} & {kernel.name for kernel in willing} == (
        {"flash", "efficient"} if segments % 2 else set()
    )


def test_an_amd_card_is_not_taken_for_a_hopper(flashinfer, gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    gpu.capability = (9, 4)
    choice = chosen("full", torch.bfloat16)
    assert choice.kernel.name == "triton"
    assert all("NVIDIA" in choice.passed_over[name] for name in ("flash", "flashinfer", "flashinfer-fa3", "efficient"))


def test_deterministic_mode_keeps_a_learned_bias_from_atomic_adds(gpu):
    case = CASES["full"]
    q, k, v = case.operands()
    call = AttentionCall.of(q, k, v, Plan.of(*case.plan()), 1.0, q, None)
    call = call._replace(config=call.config._replace(biased=True, trains_bias=True))
    assert dispatch.KERNELS["triton"].refusal(call) is None
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic" in dispatch.KERNELS["triton"].refusal(call)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_prebuilt_wheel_counts_as_built(flashinfer, monkeypatch, tmp_path):
    from flashinfer.jit import env, get_batch_prefill_uri

    half = torch.float16
    name = get_batch_prefill_uri("fa2", half, half, half, torch.int32, 64, 64, 0, False, False, False)
    (tmp_path / name).mkdir()
    (tmp_path / name / f"{name}.so").touch()
    monkeypatch.setattr(env, "FLASHINFER_AOT_DIRS", (tmp_path,))
    assert flashinfer_prefill._is_built.__wrapped__("fa2", half, 64, False)


def test_a_decode_step_with_one_kv_head_gets_a_workspace_that_holds_it(flashinfer, gpu, monkeypatch):
    monkeypatch.setattr(flashinfer_prefill, "_sizes_scratch_by_group", lambda: False)
    gpu.multiprocessors = 132
    check_kernel("flashinfer", cached([1, 1], [9, 5]), torch.float16, heads=48, kv_heads=1, head_dim=128)
    (workspace,) = flashinfer_prefill._workspaces.values()
    assert workspace.numel() >= 48 * (2 * 132) * 64 * 128 * 4  # This is heads x blocks x tile x size, in fp32.
