"""Speed on the standard workload, on the CPU in fp32: python -m benchmarks.speed [--model bert-base]"""

import argparse
import copy
import functools
import statistics
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.hand_packed import HandPacked
from benchmarks.timing import interleave, ratio, seconds

MODELS = {"minilm": workload.MINILM, "bert-base": workload.BERT_BASE, "mpnet": workload.MPNET}


def run_all(model: Any, batches: list[workload.Batch]) -> None:
    for batch in batches:
        model(**batch)


def largest_difference(model: Any, eager: Any, batch: workload.Batch) -> float:
    return float((model(**batch)[0] - eager(**batch)[0])[batch["attention_mask"].bool()].abs().max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="minilm")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--brief", action="store_true", help="only eager, hand-packed and ragged_compile")
    args = parser.parse_args()
    eager, tokenizer = (auto.from_pretrained(MODELS[args.model]) for auto in (AutoModel, AutoTokenizer))
    shuffled, by_length = workload.batches(tokenizer), workload.batches(tokenizer, sort_by_length=True)
    packed = ragged_compile.compile(copy.deepcopy(eager), strict=True)
    contenders = {
        "padded eager": (eager, shuffled),
        "torch.compile": (torch.compile(copy.deepcopy(eager), dynamic=True), shuffled),
        "eager, sorted by length": (eager, by_length),
        "hand-packed": (HandPacked(eager), shuffled),
        "hand-packed with Inductor": (HandPacked(eager, inductor=True), shuffled),
        "ragged_compile": (packed, shuffled),
        "ragged_compile, sorted by length": (packed, by_length),
    }
    if args.brief or args.model == "mpnet":  # the hand-packed forward is BERT's
        kept = "padded eager", "ragged_compile", *["hand-packed"] * (args.model != "mpnet")
        contenders = {name: contenders[name] for name in kept}
    runs = {name: functools.partial(run_all, *pair) for name, pair in contenders.items()}
    first = {
        name: seconds(functools.partial(run_all, model, batches[:1])) for name, (model, batches) in contenders.items()
    }
    times = interleave(runs, args.rounds)

    print(f"{MODELS[args.model]}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"real tokens: {workload.real_share(shuffled):.0%}, or {workload.real_share(by_length):.0%} when sorted")
    print(f"{'':34}{'speed-up':>9}{'seconds':>9}{'first call':>12}{'largest difference':>20}")
    for name, (model, batches) in contenders.items():
        speed_up, error = ratio(times, "padded eager", name), largest_difference(model, eager, batches[0])
        print(f"{name:34}{speed_up:8.2f}x{statistics.median(times[name]):9.2f}{first[name]:12.1f}{error:20.1e}")
    if "hand-packed" in times:
        print(f"ragged_compile takes {ratio(times, 'ragged_compile', 'hand-packed'):.2f} of the hand-packed time")


if __name__ == "__main__":
    main()
