"""The launcher of `make gpu-check`. The checks themselves are rehearsed by the other files here."""

import subprocess
import sys

import pytest

from gpu_check.report import read_results

pytestmark = pytest.mark.thorough


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def gpu_check(folder, *arguments):
    return python("-m", "gpu_check", "--rehearse", "--out", str(folder), *arguments)


def test_each_check_is_in_one_part_and_no_part_is_empty():
    script = """
import sys
sys.argv.append("--rehearse")
import pytest
from gpu_check.__main__ import PARTS
class Census:
    def pytest_collection_finish(self, session):
        checks = [item for item in session.items if item.path.name != "test_rehearsal.py"]
        self.parts = [[mark.args[0] for mark in item.iter_markers("part")] for item in checks]
assert pytest.main(["tests/gpu", "--co", "-q", "-m", ""], plugins=[census := Census()]) == 0
assert {len(parts) for parts in census.parts} == {1} and {part for (part,) in census.parts} == set(PARTS)
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


def test_a_part_that_hangs_fails_alone_and_earlier_results_stay(tmp_path):
    assert gpu_check(tmp_path, "attention-state", "--here").returncode == 0
    assert [result["status"] for result in read_results(tmp_path, "attention-state")] == ["passed"] * 2
    assert gpu_check(tmp_path, "kernels", "graphs", "--limit", "0.01").returncode == 1
    report = (tmp_path / "report.txt").read_text()
    assert "Verdict: FAILED (2 passed, 2 failed" in report and report.count("it was stopped") == 2
    assert "rehearsal" in report and "torch 2." in report and "Not run: quick-models" in report
