"""What we gain under DDP and under FSDP2, on two ranks: python -m benchmarks.sharding"""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import interleave

ROWS, STEPS = 4, 2  # on each rank


def _model(wrapper: str, is_compiled: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(workload.SMOLLM2, dtype=torch.float32, use_cache=False).train()
    model = ragged_compile.compile(model, strict=True) if is_compiled else model
    if wrapper == "DDP":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


def _step(model: Any, optimizer: Any, batch: Any) -> None:
    model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()


def _rank(rank: int, store: Path) -> None:
    torch.set_num_threads(max(1, (os.cpu_count() or 2) // 2))
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    tokenizer, texts = AutoTokenizer.from_pretrained(workload.SMOLLM2), workload.corpus()[rank::2]
    tokenize = functools.partial(
        tokenizer, padding=True, truncation=True, max_length=workload.MAX_TOKENS, return_tensors="pt"
    )
    batches = [dict(tokenize(texts[at * ROWS : (at + 1) * ROWS])) for at in range(STEPS)]
    gains = {}
    for wrapper in ("DDP", "FSDP2"):
        runs: dict[str, Any] = {}
        for name in ("eager", "ours"):
            model = _model(wrapper, name == "ours")
            step = functools.partial(_step, model, torch.optim.AdamW(model.parameters(), 1e-5))
            step(dict(tokenize(["A short text.", "Shorter."])))
            runs[name] = [functools.partial(step, batch) for batch in batches]
        (eager,), (ours,) = interleave(runs, rounds=1).values()
        gains[wrapper] = eager / ours
        if not rank:
            print(
                f"{wrapper:6} eager {eager / STEPS:.1f} s a step, ours {ours / STEPS:.1f}: {eager / ours:.2f}x",
                flush=True,
            )
    if not rank:
        print(
            f"FSDP2 keeps {gains['FSDP2'] / gains['DDP']:.0%} of the gain, at {workload.real_share(batches):.0%} real",
            flush=True,
        )
    dist.barrier()
    os._exit(0)  # a sharded model that outlives its group may hang as it goes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder, "store"),), nprocs=2)
