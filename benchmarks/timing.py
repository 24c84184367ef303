"""Interleaved timing: each round runs every contender once, so that a noisy spell hits them all. And memory."""

import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

Run = Callable[[], object]


def seconds(run: Callable[[], object], rest: float = 0) -> float:
    time.sleep(rest)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def interleave(contenders: Mapping[str, Run | list[Run]], rounds: int, rest: float = 0) -> dict[str, list[float]]:
    """A list holds the parts of one round, such as batches. The contenders then take turns at each part."""
    parts = {name: runs if isinstance(runs, list) else [runs] for name, runs in contenders.items()}
    times = {name: [0.0] * rounds for name in contenders}
    for turn in range(rounds):
        for index, runs in enumerate(zip(*parts.values(), strict=True)):
            for name, run in list(zip(parts, runs, strict=True))[:: -1 if (turn + index) % 2 else 1]:
                times[name][turn] += seconds(run, rest)
    return times


def ratio(times: Mapping[str, list[float]], slow: str, fast: str) -> float:
    """The median over rounds of one contender's time over another's."""
    return statistics.median(a / b for a, b in zip(times[slow], times[fast], strict=True))


def per_batch(model: Callable[..., object], batches: list[dict[str, Any]]) -> list[Run]:
    return [functools.partial(model, **batch) for batch in batches]


def compare(runs: Mapping[str, Run | list[Run]], rounds: int, warm: bool = True) -> dict[str, list[float]]:
    """Prints each contender's speed-up over the first."""
    interleave(runs, rounds=int(warm))
    times = interleave(runs, rounds)
    for name, own in times.items():
        print(f"  {name:36}{ratio(times, next(iter(times)), name):6.2f}x{statistics.median(own):9.3f} s", flush=True)
    return times


def peak_bytes(run: Callable[[], object]) -> int:
    """The most tensor memory held at once, from the allocator's own events. Weights aren't counted."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event["ts"]):
        held += event["args"]["Bytes"]
        peak = max(peak, held)
    return peak
