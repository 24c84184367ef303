"""Runs a coverage sweep, and writes its page in docs/."""

import argparse
import dataclasses
import fnmatch
import json
import multiprocessing
import multiprocessing.connection
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

from benchmarks.coverage import families, outside, table
from benchmarks.coverage.judge import Result

SWEEPS = {"transformers": (families, "coverage.md"), "outside": (outside, "coverage-outside.md")}
SECONDS_ALLOWED = 400


def _measure_into(models: Any, name: str, pipe: multiprocessing.connection.Connection) -> None:
    pipe.send(models.measure(name))


def sweep(models: Any, names: list[str], workers: int) -> Iterator[Result]:
    """Each model gets a forked process, so that one that hangs or dies costs only itself."""
    models.preload()
    context, waiting, running = multiprocessing.get_context("fork"), names[::-1], {}
    while waiting or running:
        while waiting and len(running) < workers:
            name, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=_measure_into, args=(models, name, theirs))
            process.start()
            theirs.close()
            running[ours] = name, process, time.monotonic() + SECONDS_ALLOWED
        ready = multiprocessing.connection.wait(running, timeout=1)
        for pipe, (name, process, deadline) in list(running.items()):
            if pipe in ready or time.monotonic() > deadline:
                if pipe not in ready:
                    process.kill()
                try:
                    yield pipe.recv()
                except EOFError:
                    yield Result(name, "", "CRASHES", note="its process died or timed out")
                process.join()
                del running[pipe]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("sweep", choices=SWEEPS)
    parser.add_argument("models", nargs="*", help="names or patterns: sweep only these, keeping the others' results")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    (models, page), kept = SWEEPS[args.sweep], Path(f"build/coverage-{args.sweep}.json")
    known = models.names()
    if unknown := [pattern for pattern in args.models if not fnmatch.filter(known, pattern)]:
        parser.error(f"not in this sweep: {', '.join(unknown)}")
    names = list(dict.fromkeys(name for pattern in args.models or "*" for name in fnmatch.filter(known, pattern)))
    results = json.loads(kept.read_text()) if args.models and kept.exists() else {}
    kept.parent.mkdir(exist_ok=True)
    for done, result in enumerate(sweep(models, names, args.workers), 1):
        shares = f"{result.work:.0%} of {result.needed:.0%}" if result.work and result.needed else ""
        print(f"{done}/{len(names)} {result.name} ({result.kind}): {result.verdict} {shares} {result.note}", flush=True)
        results[result.name] = dataclasses.asdict(result)
        kept.write_text(json.dumps(results))
    if results.keys() >= set(known):
        table.write(Path("docs", page), [Result(**results[name]) for name in sorted(known)])
    return any(results[name]["verdict"].isupper() for name in names)


if __name__ == "__main__":
    raise SystemExit(main())
