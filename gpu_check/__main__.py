"""Runs every kernel and graph mode against the oracle, then the benchmark, and writes one report.

It needs a CUDA device and no network. Each part runs in a process of its own, so one that fails or hangs
doesn't stop the others. Parts that are run later, into the same folder, join the same report.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = str(int("--rehearse" in sys.argv))  # before torch imports Triton
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch

from benchmarks.gpu.workloads import MODELS
from gpu_check.report import PartPlugin, append_result, read_results, results_file, summary, write_report

# Each marks some tests in tests/gpu. Correctness comes first, and each is sized to finish within the time limit.
PARTS = [
    *("kernels", "score-changes", "graphs", "safety", "attention-state", "caches", "recurrent-state", "backward"),
    *("flashinfer", "flashinfer-fa3", "speed-kernels"),
    *(f"speed-{name}{suffix}" for name in MODELS for suffix in ("", "-one-row")),
]
ON_REQUEST = {"flashinfer-fa3": "its build takes about 20 CPU-minutes; name it to run it"}


def run_here(part: str, args: argparse.Namespace) -> None:
    tests = Path(__file__).parents[1] / "tests" / "gpu"
    flags = ["-v", "--tb=short", "-m", "", "-p", "no:cacheprovider"]
    status = pytest.main([str(tests), *flags], plugins=[PartPlugin(args.out, part)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        append_result(args.out, part, "the rest of the part", "failed", f"pytest ended with {status!r}")


def run_apart(part: str, args: argparse.Namespace) -> None:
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
    try:
        status = subprocess.run(command, timeout=args.limit).returncode
        problem = f"its process ended with status {status}" if status else ""
    except subprocess.TimeoutExpired:
        problem = f"it was stopped after {args.limit:g} s; compiled code is cached, so a second run gets further"
    if problem:
        append_result(args.out, part, "the rest of the part", "failed", problem)


def main() -> int:
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the report's folder")
    parser.add_argument("--limit", type=float, default=470, help="seconds allowed for each part")
    parser.add_argument("--rehearse", action="store_true", help="run tiny sizes on the CPU's simulator")
    parser.add_argument("--here", action="store_true", help="run the parts in this process, for a debugger")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device; --rehearse tries the script on the CPU")

    args.out = args.out / "rehearsal" if args.rehearse and args.out == parser.get_default("out") else args.out
    args.out.mkdir(parents=True, exist_ok=True)
    for part in args.parts or PARTS:
        results_file(args.out, part).unlink(missing_ok=True)
        if not args.parts and part in ON_REQUEST:
            append_result(args.out, part, "the whole part", "skipped", ON_REQUEST[part])
        else:
            (run_here if args.here else run_apart)(part, args)
        totals = write_report(args.out, PARTS, args.rehearse)
    if args.here:
        return 0  # failures are in the results; a status is for a crash
    print(f"Report: {args.out / 'report.txt'} ({summary(totals)})")
    return any(result["status"] == "failed" for part in args.parts or PARTS for result in read_results(args.out, part))


if __name__ == "__main__":
    sys.exit(main())
