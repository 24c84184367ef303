"""The host's time for a warm call, and what it launches, on the null GPU: make bench-host

Launches cost nothing there and no kernel runs, so this is Python's and torch's share alone.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch

import ragged_compile
from benchmarks.gpu import workloads
from benchmarks.timing import interleave, ratio
from tests.null_gpu import device

ROWS, COLUMNS, CALLS = 32, 208, 20
PEER, OURS, CHANGING = "reduce-overhead", "ragged_compile", "ragged_compile, changing shapes"


def caller(gpu: device.NullGpu, model: Any, batches: list[dict[str, Any]]) -> Callable[[], None]:
    counts = [int(device.on_host(batch["attention_mask"]).sum()) for batch in batches]

    def call_each() -> None:
        for batch, gpu.tokens in zip(batches, counts, strict=True):
            model(**batch)

    return call_each


def measure(gpu: device.NullGpu, name: str, rounds: int) -> None:
    def batch(rows: int, columns: int, seed: int) -> dict[str, Any]:
        return {key: x.to(device.DEVICE) for key, x in workloads.batch(name, rows, columns, seed).items()}

    eager, standard = workloads.build(name, False, device.DEVICE), batch(ROWS, COLUMNS, 0)
    peer = torch.compile(copy.deepcopy(eager), mode=PEER, dynamic=False)
    ours = ragged_compile.compile(eager, strict=True)
    changing = [batch(ROWS - at % 3, COLUMNS - at, at) for at in range(CALLS)]
    runs = {PEER: caller(gpu, peer, [standard] * CALLS), OURS: caller(gpu, ours, [standard] * CALLS)}
    runs[CHANGING] = caller(gpu, ours, changing)
    with device.Values():  # a capture is checked against planning on the host, which reads the mask
        for _ in range(2):
            caller(gpu, ours, [standard, *changing])()
    print(f"{name}, {ROWS} x {COLUMNS}:")
    for label, last in {OURS: standard, CHANGING: changing[-1]}.items():
        with device.dropping_copies():  # in pairs: a run that follows one of the same model finds warm caches
            interleave(runs, 3)
            times = interleave({PEER: runs[PEER], label: runs[label]}, rounds)
        for each, model, given in (PEER, peer, standard), (label, ours, last):
            run = caller(gpu, model, [given])
            with device.traced() as trace:
                run()
            asked = f"{len(trace.launches)} launches and copies, {len(trace.syncs)} syncs, {len(trace.replays)} replay"
            microseconds = 1e6 * statistics.median(times[each]) / CALLS
            print(f"  {each:34}{microseconds:6.0f} us{ratio(times, each, PEER):6.2f}x   {asked}", flush=True)
    stats = ragged_compile.stats(ours)
    assert stats.replays == stats.calls and not (stats.fallbacks or device.take_faults()), stats


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.null_gpu -m benchmarks.gpu.host_time", description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "qwen3"], help=", ".join(workloads.MODELS))
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    if not device.IS_RUNNING:
        parser.error("this runs on the null GPU: make bench-host")
    with device.installed() as gpu, torch.no_grad():
        for name in args.models:
            measure(gpu, name, args.rounds)


if __name__ == "__main__":
    main()
