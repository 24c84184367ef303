"""Compares random models with eager, and shrinks each failure to a few lines."""

import argparse
import collections
import functools
import multiprocessing
import os

from tests.fuzz.faults import FAULTS
from tests.fuzz.oracle import hunt, run_seed, start_worker

PARTS = "callers", "hooks", "changes", "processes", "cache", "generation"


def sweep(pool, part, seeds):
    """Whether every seed was right."""
    counts = collections.Counter()
    for verdict, failure in pool.imap_unordered(functools.partial(run_seed, part), seeds, 5):
        counts[verdict] += 1
        if failure:
            print(failure, flush=True)
        if counts.total() % 100 == 0 or counts.total() == len(seeds):
            print(
                f"{part}, {counts.total()} seeds: {', '.join(f'{n} {name}' for name, n in counts.most_common())}",
                flush=True,
            )
    return not counts["WRONG"]


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed (0)")
    parser.add_argument("--seeds", type=int, default=1000, help="how many for each part (1000)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to draw beside the model (all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (one for each core)")
    parser.add_argument("--planted", action="store_true", help="put known faults back, and look for each")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.seeds)
    with multiprocessing.get_context("spawn").Pool(args.jobs, start_worker, maxtasksperchild=100) as pool:
        if args.planted:
            return all(pool.starmap(hunt, [(fault, seeds) for fault in FAULTS], 1))
        return all([sweep(pool, part, seeds) for part in args.parts])


if __name__ == "__main__":
    raise SystemExit(not main())
