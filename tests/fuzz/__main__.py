"""Compares random models with eager, and shrinks each failure to a few lines."""

import argparse
import collections
import multiprocessing
import os

from tests.fuzz.oracle import run_seed, start_worker


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed (0)")
    parser.add_argument("--seeds", type=int, default=5000, help="how many (5000)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (one for each core)")
    args, counts = parser.parse_args(), collections.Counter()
    with multiprocessing.get_context("spawn").Pool(args.jobs, start_worker, maxtasksperchild=100) as pool:
        for verdict, failure in pool.imap_unordered(run_seed, range(args.first, args.first + args.seeds), 5):
            counts[verdict] += 1
            if failure:
                print(failure, flush=True)
            if counts.total() % 100 == 0 or counts.total() == args.seeds:
                print(
                    f"{counts.total()} seeds: {', '.join(f'{n} {name}' for name, n in counts.most_common())}",
                    flush=True,
                )
    return bool(counts["WRONG"])


if __name__ == "__main__":
    raise SystemExit(main())
