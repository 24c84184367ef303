"""The Triton kernel: run in the interpreter, and compiled for sm_80 and sm_90."""

import json
import os
import subprocess
import sys

import pytest
import torch

import ragged_compile
from ragged_compile.kernels.attention.triton import device_plan
from ragged_compile.kernels.attention.triton import launch as triton_launch
from tests.ops.test_ops import random_case
from tests.support.checks import check_packs
from tests.support.marks import slow_except
from tests.support.models import Encoder, batches, causal
from tests.support.plans import CASES, check_device_planner, check_kernel, check_nan_stays_in_its_sequence, padding

pytest.importorskip("triton")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thorough
def test_every_layout(name):
    check_kernel("triton", CASES[name], torch.float16, heads=2, kv_heads=1)


@pytest.mark.parametrize("seed", slow_except(range(8), 0, 1, 2))
def test_random_layouts(seed):
    check_kernel("triton", random_case(seed), heads=1, kv_heads=1, head_dim=8)


@pytest.mark.parametrize("seed", slow_except(range(6), 0, 1, 2))
def test_biases_and_soft_caps(seed):
    case = random_case(seed) if seed else CASES["causal"]
    check_kernel(
        "triton", case, torch.float32 if seed else torch.float16, scores=case.score_changes(2), heads=2, head_dim=8
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sizes", [dict(head_dim=32), dict(head_dim=72), dict(head_dim=24, value_dim=40)])
@pytest.mark.thorough
def test_types_and_head_sizes(dtype, sizes):
    check_kernel("triton", padding([37, 2], causal=True, filler=1), dtype, **sizes)


@pytest.mark.parametrize("tiling", [1, 2])
@pytest.mark.parametrize("head_dim", [40, 72])
def test_the_other_tilings(tiling, head_dim, monkeypatch):
    monkeypatch.setattr(triton_launch, "_FIRST", triton_launch.TILINGS.kernels[tiling])
    check_kernel("triton", CASES["window"], torch.float16, heads=1, kv_heads=1, head_dim=head_dim)


def test_the_planner_on_sequences_longer_than_its_blocks(gpu, monkeypatch):
    monkeypatch.setattr(device_plan, "_BLOCKS", (8, 16))
    check_device_planner(gpu, torch.device("cpu"), 3, 19)


@pytest.mark.slow
def test_more_segments_than_one_search_step():
    check_kernel("triton", padding([1] * 130 + [3]), heads=1, kv_heads=1)


def test_nan_stays_in_its_sequence():
    check_nan_stays_in_its_sequence("triton", torch.float16)


def test_a_model_runs_on_it():
    model = check_packs(Encoder(mask=causal, heads=2), batches("left")[:1], kernel="triton")
    assert "kernel: triton" in str(ragged_compile.explain(model, **batches()[0]))


@pytest.mark.parametrize("architecture", [80, pytest.param(90, marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_it_compiles_for_real_gpus(architecture):
    configurations = [("bf16", 64, False), ("fp16", 72, True), ("fp32", 32, False), ("bf16", 256, False)]
    configurations += [("bf16", 64, True, "queries"), ("bf16", 128, True, "keys")]  # the backward
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        "-m",
        "tests.support.triton_build",
        json.dumps([[architecture, *c] for c in configurations]),
    ]
    builds = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    for (type_name, _, _, *backward), build in zip(configurations, builds, strict=True):
        assert build["shared"] <= 99 * 1024 and not build["tf32"]
        assert type_name == "fp32" or build["wgmma" if architecture == 90 and not backward else "mma"]
        assert build["pipelined"]
    assert not builds[0]["spilled"]
