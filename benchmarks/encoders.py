"""An encoder on a CPU, against the engines that people export to: python -m benchmarks.encoders [--model bert-base]"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import engines, workload
from benchmarks.floor import fastest_products
from benchmarks.timing import Run, interleave, ratio
from ragged_compile.kernels.disk_cache import processor

MODELS = {"minilm": workload.MINILM, "bert-base": workload.BERT_BASE}
OURS, FROZEN, EAGER, FLOOR = "ragged_compile", "ragged_compile, freeze", "padded eager", "the bare products"
_REST = 0.25  # seconds, for one contender's threads to stop spinning
ORDERS = ["all texts in sorted groups", "each batch in sorted groups", "one text at a time", "padded"]
_GROUP = 8


def _arrays(texts: Sequence[list[int]]) -> engines.Arrays:
    keep = np.arange(max(map(len, texts))) < np.array(list(map(len, texts)))[:, None]
    ids = np.zeros(keep.shape, np.int32)
    ids[keep] = np.concatenate(texts)
    return dict(zip(engines.INPUTS, (ids, keep.astype(np.int32), np.zeros_like(ids)), strict=True))


def _cut(order: Sequence[int], size: int) -> list[Sequence[int]]:
    return [order[start : start + size] for start in range(0, len(order), size)]


class Texts:
    """The standard workload, in each of the ways that a contender may be given it."""

    def __init__(self, padded: Sequence[workload.Batch]) -> None:
        self.ids = [
            ids[keep.bool()].tolist()
            for b in padded
            for ids, keep in zip(b["input_ids"], b["attention_mask"], strict=True)
        ]
        batches, by_length = (
            _cut(range(len(self.ids)), workload.BATCH_SIZE),
            functools.partial(sorted, key=lambda at: len(self.ids[at])),
        )
        self.orders = {
            "padded": batches,
            "each batch in sorted groups": [group for batch in batches for group in _cut(by_length(batch), _GROUP)],
            "all texts in sorted groups": _cut(by_length(range(len(self.ids))), _GROUP),
            "one text at a time": _cut(by_length(range(len(self.ids))), 1),
        }

    def arrays(self, order: str) -> list[engines.Arrays]:
        return [_arrays([self.ids[at] for at in group]) for group in self.orders[order]]

    def embeddings(self, order: str, hidden: Sequence[Any]) -> np.ndarray:
        """Mean-pooled, and of unit length."""
        rows = {
            at: row
            for group, states in zip(self.orders[order], hidden, strict=True)
            for at, row in zip(group, states, strict=True)
        }
        means = np.stack(
            [torch.as_tensor(rows[at][: len(ids)]).double().mean(0).numpy() for at, ids in enumerate(self.ids)]
        )
        return means / np.linalg.norm(means, axis=1, keepdims=True)


def _in_precision(bert: Any, precision: str) -> Any:
    model = copy.deepcopy(bert)
    if precision == "int8":
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    return model.bfloat16() if precision == "bf16" else model


def _hidden(model: Callable[..., Any], batches: Sequence[workload.Batch]) -> list[torch.Tensor]:
    return [model(**batch)[0] for batch in batches]


def _report(runs: dict[str, Run], peers: Sequence[str], rounds: int, cosines: dict[str, float], eager: float) -> None:
    times = interleave(runs, rounds, rest=_REST)
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, median in medians.items():
        accuracy = f"   1 - cosine {1 - cosines[name]:.1e}" if name in cosines else ""
        print(f"  {name:60}{median:8.3f} s{eager / median:7.2f}x{accuracy}")
    for other in (min(peers, key=medians.__getitem__), *({FLOOR} & runs.keys())):
        print(
            f"  against {other}:",
            ", ".join(f"{name} {ratio(times, other, name):.2f}x" for name in (OURS, FROZEN) if name in runs),
            flush=True,
        )


def contest(
    bert: Any,
    padded: list[workload.Batch],
    precision: str,
    orders: list[str],
    rounds: int,
    eager: float,
    expected: np.ndarray,
) -> None:
    texts = Texts(padded)
    models = {
        name: ragged_compile.compile(_in_precision(bert, precision), strict=True, freeze=name == FROZEN)
        for name in (OURS, FROZEN)
    }
    peers = {
        name: engine
        for make in engines.ENGINES
        for name, engine in make(bert, precision, texts.arrays("all texts in sorted groups")).items()
    }
    runs: dict[str, Any] = {name: functools.partial(_hidden, model, padded) for name, model in models.items()}
    cosines = {name: float((texts.embeddings("padded", run()) * expected).sum(1).mean()) for name, run in runs.items()}
    print(f"{precision}: each peer once in each order, in seconds")
    for name, engine in peers.items():
        engine(texts.arrays(orders[0])[::4])
        by_order = {}
        for order in orders:
            given = texts.arrays(order)
            time.sleep(_REST)
            start, hidden = time.perf_counter(), engine(given)
            by_order[order] = (
                time.perf_counter() - start,
                float((texts.embeddings(order, hidden) * expected).sum(1).mean()),
            )
        print(f"  {name:28}", ", ".join(f"{order} {own:.2f}" for order, (own, _) in by_order.items()), flush=True)
        order = min(by_order, key=by_order.__getitem__)
        runs[label := f"{name}, {order}"] = functools.partial(engine, texts.arrays(order))
        cosines[label] = by_order[order][1]
    labels = [name for name in runs if name not in models]
    if precision == "int8":  # freeze changes nothing there
        del runs[FROZEN]
    else:
        runs[FLOOR] = fastest_products(_in_precision(bert, precision), padded)
    print(f"{precision}: each peer in its best order; seconds, and speed-up over padded fp32 eager")
    _report(runs, labels, rounds, cosines, eager)


@torch.no_grad()
def main() -> None:
    has_bf16 = "bf16" in processor()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="minilm")
    parser.add_argument(
        "--precision", nargs="+", choices=("fp32", "bf16", "int8"), default=["fp32", *["bf16"] * has_bf16, "int8"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="give the peers only sorted groups")
    args = parser.parse_args()
    bert, tokenizer = (auto.from_pretrained(MODELS[args.model]) for auto in (AutoModel, AutoTokenizer))
    padded = workload.batches(tokenizer)
    print(
        f"{MODELS[args.model]}, torch {torch.__version__}, {torch.get_num_threads()} threads",
        *processor().splitlines()[:3],
        sep="\n",
    )
    start = time.perf_counter()
    hidden = _hidden(bert, padded)
    eager = time.perf_counter() - start
    print(f"{EAGER}: {eager:.2f} s")
    for precision in args.precision:
        contest(
            bert,
            padded,
            precision,
            ORDERS[: 2 if args.quick else None],
            args.rounds,
            eager,
            Texts(padded).embeddings("padded", hidden),
        )


if __name__ == "__main__":
    main()
