"""One query, one sequence and 16 prompts, against the CPU engines: python -m benchmarks.latency [query] [generation]"""

import copy
import functools
import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import ragged_compile
from benchmarks import engines, generators, workload
from benchmarks.apart import apart
from benchmarks.decoding import QUESTIONS
from benchmarks.timing import interleave, ratio, seconds
from benchmarks.wide import in_precision

NEW_TOKENS, REST = 32, 0.05  # Each contender starts after a pause, in which the last one's threads stop spinning.
OURS, FROZEN = "ours", "ours, with freeze"


def _show(title: str, runs: dict[str, Any], rounds: int, calls: int = 1, notes: Any = None) -> None:
    times = interleave(runs, rounds, REST)
    best = min((name for name in runs if not name.startswith(OURS)), key=lambda name: statistics.median(times[name]))
    print(f"{title} ({rounds} rounds); the best peer is {best}")
    for name, own in times.items():
        figures = f"{1000 * statistics.median(own) / calls:9.2f} ms{ratio(times, best, name):6.2f}x of that"
        print(f"  {name:28}{figures}  {(notes or {}).get(name, '')}", flush=True)


def query() -> None:
    eager, batch, calls = AutoModel.from_pretrained(workload.MINILM), workload.synthetic([16]), 50
    arrays = {name: x.int().numpy() for name, x in batch.items()}
    models = {"eager": eager}
    models |= {name: ragged_compile.compile(copy.deepcopy(eager), freeze=name == FROZEN) for name in (OURS, FROZEN)}
    runs = {name: lambda model=model: [model(**batch) for _ in range(calls)] for name, model in models.items()}
    for make, package in zip(engines.ENGINES, ("onnxruntime", "openvino", "ctranslate2"), strict=True):
        found = apart(make, eager, "fp32", [arrays]) if importlib.util.find_spec(package) else {}
        runs |= {name: functools.partial(run, [arrays] * calls) for name, run in found.items() if "stream" not in name}
    interleave(runs, 1)
    _show("MiniLM, one query of 16 tokens", runs, 21, calls)


def _by_generate(model: Any, tokenizer: Any) -> generators.Generator:
    def generate(prompts: generators.Prompts, count: int) -> generators.Prompts:
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        return model.generate(**batch, **settings)[:, -count:].tolist()

    return generate


def _floor(model: Any) -> str:
    weights = [x.detach() for x in model.parameters() if x.ndim > 1]
    flat = torch.cat([x.flatten() for x in weights])
    best = min(seconds(flat.sum) for _ in range(5))
    return f"Reading the fp32 weights once takes {1000 * best:.1f} ms, at {flat.nbytes / best / 1e9:.0f} GB/s."


def generation() -> None:
    tokenizer = AutoTokenizer.from_pretrained(workload.SMOLLM2, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(workload.SMOLLM2, dtype=torch.float32)
    texts = [*QUESTIONS[::-1], *(f"Summarise this in one sentence:\n{text[:400]}" for text in workload.corpus()[:8])]
    turns = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    expected = _by_generate(model, tokenizer)(prompts, NEW_TOKENS)
    print(_floor(model))
    with tempfile.TemporaryDirectory() as folder:
        for precision in "fp32", "int8":
            made = {
                name: apart(make, model, tokenizer, precision, Path(folder)).get("")
                for name, make in generators.GENERATORS.items()
            }
            for name in (OURS, FROZEN)[: 1 + (precision == "fp32")]:
                own = ragged_compile.compile(in_precision(copy.deepcopy(model), precision), freeze=name == FROZEN)
                made[name] = _by_generate(own, tokenizer)
            for count, rounds in (1, 5), (16, 2):
                runs = {name: functools.partial(run, prompts[:count], NEW_TOKENS) for name, run in made.items() if run}
                notes = {}
                for name, run in runs.items():
                    same = sum(
                        a == b for x, y in zip(run(), expected, strict=False) for a, b in zip(x, y, strict=False)
                    )
                    notes[name] = f"{same} of {count * NEW_TOKENS} tokens are fp32 eager's"
                _show(f"SmolLM2 in {precision}, {count} of {NEW_TOKENS} tokens", runs, rounds, notes=notes)


if __name__ == "__main__":
    with torch.no_grad():
        for part in sys.argv[1:] or ("query", "generation"):
            {"query": query, "generation": generation}[part]()
