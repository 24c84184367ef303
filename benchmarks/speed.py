"""Against torch's own ways, on the standard workload: python -m benchmarks.speed [--model bert-base]"""

import argparse
import copy
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import nested, workload
from benchmarks.hand_packed import HandPacked
from benchmarks.timing import compare, per_batch, ratio

MODELS = {"minilm": workload.MINILM, "bert-base": workload.BERT_BASE, "mpnet": workload.MPNET}
OURS = "ragged_compile"


def largest_difference(model: Any, expected: torch.Tensor, batch: workload.Batch) -> float:
    return float((model(**batch)[0] - expected)[batch["attention_mask"].bool()].abs().max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="minilm")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    eager, tokenizer = (auto.from_pretrained(MODELS[args.model]) for auto in (AutoModel, AutoTokenizer))
    shuffled, by_length = workload.batches(tokenizer), workload.batches(tokenizer, sort_by_length=True)
    models = {"padded eager": eager, OURS: ragged_compile.compile(copy.deepcopy(eager), strict=True)}
    if args.model != "mpnet":  # these are written for BERT
        models["hand-packed"] = HandPacked(eager)
    if args.model == "minilm":
        models["torch.compile"] = torch.compile(copy.deepcopy(eager), dynamic=True)
        models["nn.TransformerEncoder"] = nested.NestedEncoder(eager)
    runs = {name: per_batch(model, shuffled) for name, model in models.items()}
    for name in ("padded eager", "torch.compile") if args.model == "minilm" else ():
        runs[f"{name}, sorted by length"] = per_batch(models[name], by_length)

    print(f"{MODELS[args.model]}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"real tokens: {workload.real_share(shuffled):.0%}, or {workload.real_share(by_length):.0%} when sorted")
    expected = eager(**shuffled[0])[0]
    for name in models.keys() - {"padded eager"}:  # this also compiles them
        print(f"{name}: largest difference {largest_difference(models[name], expected, shuffled[0]):.1e}")
    times = compare(runs, args.rounds, warm=False)
    if "hand-packed" in times:
        print(f"{OURS}: {ratio(times, 'hand-packed', OURS):.2f}x hand-packed")


if __name__ == "__main__":
    main()
