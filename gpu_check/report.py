"""Writes the one report, from the results that the parts have recorded so far."""

import collections
import importlib.metadata
import json
import platform
import textwrap
from pathlib import Path
from typing import Any

import torch


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _device(rehearsal: bool) -> str:
    if rehearsal:
        return "NONE. This is a rehearsal on the CPU's simulator, and its times mean nothing."
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()}, sm_{major}{minor}, CUDA {torch.version.cuda}"


def results_file(folder: Path, part: str) -> Path:
    return folder / f"{part}.jsonl"


def read_results(folder: Path, part: str) -> list[dict[str, str]]:
    path = results_file(folder, part)
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a killed part may leave half a line


def write_report(
    folder: Path, parts: list[str], on_request: dict[str, str], rehearsal: bool
) -> collections.Counter[str]:
    packages = "ragged-compile", "torch", "triton", "transformers", "flashinfer-python"
    versions = ", ".join([f"Python {platform.python_version()}", *(f"{name} {_version(name)}" for name in packages)])
    totals: collections.Counter[str] = collections.Counter()
    body = []
    for part in parts:
        results = read_results(folder, part)
        body += ["", part] if results else []
        for result in results:
            totals[result["status"]] += 1
            body.append(f"  {result['status']:8}{result['name']}")
            body += [textwrap.indent(result["detail"].rstrip(), " " * 12)] * bool(result["detail"])
    if left_out := [part for part in parts if not read_results(folder, part)]:
        body += ["", f"Not run: {', '.join(left_out)}"]
        body += [f"  {part}: {why}" for part, why in on_request.items() if part in left_out]
    head = ["ragged_compile GPU check", f"Device: {_device(rehearsal)}", versions, verdict(totals)]
    (folder / "report.txt").write_text("\n".join(head + body) + "\n", encoding="utf-8")
    return totals


def summary(totals: collections.Counter[str]) -> str:
    return ", ".join(f"{totals[status]} {status}" for status in ("passed", "failed", "skipped"))


def verdict(totals: collections.Counter[str]) -> str:
    word = "PASSED" if totals["passed"] and not totals["failed"] else "FAILED"
    return f"Verdict: {word} ({summary(totals)})"


def append_result(folder: Path, part: str, name: str, status: str, detail: str) -> None:
    with results_file(folder, part).open("a", encoding="utf-8") as file:
        print(json.dumps({"part": part, "name": name, "status": status, "detail": detail}), file=file)


class PartPlugin:
    """Makes pytest run one part's tests, and record each result as it comes."""

    def __init__(self, folder: Path, part: str) -> None:
        self._folder, self._part = folder, part

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if any(mark.args == (self._part,) for mark in item.iter_markers("part"))]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            detail = dict(report.user_properties).get("figures", "") if report.passed else report.longreprtext
            name = report.head_line.removeprefix("test_")
            append_result(
                self._folder, self._part, name, report.outcome, report.longrepr[2] if report.skipped else detail
            )
