"""The floor under any packed forward: the layers' bare matrix products on the real tokens, by the fastest library."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import workload
from benchmarks.timing import Run, interleave

Product = Callable[[Tensor], object]


@functools.cache
def _result(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(rows, width, dtype=dtype)


def _libraries(weight: Tensor, rows: int) -> dict[str, Product]:
    """BLAS writes into memory that it has had before, and oneDNN is given its weight packed."""
    out = _result(rows, len(weight), weight.dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return {
        "BLAS": lambda x: torch.mm(x, weight.t(), out=out[: len(x)]),
        "oneDNN": lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""),
    }


def fastest_products(bert: Any, batches: Sequence[workload.Batch]) -> Run:
    counts = [int(batch["attention_mask"].sum()) for batch in batches]
    weights = [part.weight.detach() for part in bert.encoder.modules() if isinstance(part, nn.Linear)]
    inputs = {weight.shape[1]: torch.randn(max(counts), weight.shape[1], dtype=weight.dtype) for weight in weights}
    fastest = {}
    for shape, weight in {weight.shape: weight for weight in weights}.items():
        runs = {name: functools.partial(own, inputs[shape[1]]) for name, own in _libraries(weight, max(counts)).items()}
        fastest[shape] = min(interleave(runs, rounds=9).items(), key=lambda item: min(item[1]))[0]
    products = [(_libraries(weight, max(counts))[fastest[weight.shape]], inputs[weight.shape[1]]) for weight in weights]

    def run() -> None:
        for count in counts:
            for product, x in products:
                product(x[:count])

    return run
