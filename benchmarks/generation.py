"""Time to the first token, and per later token, on left-padded prompts: python -m benchmarks.generation"""

import copy
import functools
import statistics
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LogitsProcessor

import ragged_compile
from benchmarks import workload
from benchmarks.timing import peak_bytes, ratio

MODELS = {
    "distilgpt2": functools.partial(AutoModelForCausalLM.from_pretrained, workload.DISTILGPT2),
    "llama": functools.partial(workload.small_llama, AutoModelForCausalLM),
    "hybrid": functools.partial(workload.small_hybrid, AutoModelForCausalLM),
}
NEW_TOKENS, BATCHES, ROUNDS = 9, 3, 2


class Clock(LogitsProcessor):
    def __init__(self) -> None:
        self.ticks = [time.perf_counter()]

    def __call__(self, ids: Any, scores: Any) -> Any:
        self.ticks.append(time.perf_counter())
        return scores


def generate(model: Any, batch: workload.Batch, tokens: int = NEW_TOKENS) -> tuple[torch.Tensor, list[float]]:
    clock = Clock()
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    return model.generate(**batch, **settings, logits_processor=[clock]), clock.ticks


def measure(name: str) -> None:
    eager, batches = MODELS[name](), workload.batches(workload.left_padding_tokenizer())[:BATCHES]
    models = {"eager": eager, "ours": ragged_compile.compile(copy.deepcopy(eager), strict=True)}
    same = torch.equal(*(generate(model, batches[0])[0] for model in models.values()))
    first, later = ({side: [0.0] * ROUNDS for side in models} for _ in range(2))
    for turn in range(ROUNDS):
        for batch in batches:
            for side in list(models)[:: -1 if turn % 2 else 1]:
                _, ticks = generate(models[side], batch)
                first[side][turn] += (ticks[1] - ticks[0]) / len(batches)
                later[side][turn] += (ticks[-1] - ticks[1]) / (NEW_TOKENS - 1) / len(batches)
    peaks = [peak_bytes(functools.partial(generate, model, batches[0], 1)) / 2**20 for model in models.values()]
    graphs = ragged_compile.stats(models["ours"]).graphs
    print(f"{name}: {workload.real_share(batches):.0%} real tokens; same output: {same}; {graphs} graphs")
    for title, times in (("first token", first), ("each later token", later)):
        print(f"  {title}: {ratio(times, 'eager', 'ours'):.2f}x (eager {statistics.median(times['eager']):.3f} s)")
    print(f"  peak memory to the first token: {peaks[1]:.0f} MiB, against {peaks[0]:.0f}")


if __name__ == "__main__":
    for model_name in sys.argv[1:] or MODELS:
        measure(model_name)
