"""Sweeps the families of the installed transformers that take a padding mask, and writes docs/coverage.md."""

import argparse
import collections
import dataclasses
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

import torch
import transformers

from benchmarks.coverage import families
from benchmarks.coverage.measure import Result, measure

RESULTS, PAGE, MARKER = Path("build/coverage.json"), Path("docs/coverage.md"), "## Results\n"
VERDICTS = "packs", "if asked", "partly", "padded", "WRONG", "CRASHES"
SECONDS_ALLOWED = 240


def _measure_into(family: str, pipe: multiprocessing.connection.Connection) -> None:
    pipe.send(measure(family))


def sweep(names: list[str], workers: int) -> Iterator[Result]:
    """Each family gets a forked process, so that one that hangs or dies costs only itself."""
    measure("bert")  # the children inherit its imports
    context, waiting, running = multiprocessing.get_context("fork"), names[::-1], {}
    while waiting or running:
        while waiting and len(running) < workers:
            family, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=_measure_into, args=(family, theirs))
            process.start()
            theirs.close()
            running[ours] = family, process, time.monotonic() + SECONDS_ALLOWED
        ready = multiprocessing.connection.wait(running, timeout=1)
        for pipe, (family, process, deadline) in list(running.items()):
            if pipe in ready or time.monotonic() > deadline:
                if pipe not in ready:
                    process.kill()
                try:
                    yield pipe.recv()
                except EOFError:
                    yield Result(family, families.kind_of(family), "CRASHES", note="its process died or timed out")
                process.join()
                del running[pipe]


def table(results: list[Result]) -> str:
    built = [result for result in results if result.verdict in VERDICTS]
    counts = collections.Counter(result.verdict for result in built)
    lines = [
        f"transformers {transformers.__version__}, torch {torch.__version__}. "
        f"Of {len(built)} families that run eagerly, "
        f"**{counts['packs']} pack fully ({counts['packs'] / len(built):.0%})**, "
        f"{counts['if asked']} more do if asked, {counts['partly']} pack partly and "
        f"{counts['padded']} run padded. {counts['WRONG']} are wrong and {counts['CRASHES']} crash.",
        "",
        "| family | input | matches eager | verdict | linear work | real tokens' share | left padded because |",
        "|---|---|---|---|---|---|---|",
    ]
    for r in built:
        work, needed = ("" if share is None else f"{share:.0%}" for share in (r.work, r.needed))
        matches = "no" if r.verdict.isupper() else "yes"
        lines.append(f"| {r.family} | {r.kind} | {matches} | {r.verdict} | {work} | {needed} | {_as_text(r.note)} |")
    lines += ["", "## Not built", "", "These didn't build small, or didn't run eagerly on the sweep's inputs.", ""]
    by_error = collections.defaultdict(list)
    for result in results:
        if result.verdict not in VERDICTS:
            by_error["too large" if "parameters" in result.note else result.note.partition(":")[0]].append(
                result.family
            )
    return "\n".join([*lines, *(f"- {error}: {', '.join(names)}" for error, names in sorted(by_error.items())), ""])


def _as_text(note: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|])", r"\\\1", note)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("families", nargs="*", help="sweep only these, keeping the others' last results")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    known = [family for family in families.MODEL_MAPPING_NAMES if families.masked_input(family)]
    if unknown := set(args.families) - set(known):
        parser.error(f"not families that take a padding mask: {', '.join(sorted(unknown))}")
    results = {} if not (args.families and RESULTS.exists()) else json.loads(RESULTS.read_text())
    RESULTS.parent.mkdir(exist_ok=True)
    names = args.families or known
    for done, result in enumerate(sweep(names, args.workers), 1):
        print(f"{done}/{len(names)} {result.family}: {result.verdict} {result.note}", flush=True)
        results[result.family] = dataclasses.asdict(result)
        RESULTS.write_text(json.dumps(results))
    if results.keys() >= set(known):
        method = PAGE.read_text().partition(MARKER)[0] if PAGE.exists() else ""
        PAGE.write_text(f"{method}{MARKER}\n{table([Result(**results[family]) for family in sorted(known)])}")
    return any(results[family]["verdict"].isupper() for family in names)


if __name__ == "__main__":
    raise SystemExit(main())
