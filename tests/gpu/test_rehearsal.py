"""The rehearsal of `make gpu-check`, so that no GPU minute is lost to a typo."""

import subprocess
import sys

import pytest

from gpu_check.parts import PARTS
from gpu_check.report import read_results


def gpu_check(folder, *arguments):
    command = [sys.executable, "-m", "gpu_check", "--rehearse", "--out", str(folder), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("speed", [False, True], ids=["correctness", "speed"])
def test_every_part_passes_its_rehearsal(speed, tmp_path):
    pytest.importorskip("flashinfer")
    parts = [part for part in PARTS if part.startswith("speed") == speed]
    parts = [part for part in parts if not part.endswith("-one-row") or "-bert-" in part]  # the same code again
    finished = gpu_check(tmp_path, "--here", *parts)
    report = (tmp_path / "report.txt").read_text()
    assert finished.returncode == 0, finished.stderr
    for part in parts:
        assert {result["status"] for result in read_results(tmp_path, part)} == {"passed"}, report
    assert "rehearsal" in report and "torch 2." in report and "skipped not run" in report


def test_a_part_that_hangs_fails_alone_and_earlier_results_stay(tmp_path):
    assert gpu_check(tmp_path, "attention-state").returncode == 0
    assert gpu_check(tmp_path, "kernels", "graphs", "--limit", "0.01").returncode == 1
    report = (tmp_path / "report.txt").read_text()
    assert "2 passed, 2 failed" in report and report.count("it was stopped") == 2
