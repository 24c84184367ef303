"""Starting from a saved program, and the time to trace: python -m benchmarks.deployment [CASE ...]"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import seconds

SETTINGS = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
ROUNDS = 3


def _subject(name: str) -> tuple[Any, list[workload.Batch]]:
    if name == "minilm":
        return AutoModel.from_pretrained(workload.MINILM), workload.batches(
            AutoTokenizer.from_pretrained(workload.MINILM)
        )
    tokenizer = AutoTokenizer.from_pretrained(workload.SMOLLM2, padding_side="left")
    settings = {"padding": True, "truncation": True, "max_length": 48, "return_tensors": "pt"}
    batches = [dict(tokenizer(workload.corpus()[at : at + 4], **settings)) for at in (0, 4)]
    return AutoModelForCausalLM.from_pretrained(workload.SMOLLM2, dtype=torch.float32), batches


def _first_call(name: str, program: str = "") -> float:
    """On another batch than the warm-up's."""
    model, batches = _subject(name)

    def run() -> None:
        if program:
            ragged_compile.load(model, program)
        model(**batches[1]) if name == "minilm" else model.generate(**batches[1], **SETTINGS)

    taken = seconds(run)
    assert not torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert not program or ragged_compile.stats(model).packed_calls
    return taken


def _first_trace(layers: str) -> float:
    model = AutoModel.from_config(AutoConfig.from_pretrained(workload.MINILM, num_hidden_layers=int(layers))).eval()
    return seconds(lambda: ragged_compile.compile(model, strict=True)(**workload.synthetic([20, 7, 12, 5])))


def _in_new_processes(commands: dict[str, list[str]], with_caches: bool) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, words in commands.items():
            with tempfile.TemporaryDirectory() as empty:
                bare = {} if with_caches else {"TORCHINDUCTOR_CACHE_DIR": empty, "CXX": "no-compiler"}
                command = [sys.executable, "-m", "benchmarks.deployment", "--one", *words]
                done = subprocess.run(command, env=os.environ | bare, stdout=subprocess.PIPE, check=True)
            times[name].append(float(done.stdout))
    medians = {name: statistics.median(own) for name, own in times.items()}
    print(*(f"  {name}: {median:.2f} s" for name, median in medians.items()), sep="\n", flush=True)
    return medians


def start(name: str) -> None:
    model, batches = _subject(name)
    ragged_compile.compile(model)
    taken = seconds(
        lambda: ragged_compile.warmup(model, **batches[0], **{} if name == "minilm" else {"generate": SETTINGS})
    )
    with tempfile.TemporaryDirectory() as folder:
        ragged_compile.save(model, path := Path(folder, "program"))
        graphs = ragged_compile.stats(model).graphs
        print(f"{name}: warm-up {taken:.0f} s, {graphs} graphs, {path.stat().st_size / 2**20:.1f} MiB", flush=True)
        _in_new_processes({"eager's first": ["call", name], "load and first": ["call", name, str(path)]}, False)
    if name == "minilm":
        traffic(model, batches)


def traffic(model: Any, batches: list[workload.Batch]) -> None:
    chance, before = random.Random(0), ragged_compile.stats(model).graphs
    for _ in range(1000):
        rows, columns, as_slice = chance.choice([1, 1, 2, 5]), chance.choice([1, 2, 8, 21, 30]), chance.random() < 0.5
        cut = {name: x[:rows, :columns] for name, x in chance.choice(batches).items()}
        model(**(cut if as_slice else {name: x.clone() for name, x in cut.items()}))
    print(f"  graphs compiled in 1,000 mixed calls: {ragged_compile.stats(model).graphs - before}")


def depth() -> None:
    print("the first call, with warm caches")
    shallow, deep = _in_new_processes({f"{n} layers": ["trace", str(n)] for n in (4, 48)}, True).values()
    print(f"  {deep / shallow:.2f}x")


if __name__ == "__main__":
    with torch.no_grad():
        if sys.argv[1:2] == ["--one"]:
            print({"call": _first_call, "trace": _first_trace}[sys.argv[2]](*sys.argv[3:]))  # type: ignore[operator]
        else:
            for case in sys.argv[1:] or ("minilm", "smollm2", "depth"):
                depth() if case == "depth" else start(case)
