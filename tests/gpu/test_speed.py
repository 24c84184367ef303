"""Runs the GPU benchmark for the report. Each contender's values are checked; no time is."""

import copy

import pytest
import torch

import ragged_compile
from benchmarks.gpu import speed, workloads
from ragged_compile.kernels import registry
from tests.gpu.context import REHEARSAL

pytestmark = pytest.mark.thorough

part, cases = pytest.mark.part, pytest.mark.parametrize
_contenders = {}  # of the latest model, so that its batch sizes share their compiles


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    """In place of the suite's: Dynamo's graphs are kept, and on a GPU kernels are chosen as for users."""
    monkeypatch.setattr(registry, "FIXED_ORDER", REHEARSAL)
    with torch.no_grad():
        yield


@pytest.fixture
def report(record_property):
    return lambda figures: record_property("figures", figures)


def model_cases():
    for name in workloads.MODELS:
        same_code_again = [pytest.mark.slow] * (name != "minilm")
        for rows in (2,) if REHEARSAL else (32, 8, 128):
            yield pytest.param(name, rows, marks=[part(f"speed-{name}"), *same_code_again])
        # One sequence is a compile of its own for every contender, so it is a part of its own.
        yield pytest.param(name, 1, marks=[part(f"speed-{name}-one-row"), pytest.mark.slow])


@cases("name, rows", list(model_cases()))
def test_a_model(context, report, name, rows):
    if name not in _contenders or REHEARSAL:  # each test has a simulator of its own
        _contenders.clear()
        torch._dynamo.reset()
        torch.manual_seed(0)
        _contenders[name] = speed.contenders_for(context, name, workloads.build(name, REHEARSAL, context.device))
    report(speed.model_speed(context, name, _contenders[name], rows))


@part("speed-quick")
def test_minilm_against_eager(context, report):
    torch._dynamo.reset()
    eager = workloads.build("minilm", REHEARSAL, context.device).half()  # Cards before sm_80 have no fast bf16.
    packed = ragged_compile.compile(copy.deepcopy(eager), compiler=context.compiler)
    report(speed.model_speed(context, "minilm", {"eager": eager, "packed": packed}, 2 if REHEARSAL else 128))


@part("speed-kernels")
@cases("width", [16] if REHEARSAL else [256, 4096])
@cases("head_dim, causal", [(64, False), (72, False), (128, True)])
def test_triton_against_flash(context, report, head_dim, causal, width):
    report(speed.kernel_speed(context, head_dim, causal, width))
