"""A training step, with dropout and AdamW: python -m benchmarks.training"""

import copy
import functools
import sys
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithFlattening,
)

import ragged_compile
from benchmarks import workload
from benchmarks.timing import compare, peak_bytes


def steps(model: Any, optimizer: torch.optim.Optimizer, batches: list[workload.Batch]) -> None:
    for batch in batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # so that peak memory counts activations alone


def contest(title: str, contenders: dict[str, tuple[Any, list[workload.Batch]]]) -> None:
    print(title)
    runs, peaks = {}, {}
    for name, (model, batches) in contenders.items():
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6, fused=True)
        steps(model, optimizer, batches[:1])
        peaks[name] = peak_bytes(functools.partial(steps, model, optimizer, batches[:1]))
        runs[name] = [functools.partial(steps, model, optimizer, [batch]) for batch in batches]
    compare(runs, 2, warm=False)
    print("  peak memory of a step:", ", ".join(f"{name} {peak / 2**20:.0f} MiB" for name, peak in peaks.items()))


def minilm() -> None:
    model = AutoModelForSequenceClassification.from_pretrained(workload.MINILM)
    batches = workload.batches(AutoTokenizer.from_pretrained(workload.MINILM))
    batches = [batch | {"labels": torch.arange(workload.BATCH_SIZE) % 2} for batch in batches]
    models = {
        "padded eager": model,
        "torch.compile": torch.compile(copy.deepcopy(model), dynamic=True),
        "ragged_compile": ragged_compile.compile(copy.deepcopy(model), strict=True),
    }
    contest("MiniLM, as a classifier", {name: (each, batches) for name, each in models.items()})


def causal() -> None:
    """With 8 texts a batch: without flash-attn, the flattened batch attends through one dense mask."""
    model, tokenizer, padded, flattened = (
        workload.small_llama(AutoModelForCausalLM, use_cache=False),
        workload.left_padding_tokenizer(),
        [],
        [],
    )
    for start in range(0, 32, 8):
        rows = tokenizer(workload.corpus()[start : start + 8], truncation=True, max_length=workload.MAX_TOKENS)
        batch = tokenizer.pad(rows, padding_side="right", return_tensors="pt")
        padded.append({**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)})
        flattened.append(DataCollatorWithFlattening()([{"input_ids": ids} for ids in rows["input_ids"]]))
    ours = ragged_compile.compile(copy.deepcopy(model), strict=True)
    contenders = {"padded eager": (model, padded), "flattening collator": (copy.deepcopy(model), flattened)}
    contest(
        f"A small Llama, {workload.real_share(padded):.0%} real tokens", contenders | {"ragged_compile": (ours, padded)}
    )


if __name__ == "__main__":
    for case in sys.argv[1:] or ("minilm", "causal"):
        {"minilm": minilm, "causal": causal}[case]()
