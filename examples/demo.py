"""Embeds texts with the real MiniLM, padded and packed. From the repository's root: python -m examples.demo"""

import copy
import statistics

import torch
import transformers
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import seconds


def embed(model, batches):
    """The mean of each text's token vectors."""
    masks = [batch["attention_mask"][..., None] for batch in batches]
    states = [model(**batch).last_hidden_state for batch in batches]
    return torch.cat([(state * mask).sum(1) / mask.sum(1) for state, mask in zip(states, masks, strict=True)])


@torch.no_grad()
def main(**options):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"Loading {workload.MINILM}", flush=True)
    batches = workload.batches(AutoTokenizer.from_pretrained(workload.MINILM))
    eager = AutoModel.from_pretrained(workload.MINILM)

    ours = ragged_compile.compile(copy.deepcopy(eager), **options)  # This is the one line.

    print("Making the first call, which compiles", flush=True)
    first_call = seconds(lambda: ours(**batches[0]))
    difference = (embed(ours, batches) - embed(eager, batches)).abs().max()
    times = {eager: [], ours: []}
    for model in tqdm([eager, ours] * 3, f"Embedding {workload.TEXTS} texts, in turns", leave=False):
        times[model].append(seconds(lambda model=model: embed(model, batches)))
    before, after = map(statistics.median, times.values())
    stats = ragged_compile.stats(ours)
    print(f"\neager               {before:.2f} s")
    print(f"ragged_compile      {after:.2f} s, after a first call of {first_call:.0f} s")
    print(f"speed-up            {before / after:.2f}x")
    print(f"tokens saved        {1 - stats.packed_tokens / stats.padded_tokens:.0%}")
    print(f"largest difference  {difference:.1e}")


if __name__ == "__main__":
    main()
