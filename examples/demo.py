"""Embeds texts with the real MiniLM, padded and packed. From the repository's root: python -m examples.demo"""

import copy
import functools
import logging

import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import interleave, ratio, seconds


def embed(model, batches):
    """The mean of each text's token vectors."""
    masks = [batch["attention_mask"][..., None] for batch in batches]
    states = [model(**batch).last_hidden_state for batch in batches]
    return torch.cat([(state * mask).sum(1) / mask.sum(1) for state, mask in zip(states, masks, strict=True)])


@torch.no_grad()
def main(**options):
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("ragged_compile").setLevel(logging.INFO)  # names each kernel as it is chosen
    print(f"Loading {workload.MINILM}", flush=True)
    batches = workload.batches(AutoTokenizer.from_pretrained(workload.MINILM))
    padded = AutoModel.from_pretrained(workload.MINILM)

    packed = ragged_compile.compile(copy.deepcopy(padded), **options)  # the one line

    print("Compiling, on the first call", flush=True)
    print(f"  done in {seconds(lambda: packed(**batches[0])):.0f} s")
    print(f"Embedding {workload.TEXTS} texts, padded and packed in turn", flush=True)
    difference = (embed(packed, batches) - embed(padded, batches)).abs().max()
    runs = {
        "padded": functools.partial(embed, padded, batches),
        "packed": functools.partial(embed, packed, batches),
    }
    times, stats = interleave(runs, rounds=3), ragged_compile.stats(packed)
    print(f"\nspeed-up            {ratio(times, 'padded', 'packed'):.2f}x")
    print(f"largest difference  {difference:.1e}")
    print(f"tokens saved        {1 - stats.packed_tokens / stats.padded_tokens:.0%}")


if __name__ == "__main__":
    main()
