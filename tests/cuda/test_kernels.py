"""The Triton kernels as the real JIT compiles them for an H100, and the real flash-linear-attention."""

import logging
import os
import subprocess
import sys
import unittest

import pytest
import torch
from triton.runtime.jit import JITFunction

from ragged_compile.kernels import registry
from ragged_compile.kernels.recurrent import delta_rule, fla
from ragged_compile.kernels.recurrent.plan import RecurrentPlan
from ragged_compile.ops import attention
from tests.null_gpu import device
from tests.support import plans
from tests.support.recurrence import delta_inputs
from tests.support.triton_build import spilled_bytes

CASE, slow = plans.padding([70, 1, 130], filler=7), pytest.mark.slow


@pytest.fixture
def compiled(monkeypatch):
    """The attention kernels that the test launches, by their hashes."""
    kernels, run = {}, JITFunction.run

    def spy(*arguments, **settings):
        kernel = run(*arguments, **settings)
        return kernels.setdefault(kernel.hash, kernel) if kernel.name.startswith("attention") else kernel

    monkeypatch.setattr(JITFunction, "run", spy)
    return kernels


def attend(dtype, head_dim, trains=False, **scores):
    operands = [x.requires_grad_(trains) for x in CASE.operands(9, 3, head_dim, dtype, device.DEVICE)]
    with torch.enable_grad():
        out, _ = attention.run(*operands, *CASE.plan(device.DEVICE), 0.1, "triton", trains=trains, **scores)
        if trains:
            out.backward(torch.ones_like(out))


@pytest.mark.parametrize("head_dim", [72, *(pytest.param(size, marks=slow) for size in (32, 40, 64, 80, 96, 128))])
def test_every_tiling_and_the_backward_are_pipelined_on_tensor_cores_with_no_spill(compiled, head_dim, monkeypatch):
    monkeypatch.setattr(registry, "FIXED_ORDER", False)
    monkeypatch.setattr(registry.disk_cache.CachedFile, "read", lambda self: None)
    with unittest.TestCase().assertLogs("ragged_compile", logging.INFO) as logs:
        attend(torch.bfloat16, head_dim, trains=True)
    assert len(compiled) == 3 + 2 and any("chose the tiling" in line for line in logs.output)
    for kernel in compiled.values():
        assert not spilled_bytes(kernel) and kernel.metadata.shared <= 99 * 1024
        assert "wgmma" in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"]


@slow
@pytest.mark.parametrize("head_dim", [32, 64, 72, 128])
def test_a_learned_bias_and_dropout_spill_nothing(compiled, head_dim):
    places = {name: x.to(device.DEVICE) for name, x in CASE.score_changes().items() if name.endswith("places")}
    bias = torch.zeros(1, 9, 130, 130, dtype=torch.bfloat16, device=device.DEVICE, requires_grad=True)
    attend(torch.bfloat16, head_dim, True, bias=bias, dropout=0.1, seed=plans.seeds().cuda(), **places)
    assert [spilled_bytes(kernel) for kernel in compiled.values()] == [0] * 3


@slow
@pytest.mark.parametrize("head_dim", [40, 128])
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_fp32_takes_tensor_cores_where_torch_allows_it(compiled, precision, head_dim):
    torch.set_float32_matmul_precision(precision)
    try:
        attend(torch.float32, head_dim, trains=True)
    finally:
        torch.set_float32_matmul_precision("highest")
    found = [("tf32" in kernel.asm["ptx"], spilled_bytes(kernel)) for kernel in compiled.values()]
    assert found == [(precision == "high", 0)] * 3


@slow
def test_flash_linear_attention_takes_our_calls_and_never_waits():
    inputs = delta_rule.Inputs(*(x.to(device.DEVICE, torch.bfloat16) for x in delta_inputs(80)))
    state = torch.zeros(2, 4, 16, 32, device=device.DEVICE)

    def prefill(lengths):
        plan = RecurrentPlan(torch.tensor([0, lengths[0]]), torch.tensor(lengths))
        with device.Values(), device.traced() as trace:
            out, final = fla.FlaKernel().run(delta_rule.DeltaCall(inputs, state, True, plan))
        assert (out.shape, final.shape) == (inputs.v.shape, state.shape)
        return trace

    prefill([70, 10])
    trace = prefill([67, 13])
    assert any("chunk_gated_delta" in event for event in trace.launches) and not trace.syncs, trace
    step = delta_rule.DeltaCall(delta_rule.Inputs(*(x[:2] for x in inputs)), state, True, None)
    assert fla.FlaKernel().run(step)[1].shape == state.shape


@slow
def test_flash_linear_attention_gives_the_recurrences_values():
    plain = {name: given for name, given in os.environ.items() if name not in ("LD_PRELOAD", "LD_LIBRARY_PATH")}
    subprocess.run([sys.executable, "-m", "tests.cuda.fla_values"], env=plain | {"TRITON_INTERPRET": "1"}, check=True)
