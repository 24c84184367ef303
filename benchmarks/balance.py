"""How evenly packed work falls on ranks, under transformers' samplers: python -m benchmarks.balance"""

import functools
import pydoc_data.topics
import random
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.trainer_pt_utils import BatchRebalanceSampler, get_length_grouped_indices

import ragged_compile
from benchmarks import workload
from benchmarks.timing import interleave

ROWS, RANKS, TEXTS = 8, (8, 64, 512), 512 * 8 * 50
Steps = list[list[list[int]]]  # by step and rank, the lengths of a batch


def _in_turn(lengths: list[int], ranks: int) -> Steps:
    """As accelerate deals batches out."""
    return np.reshape(lengths, (-1, ranks, ROWS)).tolist()


def _grouped(lengths: list[int], ranks: int) -> Steps:
    order = get_length_grouped_indices(lengths, ROWS, generator=torch.Generator().manual_seed(0))
    return _in_turn([lengths[at] for at in order], ranks)


def _rebalanced(lengths: list[int], ranks: int) -> Steps:
    """Each rank works the whole division out, so only a few steps are drawn."""
    few = lengths[: ranks * ROWS * max(1, 256 // ranks)]
    by_rank = [list(BatchRebalanceSampler(few, ranks * ROWS, ranks, 1, rank=rank)) for rank in range(ranks)]
    return [[[few[at] for at in batch] for batch in step] for step in zip(*by_rank, strict=True)]


def _dealt(lengths: list[int], ranks: int) -> Steps:
    """What `DistributedLengthGroupedSampler` does: every rank takes each `ranks`-th text of a run sorted by length."""
    order = get_length_grouped_indices(lengths, ROWS, generator=torch.Generator().manual_seed(0))
    return np.reshape([lengths[at] for at in order], (-1, ROWS, ranks)).transpose(0, 2, 1).tolist()


SAMPLERS: dict[str, Callable[[list[int], int], Steps]] = {
    "random": _in_turn,
    "group_by_length": _grouped,
    "batch_rebalance": _rebalanced,
    "DistributedLengthGroupedSampler": _dealt,
}


def busy_share(work: np.ndarray) -> float:
    """Of [steps, ranks]: the mean rank's work over the slowest's."""
    return float(work.mean(1).sum() / work.max(1).sum())


def measure(lengths: list[int]) -> None:
    """Times each of 8 ranks' batches in turn, to see whether tokens predict the wait."""
    model = ragged_compile.compile(
        workload.small_llama(AutoModelForCausalLM, use_cache=False).model.train(), strict=True
    )
    steps = _in_turn(lengths[: 3 * 8 * ROWS], 8)

    def step(batch: list[int]) -> None:
        ids, keep, _ = workload.synthetic(batch).values()
        (model(ids, keep)[0] * keep[..., None]).sum().backward()

    step(steps[0][0])
    times = interleave(
        {str(at): functools.partial(step, batch) for at, batch in enumerate(b for own in steps for b in own)}, 2
    )
    by_time, by_tokens = np.reshape([min(own) for own in times.values()], (-1, 8)), np.sum(steps, 2)
    print(f"8 ranks, random: busy {busy_share(by_time):.0%} by the clock, and {busy_share(by_tokens):.0%} by tokens")


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(workload.SMOLLM2)
    kinds = {"paragraphs": (workload.corpus(), 256), "whole pages": (list(pydoc_data.topics.topics.values()), 4096)}
    for kind, (texts, most) in kinds.items():
        lengths = random.Random(0).choices([min(len(ids), most) for ids in tokenizer(texts)["input_ids"]], k=TEXTS)
        if kind == "paragraphs":
            measure(lengths)
        print(f"{kind}: the mean rank's tokens over the slowest's, at {RANKS} ranks")
        for name, sampler in SAMPLERS.items():
            shares = (busy_share(np.array([list(map(sum, step)) for step in sampler(lengths, n)])) for n in RANKS)
            print(f"  {name:32}", *(f"{share:5.0%}" for share in shares), flush=True)


if __name__ == "__main__":
    main()
