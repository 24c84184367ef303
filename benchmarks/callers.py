"""What partial tensors cost each kind of caller of MiniLM: python -m benchmarks.callers [speed] [memory]"""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import compare, peak_bytes
from tests.support.partials import bytes_of_tensors

Pooling = Callable[[Tensor, Tensor], Tensor]


def masked_mean(hidden: Tensor, mask: Tensor) -> Tensor:
    """As the model's card spells it."""
    expanded = mask.unsqueeze(-1).expand(hidden.size()).float()
    return torch.sum(hidden * expanded, 1) / expanded.sum(1).clamp(min=1e-9)


def first_token(hidden: Tensor, mask: Tensor) -> Tensor:
    return torch.nn.functional.normalize(hidden[:, 0])


def unmasked_mean(hidden: Tensor, mask: Tensor) -> Tensor:
    return hidden.mean(1)


def embed(model: Any, pooling: Pooling, batch: workload.Batch) -> Tensor:
    return pooling(model(**batch).last_hidden_state, batch["attention_mask"])


def contest(title: str, models: dict[str, Any], pooling: Pooling, batches: list[workload.Batch], rounds: int) -> None:
    print(title)
    compare({name: [functools.partial(embed, x, pooling, b) for b in batches] for name, x in models.items()}, rounds)


@torch.no_grad()
def speed(eager: Any, batches: list[workload.Batch]) -> None:
    models = {name: ragged_compile.compile(copy.deepcopy(eager), pad_rows=name) for name in ("zero", "auto")}
    contest("A masked mean", models, masked_mean, batches, 15)
    contest("The first token", models, first_token, batches, 15)
    contest("One query of 16 tokens", models, masked_mean, [workload.synthetic([16])] * 50, 31)
    with warnings.catch_warnings(action="ignore"):
        contest("An unmasked mean", {"eager": eager, "auto": models["auto"]}, unmasked_mean, batches, 5)


def training_steps(model: Any, optimizer: torch.optim.Optimizer, batches: list[workload.Batch]) -> None:
    for batch in batches:
        hidden = model(**batch).last_hidden_state  # It lives through the step, and through the next call.
        masked_mean(hidden, batch["attention_mask"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def memory(eager: Any, batches: list[workload.Batch]) -> None:
    with torch.no_grad():
        (model := ragged_compile.compile(copy.deepcopy(eager)))(**batches[0])
        before, hidden = bytes_of_tensors(), model(**batches[0]).last_hidden_state
        print(f"An unread output holds {(bytes_of_tensors() - before) / hidden.nbytes:.3f} times its own size")
    peaks = []
    for each in eager, model:
        steps = functools.partial(training_steps, each.train(), torch.optim.AdamW(each.parameters(), 1e-6, fused=True))
        steps(batches[:1])
        peaks.append(peak_bytes(functools.partial(steps, batches[:2])))
    print(f"A training loop's peak is {peaks[1] / 2**20:.0f} MiB, or {peaks[1] / peaks[0]:.2f} times eager's")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("speed", "memory"):
        minilm, tokenizer = AutoModel.from_pretrained(workload.MINILM), AutoTokenizer.from_pretrained(workload.MINILM)
        {"speed": speed, "memory": memory}[part](minilm, workload.batches(tokenizer))
