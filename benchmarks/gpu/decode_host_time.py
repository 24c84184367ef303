"""The host's time for a decode step of `generate`, on the null GPU: make bench-host

The peer is transformers' static cache, which `generate` compiles with `reduce-overhead`.
"""

import copy
import statistics
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ragged_compile
from benchmarks import workload
from tests.null_gpu import device, generation

ROWS, COLUMNS, TOKENS, ROUNDS = 16, 121, 32, 15
KEEP = torch.arange(COLUMNS) >= torch.linspace(0, COLUMNS - 8, ROWS)[:, None]
PEER, OURS = "static cache, reduce-overhead", "ragged_compile"


def step_seconds(model: Any, settings: dict[str, Any]) -> float:
    ticks: list[float] = []
    generation.generate(model, KEEP, TOKENS, lambda: ticks.append(time.perf_counter()), **settings)
    return float(torch.tensor(ticks, dtype=torch.float64).diff()[2:].median())


def models() -> dict[str, tuple[Any, dict[str, Any]]]:
    config = AutoConfig.from_pretrained(workload.SMOLLM2)
    peer = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().to(device.DEVICE)
    ours = ragged_compile.compile(copy.deepcopy(peer), strict=True)
    return {PEER: (peer, {"cache_implementation": "static"}), OURS: (ours, {})}


def main() -> None:
    with device.installed():
        sides = models()
        rounds = [{name: step_seconds(*side) for name, side in sides.items()} for _ in range(2 + ROUNDS)][2:]
        for name in sides:
            share = statistics.median(times[name] / times[PEER] for times in rounds)
            print(f"{name:32}{1e6 * statistics.median(times[name] for times in rounds):6.0f} us{share:6.2f}x")
        print(ragged_compile.stats(sides[OURS][0]), device.take_faults())


if __name__ == "__main__":
    main()
