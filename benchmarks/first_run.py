"""What a script waits for: each job runs in new processes, eagerly, with empty caches, and with those that it left.

python -m benchmarks.first_run [JOB...]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import seconds

ROUNDS = 3
TEXTS = workload.corpus()
CUT = {"padding": True, "truncation": True, "max_length": workload.MAX_TOKENS, "return_tensors": "pt"}
Calls = Iterator[tuple[str, Callable[[], object]]]  # The first is timed from `compile` on, and "warm" repeats it.


def _generating(prepare: Any, model: Any, tokenizer: Any) -> Calls:
    def generate(texts: list[str]) -> None:
        model.generate(**tokenizer(texts, **CUT), min_new_tokens=32, max_new_tokens=32, do_sample=False)

    yield "first", lambda: (prepare(model), generate(TEXTS[:8]))
    yield "warm", lambda: generate(TEXTS[:8])
    yield "a last batch of one", lambda: generate(TEXTS[8:9])


def smollm2(prepare: Any) -> Calls:
    model = AutoModelForCausalLM.from_pretrained(workload.SMOLLM2, dtype=torch.float32)
    return _generating(prepare, model, AutoTokenizer.from_pretrained(workload.SMOLLM2, padding_side="left"))


def flan_t5(prepare: Any) -> Calls:
    name = "google/flan-t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    return _generating(prepare, model, AutoTokenizer.from_pretrained(name))


def search(prepare: Any) -> Calls:
    model, tokenizer = AutoModel.from_pretrained(workload.MINILM), AutoTokenizer.from_pretrained(workload.MINILM)

    def embed(texts: list[str]) -> Any:
        batch = tokenizer(texts, **CUT)
        return (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    yield "first", lambda: (prepare(model), embed(TEXTS[:32]))
    yield "warm", lambda: embed(TEXTS[:32])
    yield "a first query", lambda: embed(["How do I raise and catch an exception in a loop?"])


def classifier(prepare: Any) -> Calls:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(workload.MINILM).train()
    tokenizer, optimizer = AutoTokenizer.from_pretrained(workload.MINILM), torch.optim.AdamW(model.parameters())

    @torch.enable_grad()
    def step(texts: list[str]) -> None:
        model(**tokenizer(texts, **CUT), labels=torch.arange(len(texts)) % 2).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    yield "first", lambda: (prepare(model), step(TEXTS[:32]))
    yield "the second step", lambda: step(TEXTS[32:64])
    yield "warm", lambda: step(TEXTS[:32])


def _layers(count: int) -> Callable[[Any], Calls]:
    def job(prepare: Any) -> Calls:
        sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "num_hidden_layers": count}
        model, batch = AutoModel.from_config(transformers.BertConfig(**sizes)).eval(), workload.synthetic([40, 9, 20])
        yield "first", lambda: (prepare(model), model(**batch))
        yield "warm", lambda: model(**batch)

    return job


JOBS = {"smollm2": smollm2, "flan-t5": flan_t5, "search": search, "classifier": classifier}
JOBS |= {"4-layers": _layers(4), "48-layers": _layers(48)}


@torch.no_grad()
def _run_here(job: str, side: str) -> None:
    prepare = (lambda model: model) if side == "eager" else ragged_compile.compile
    print(json.dumps({name: seconds(call) for name, call in JOBS[job](prepare)}))


def _run_apart(job: str, side: str, folder: str) -> dict[str, float]:
    caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder, "RAGGED_COMPILE_CACHE": "on"}
    command = [sys.executable, "-m", "benchmarks.first_run", "--here", job, side]
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def measure(job: str, rounds: int) -> None:
    runs: dict[str, list[dict[str, float]]] = {"eager": [], "first run": [], "second run": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            for side, found in runs.items():
                found.append(_run_apart(job, side, folder))
    times = {side: {call: statistics.median(x[call] for x in own) for call in own[0]} for side, own in runs.items()}
    eager = times.pop("eager")
    print(f"{job}, eager: " + ", ".join(f"{call} {time:.3f} s" for call, time in eager.items()))
    for side, own in times.items():
        figures = ", ".join(f"{call} {time:.3f} s ({time / eager[call]:.2f}x)" for call, time in own.items())
        gain = eager["warm"] - own["warm"]
        even = f"{1 + max(0, own['first'] - eager['first']) / gain:.0f} calls" if gain > 0 else "never"
        print(f"  {side}: {figures}; breaks even after {even}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        _run_here(*sys.argv[2:])
    else:
        for job_name in sys.argv[1:] or JOBS:
            measure(job_name, int(os.environ.get("ROUNDS", ROUNDS)))
