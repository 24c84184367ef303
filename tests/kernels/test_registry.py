"""The choice among kernels, and the files that it keeps."""

import logging
import unittest.mock

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from ragged_compile.kernels import disk_cache, registry
from ragged_compile.kernels.attention import dispatch
from ragged_compile.kernels.cpu import build
from ragged_compile.kernels.cpu.linear import LINEAR, LinearCall
from ragged_compile.kernels.recurrent import delta_rule
from ragged_compile.ops import linear as linear_ops
from tests.support import recurrence
from tests.support.checks import check_packs, compiled_copy, run_both
from tests.support.models import Encoder, batches


class Doubler(registry.Kernel):
    """Takes `seconds` on a clock of the test's own, so nothing here depends on the machine's speed."""

    clock = 0.0

    def __init__(self, name, seconds, factor=2, refuses=None, needs_build=None):
        self.name, self.seconds, self.factor, self.refuses, self.needs_build = (
            name,
            seconds,
            factor,
            refuses,
            needs_build,
        )
        self.runs = 0

    def refusal(self, call):
        return self.refuses

    def reluctance(self, call):
        return self.needs_build

    def run(self, call):
        self.runs += 1
        Doubler.clock += self.seconds
        return call * self.factor


def doubling(*kernels):
    return registry.Family(
        "doubling",
        kernels,
        Doubler("oracle", 1),
        device=lambda call: call.device,
        configuration=lambda call: call.dtype,
        is_right=lambda kernel, trial: registry.agree(kernel.run(trial), trial * 2),
        size_class=lambda call: len(call) > 100,
    )


X = torch.arange(5.0)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    build.library()
    monkeypatch.setattr(registry, "FIXED_ORDER", False)
    monkeypatch.setattr(registry, "_families", list(registry._families))
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path)
    return tmp_path


@pytest.fixture
def clock(timed, monkeypatch):
    monkeypatch.setattr(registry, "time", unittest.mock.Mock(perf_counter=lambda: Doubler.clock))


def test_the_fastest_right_kernel_wins(clock):
    kernels = Doubler("slow", 3e-3), Doubler("wrong", 1e-5, 3), Doubler("fast", 2e-3), Doubler("unfit", 0, refuses="no")
    with pytest.warns(ragged_compile.FallbackWarning, match="wrong kernel disagrees with the oracle, in doubling"):
        choice = doubling(*kernels).choose(X)
    assert choice.kernel.name == "fast" and [kernel.runs for kernel in kernels[1::2]] == [1, 0]
    assert "slower" in choice.passed_over["slow"] and choice.passed_over["unfit"] == "no"


def test_a_choice_never_changes_and_each_size_class_has_its_own(clock):
    first, second = Doubler("first", 1e-3), Doubler("second", 2e-3)
    family = doubling(first, second)
    assert family.choose(X).kernel is first
    first.seconds, runs = 9e-3, second.runs
    assert family.choose(X[:2]).kernel is first and second.runs == runs
    assert family.choose(X.repeat(50)).kernel is second


def test_a_later_process_checks_the_stored_winner_and_times_nothing(clock, monkeypatch):
    doubling(Doubler("slow", 3e-3), Doubler("fast", 1e-3)).choose(X)
    slow, fast = Doubler("slow", 1e-3), Doubler("fast", 3e-3)
    assert doubling(slow, fast).choose(X).kernel is fast and (slow.runs, fast.runs) == (0, 1)
    with pytest.warns(ragged_compile.FallbackWarning, match="fast kernel disagrees"):
        assert doubling(slow, Doubler("fast", 0, factor=3)).choose(X).kernel is slow
    monkeypatch.setattr(disk_cache, "processor", lambda: "another")
    assert doubling(slow, fast).choose(X).kernel is slow


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: b"slow" + data[4:]])
def test_a_damaged_choice_is_timed_again(clock, timed, damage):
    kernels = Doubler("slow", 3e-3), Doubler("fast", 1e-3)
    doubling(*kernels).choose(X)
    (file,) = timed.iterdir()
    whole, runs = file.read_bytes(), kernels[0].runs
    file.write_bytes(damage(whole))
    assert doubling(*kernels).choose(X).kernel.name == "fast" and kernels[0].runs > runs and file.read_bytes() == whole


def test_a_cache_that_cant_be_written_costs_only_time(clock, timed, monkeypatch):
    (timed / "file").touch()
    monkeypatch.setattr(disk_cache, "folder", lambda: timed / "file" / "ragged")
    assert doubling(Doubler("slow", 3e-3), Doubler("fast", 1e-3)).choose(X).kernel.name == "fast"


