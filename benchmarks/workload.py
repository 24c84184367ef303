"""The standard workload: paragraphs of Python's own documentation, about 30% real tokens once padded."""

from typing import Any

from ragged_compile.cli.texts import samples as corpus

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT_BASE = "google-bert/bert-base-uncased"
MPNET = "sentence-transformers/all-mpnet-base-v2"
TEXTS, BATCH_SIZE, MAX_TOKENS = 192, 32, 256

Batch = dict[str, Any]


def batches(tokenizer: Any, sort_by_length: bool = False) -> list[Batch]:
    texts = corpus()[:TEXTS]
    if sort_by_length:
        texts.sort(key=lambda text: len(tokenizer.tokenize(text)))
    settings = {"padding": True, "truncation": True, "max_length": MAX_TOKENS, "return_tensors": "pt"}
    return [dict(tokenizer(texts[start : start + BATCH_SIZE], **settings)) for start in range(0, TEXTS, BATCH_SIZE)]


def real_share(padded: list[Batch]) -> float:
    masks = [batch["attention_mask"] for batch in padded]
    return sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
