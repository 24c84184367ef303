"""Checks the GPU path against plain definitions and eager, times it, and writes one report with a verdict.

It needs a CUDA device and no network. By default it runs the stage `quick`, which suits one T4 with two cores and stops
after 9 minutes. `all` adds three more stages, of at most 5, 9 and 9 minutes. A stage's parts compile side by side, each
in a process of its own, so one that fails or hangs stops no other. Times are taken with the device otherwise idle.
Stages or parts that are run later, into the same folder, join the same report.
"""

import argparse
import collections
import functools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["TRITON_INTERPRET"] = str(int("--rehearse" in sys.argv))  # before torch imports Triton
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch

from benchmarks.gpu.workloads import MODELS
from gpu_check.device_lock import sharing_the_device
from gpu_check.report import PartPlugin, append_result, read_results, results_file, summary, verdict, write_report

# Each part marks some tests in tests/gpu.
STAGES = {
    "quick": ["quick-models", "quick-kernels", "speed-quick"],
    "first": ["kernels", "lean-call", "safety", "attention-state", "speed-kernels", "speed-minilm", "speed-bert"],
    "second": ["graphs", "score-changes", "caches", "recurrent-state", "backward", "flashinfer", "speed-qwen3"],
    "third": ["speed-modernbert", "speed-vit", *(f"speed-{name}-one-row" for name in MODELS)],
}
SECONDS = {"quick": 540, "first": 290, "second": 540, "third": 540}
CHECKS_SHARE = 0.8  # of a stage's time. Timings wait for the checks to end, so those are stopped first.
ON_REQUEST = {"flashinfer-fa3": "its build takes about 20 CPU-minutes; name it to run it"}
PARTS = [*(part for parts in STAGES.values() for part in parts), *ON_REQUEST]


def run_here(part: str, args: argparse.Namespace) -> None:
    tests = Path(__file__).parents[1] / "tests" / "gpu"
    flags = ["-v", "--tb=short", "-m", "", "-p", "no:cacheprovider"]
    status = pytest.main([str(tests), *flags], plugins=[PartPlugin(args.out, part)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        append_result(args.out, part, "the rest of the part", "failed", f"pytest ended with {status!r}")


def run_apart(args: argparse.Namespace, start: float, seconds: float, part: str) -> None:
    deadline = start + seconds * (1 if part.startswith("speed-") else CHECKS_SHARE)
    command = [
        sys.executable,
        "-m",
        "gpu_check",
        part,
        "--here",
        "--out",
        str(args.out),
        *["--rehearse"] * args.rehearse,
    ]
    with sharing_the_device(args.out) as shared, (args.out / f"{part}.log").open("w") as log:
        try:
            limit = deadline - time.monotonic()
            status = subprocess.run(command, stdout=log, stderr=log, timeout=limit, **shared).returncode
            problem = f"its process ended with status {status}; see {log.name}" if status else ""
        except subprocess.TimeoutExpired:
            problem = "it was stopped at its stage's limit; compiled code is cached, so a second run gets further"
    if problem:
        append_result(args.out, part, "the rest of the part", "failed", problem)
    print(
        f"{part}: {summary(collections.Counter(each['status'] for each in read_results(args.out, part)))}", flush=True
    )


def run_stage(parts: list[str], seconds: float, args: argparse.Namespace) -> None:
    for part in parts:
        results_file(args.out, part).unlink(missing_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(functools.partial(run_apart, args, time.monotonic(), args.limit or seconds), parts))


def main() -> int:
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(["all", *STAGES, *PARTS]))
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the report's folder")
    parser.add_argument("--limit", type=float, help="seconds allowed for each stage, or for the parts named")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="parts at a time (one for each core)")
    parser.add_argument("--rehearse", action="store_true", help="run tiny sizes on the CPU's simulator")
    parser.add_argument("--here", action="store_true", help="run the parts in this process, for a debugger")
    args = parser.parse_args()
    args.parts = [each for part in args.parts or ["quick"] for each in (STAGES if part == "all" else [part])]
    if unknown := [part for part in args.parts if part not in (*STAGES, *PARTS)]:
        parser.error(f"unknown part {unknown[0]!r}; the stages and parts are {', '.join([*STAGES, *PARTS])}")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device; --rehearse tries the script on the CPU")

    args.out = args.out / "rehearsal" if args.rehearse and args.out == parser.get_default("out") else args.out
    args.out.mkdir(parents=True, exist_ok=True)
    stages = [(STAGES[name], SECONDS[name]) for name in args.parts if name in STAGES]
    stages += [(named, max(SECONDS.values()))] if (named := [part for part in args.parts if part in PARTS]) else []
    ran = [part for parts, _ in stages for part in parts]
    if args.here:
        for part in ran:
            results_file(args.out, part).unlink(missing_ok=True)
            run_here(part, args)
        return 0  # failures are in the results; a status is for a crash
    for parts, seconds in stages:
        run_stage(parts, seconds, args)
        totals = write_report(args.out, PARTS, ON_REQUEST, args.rehearse)
        print(f"{verdict(totals)}\nThe report to attach: {args.out / 'report.txt'}", flush=True)
    return any(result["status"] == "failed" for part in ran for result in read_results(args.out, part))


if __name__ == "__main__":
    sys.exit(main())