def test_a_name_wins_and_no_build_starts_for_a_timing(clock):
    unbuilt = Doubler("unbuilt", 0, needs_build="it takes minutes")
    family = doubling(Doubler("slow", 3e-3), Doubler("fast", 1e-3), unbuilt)
    assert family.choose(X).kernel.name == "fast" and not unbuilt.runs
    assert [family.choose(X, name).kernel.name for name in ("slow", "unbuilt")] == ["slow", "unbuilt"]


def test_deterministic_mode_takes_the_fixed_order(clock):
    family = doubling(Doubler("slow", 3e-3), Doubler("fast", 1e-3))
    assert family.choose(X).kernel.name == "fast"
    torch.use_deterministic_algorithms(True)
    try:
        assert family.choose(X).kernel.name == "slow"
    finally:
        torch.use_deterministic_algorithms(False)


def test_nothing_is_checked_or_timed_during_a_capture(clock, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "seconds", registry._host_seconds)  # the test's own clock
    kernels, chosen = (Doubler("slow", 3e-3), Doubler("fast", 1e-3)), []
    family = doubling(*kernels)
    gpu.capture_as_user(lambda: chosen.append(family.choose(X).kernel.name))
    assert chosen == ["oracle"] and not any(kernel.runs for kernel in kernels)
    assert family.choose(X).kernel.name == "fast"


@pytest.mark.parametrize("kernel", [*LINEAR.kernels, LINEAR.oracle], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("rows", [1, 8, 17, 65, 200])
def test_each_linear_kernel_equals_linear(kernel, rows):
    x, weight = torch.randn(1, rows, 406)[..., ::2], torch.randn(403, 203)
    for bias, finish in ((None, torch.clone), (torch.randn(806)[::2], F.gelu)):
        actual = kernel.run(LinearCall(x, weight, bias, finish is F.gelu))
        torch.testing.assert_close(actual, finish(F.linear(x, weight, bias)), atol=1e-4, rtol=1e-5)
        assert actual.is_contiguous()


@pytest.mark.parametrize("rows, outputs", [(0, 5), (3, 70), (1500, 33), (300, 40_001)])
def test_a_timed_linear_layer_of_any_size(timed, rows, outputs):
    x, weight, bias = torch.randn(rows, 100), torch.randn(outputs, 100), torch.randn(outputs)
    for each in (weight, weight.t().contiguous().t()):
        torch.testing.assert_close(
            linear_ops.linear(x, each, bias, False), F.linear(x, each, bias), atol=1e-4, rtol=1e-4
        )


def test_a_model_runs_on_timed_kernels_and_logs_them(timed, monkeypatch):
    monkeypatch.setattr("ragged_compile._compat.inductor_compile", lambda module, *_: module)
    eager = Encoder(width=12)
    model = compiled_copy(eager, compiler="inductor", strict=True)
    with unittest.TestCase().assertLogs("ragged_compile", logging.INFO) as logs:
        run_both(eager, model, batches())
    assert all(f"kernel for {family}, " in " ".join(logs.output) for family in ("attention", "linear"))
    assert "it was slower on this machine" in str(ragged_compile.explain(model, **batches()[0]))


def test_a_wrong_linear_kernel_is_passed_over(monkeypatch):
    monkeypatch.setattr(LINEAR.kernels[0], "run", lambda call: F.linear(call.x, call.weight))
    x, weight, bias = torch.randn(9, 7), torch.randn(5, 7), torch.randn(5)
    with pytest.warns(ragged_compile.FallbackWarning, match="blas kernel disagrees"):
        torch.testing.assert_close(linear_ops.linear(x, weight, bias, False), F.linear(x, weight, bias))


def test_the_oracle_serves_where_even_the_torch_kernel_is_wrong(monkeypatch):
    monkeypatch.setattr(dispatch.TORCH, "run", lambda call: call.out.zero_())
    with pytest.warns(ragged_compile.FallbackWarning, match="torch kernel disagrees"):
        check_packs(Encoder().double(), batches())


def test_the_oracle_serves_where_a_recurrent_kernel_is_wrong(monkeypatch):
    right = delta_rule.chunked
    monkeypatch.setattr(delta_rule, "chunked", lambda *call: torch.utils._pytree.tree_map(torch.neg, right(*call)))
    with pytest.warns(ragged_compile.FallbackWarning, match="torch kernel disagrees"):
        recurrence.check_mixed_batches(recurrence.Server())
