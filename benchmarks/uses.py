"""An evaluation harness and a tagger, with us and without: python -m benchmarks.uses [likelihoods] [tagger]"""

import copy
import functools
import sys
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import compare

QUESTIONS, CHOICES, TAGS = 16, 4, 9


def likelihoods() -> None:
    """lm-eval sorts its requests by length, pads them on the right, and passes no mask."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    texts = workload.corpus()
    endings = [" " + " ".join(text.split()[: 2 + at % 11]) for at, text in enumerate(texts[QUESTIONS:])]
    pairs = [(texts[at // CHOICES], endings[at]) for at in range(QUESTIONS * CHOICES)]
    requests = [Instance("loglikelihood", {}, pair, at) for at, pair in enumerate(pairs)]
    eager, ours = (HFLM(workload.SMOLLM2, device="cpu", dtype="float32", batch_size=16) for _ in range(2))
    ragged_compile.compile(ours)
    runs = {"eager": eager.loglikelihood, "ragged_compile": ours.loglikelihood}
    runs = {name: functools.partial(run, requests, disable_tqdm=True) for name, run in runs.items()}
    expected, scores = (torch.tensor(run(), dtype=torch.float64) for run in runs.values())
    real = sum(len(eager.tok_encode("".join(pair))) - 1 for pair in pairs)
    stats = ragged_compile.stats(ours)
    print(f"lm-eval: scores within {(scores - expected).abs().max():.1e}; {real} tokens are real\n  {stats}")
    compare(runs, 2, warm=False)


class Tagger(torch.nn.Module):
    def __init__(self) -> None:
        from torchcrf import CRF

        super().__init__()
        self.bert = AutoModel.from_pretrained(workload.BERT_BASE, add_pooling_layer=False)
        self.emit, self.crf = torch.nn.Linear(self.bert.config.hidden_size, TAGS), CRF(TAGS, batch_first=True)

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        emissions = self.emit(self.bert(input_ids, attention_mask).last_hidden_state)
        return -self.crf(emissions, input_ids % TAGS, attention_mask.bool(), reduction="mean")


def tagger() -> None:
    tokenizer, texts, eager = AutoTokenizer.from_pretrained(workload.BERT_BASE), workload.corpus(), Tagger().train()
    cut = {"padding": True, "truncation": True, "max_length": workload.MAX_TOKENS, "return_tensors": "pt"}
    batches = [tokenizer(texts[at : at + 16], return_token_type_ids=False, **cut) for at in (0, 16, 32)]

    def steps(model: Any) -> list[Any]:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step(batch: Any) -> None:
            model(**batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        return [functools.partial(step, batch) for batch in batches]

    ours = ragged_compile.compile(copy.deepcopy(eager))
    runs = {"eager": steps(eager), "ragged_compile": steps(ours)}
    for warm_up in *runs["ragged_compile"], runs["eager"][0]:
        warm_up()
    print(f"BERT-base with a CRF: {workload.real_share(batches):.0%} real tokens\n  {ragged_compile.stats(ours)}")
    compare(runs, 1, warm=False)


if __name__ == "__main__":
    for case in sys.argv[1:] or ("likelihoods", "tagger"):
        {"likelihoods": likelihoods, "tagger": tagger}[case]()
