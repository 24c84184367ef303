"""Whole `generate` calls of SmolLM2-135M-Instruct, against eager: python -m benchmarks.decoding [case ...]"""

import copy
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StoppingCriteria

import ragged_compile
from benchmarks import workload

QUESTIONS = (
    "What is the capital of France?",
    "Say hello.",
    "What is 2 + 2?",
    "Name one primary colour.",
    "Translate 'cat' into German.",
    "Who wrote Hamlet?",
    "Is the sun a star? Answer yes or no.",
    "Write a short story about a lighthouse.",
)


class Clock(StoppingCriteria):
    """It stops nothing."""

    def __init__(self) -> None:
        self.ticks = [time.perf_counter()]

    def __call__(self, input_ids: Any, scores: Any, **unused: Any) -> Any:
        self.ticks.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def _cases(tokenizer: Any) -> dict[str, tuple[Any, dict[str, Any]]]:
    def chats(texts: list[str]) -> Any:
        turns = [[{"role": "user", "content": text}] for text in texts]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")

    texts = [tokenizer.decode(tokenizer(text)["input_ids"][:200]) for text in workload.corpus()[:64]]
    mixed = chats([*QUESTIONS, *(f"Summarise this in one sentence:\n{text}" for text in texts[:8])])
    long = tokenizer("\n".join(texts), truncation=True, max_length=1000, return_tensors="pt")
    sampling = {"do_sample": True, "num_return_sequences": 8}
    return {
        "ending": (mixed, {"max_new_tokens": 64}),
        "unfinished": (mixed, {"min_new_tokens": 32, "max_new_tokens": 32}),
        "samples": (long, {"min_new_tokens": 32, "max_new_tokens": 32} | sampling),
        "one": (chats([QUESTIONS[-1]]), {"min_new_tokens": 48, "max_new_tokens": 48}),
    }


def _timed(generate: Callable[..., Any], **settings: Any) -> tuple[Any, float, float]:
    """The tokens, the time of the whole, and that of a later token."""
    torch.manual_seed(0)
    tokens = generate(**settings, stopping_criteria=[clock := Clock()])
    return tokens, time.perf_counter() - clock.ticks[0], (clock.ticks[-1] - clock.ticks[1]) / (len(clock.ticks) - 2)


def main(names: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(workload.SMOLLM2, padding_side="left")
    eager = AutoModelForCausalLM.from_pretrained(workload.SMOLLM2, dtype=torch.float32)
    ours, cases = ragged_compile.compile(copy.deepcopy(eager), strict=True), _cases(tokenizer)
    for name in names or cases:
        batch, settings = cases[name]
        runs = [
            functools.partial(model.generate, **batch, **{"do_sample": False} | settings) for model in (eager, ours)
        ]
        runs[1]()
        (before, (tokens, whole, later), after) = _timed(runs[1]), _timed(runs[0]), _timed(runs[1])
        new = tokens[:, batch["input_ids"].shape[1] :]
        print(
            f"{name:11}{list(batch['input_ids'].shape)}, {batch['attention_mask'].float().mean():.0%} real,"
            f" {(new != tokenizer.pad_token_id).float().mean():.0%} of the steps live;"
            f" same tokens: {torch.equal(tokens, after[0])}\n"
            f"  whole: eager {whole:.1f} s, ours {2 * whole / (before[1] + after[1]):.2f}x;"
            f" a later token: eager {later * 1000:.0f} ms, ours {2 * later / (before[2] + after[2]):.2f}x",
            flush=True,
        )
    print(ragged_compile.stats(ours))


if __name__ == "__main__":
    main(sys.argv[1:])
