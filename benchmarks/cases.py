"""Where a compiler should beat hand-packing, and where it has no padding to drop: python -m benchmarks.cases"""

import copy
import functools
import sys
from typing import Any
from unittest import mock

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.hand_packed import HandPacked
from benchmarks.timing import compare, per_batch
from ragged_compile.ops import prefixes


def contest(title: str, models: dict[str, Any], batches: list[workload.Batch], rounds: int) -> None:
    print(title)
    compare({name: per_batch(model, batches) for name, model in models.items()}, rounds)


def reranker() -> None:
    model = AutoModelForSequenceClassification.from_pretrained(workload.RERANKER)
    batches, body = (
        workload.batches(AutoTokenizer.from_pretrained(workload.RERANKER), paired=True),
        HandPacked(model.bert),
    )
    models = {
        "hand-packed": lambda **batch: model.classifier(body(**batch)[1]),
        "ragged_compile": ragged_compile.compile(copy.deepcopy(model), strict=True),
    }
    torch.testing.assert_close(
        models["ragged_compile"](**batches[0]).logits, models["hand-packed"](**batches[0]), atol=1e-3, rtol=0
    )
    contest("A MiniLM reranker", models, batches, 5)


def shared_prefix() -> None:
    """Every row starts with one prefix, as long as the mean text. So half of the tokens are in a prefix."""
    tokenizer = workload.left_padding_tokenizer()
    texts = tokenizer(workload.corpus()[: workload.TEXTS], truncation=True, max_length=workload.MAX_TOKENS)["input_ids"]
    prefix = max(texts, key=len)[: sum(map(len, texts)) // len(texts)]
    rows = [{"input_ids": prefix + text} for text in texts]
    pad = functools.partial(tokenizer.pad, padding_side="right", return_tensors="pt")
    batches = [dict(pad(rows[at : at + workload.BATCH_SIZE])) for at in range(0, len(rows), workload.BATCH_SIZE)]
    model = ragged_compile.compile(
        workload.small_llama(AutoModelForSequenceClassification, use_cache=False), strict=True
    )

    def packing_alone(**batch: torch.Tensor) -> Any:
        with mock.patch.object(prefixes, "find_sources", return_value=None):
            return model(**batch)

    torch.testing.assert_close(model(**batches[0]).logits, packing_alone(**batches[0]).logits, atol=1e-4, rtol=0)
    contest(
        f"A causal reranker, with a prefix of {len(prefix)}",
        {"packing alone": packing_alone, "shared": model},
        batches,
        3,
    )


def no_padding() -> None:
    eager = AutoModel.from_pretrained(workload.MINILM)
    models = {
        "eager": eager,
        "torch.compile": torch.compile(copy.deepcopy(eager), dynamic=True),
        "ragged_compile": ragged_compile.compile(copy.deepcopy(eager), strict=True),
        "ragged_compile, freeze": ragged_compile.compile(copy.deepcopy(eager), strict=True, freeze=True),
    }
    contest("No padding, 32 x 64", models, [workload.synthetic([64] * 32)], 9)


CASES = {"reranker": reranker, "shared-prefix": shared_prefix, "no-padding": no_padding}

if __name__ == "__main__":
    with torch.no_grad():
        for case in sys.argv[1:] or CASES:
            CASES[case]()
