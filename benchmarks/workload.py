"""The standard workload: paragraphs of Python's own documentation, about 30% real tokens once padded."""

from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from ragged_compile.cli.texts import samples as corpus

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT_BASE = "google-bert/bert-base-uncased"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS, BATCH_SIZE, MAX_TOKENS = 192, 32, 256

Batch = dict[str, Any]


def pairs(texts: list[str]) -> list[tuple[str, str]]:
    return [("How do I raise and catch an exception?", text) for text in texts]


def batches(tokenizer: Any, sort_by_length: bool = False, paired: bool = False) -> list[Batch]:
    texts: list[Any] = pairs(corpus()[:TEXTS]) if paired else corpus()[:TEXTS]
    if sort_by_length:
        texts.sort(key=lambda text: len(tokenizer.tokenize(text)))
    settings = {"padding": True, "truncation": True, "max_length": MAX_TOKENS, "return_tensors": "pt"}
    return [dict(tokenizer(texts[start : start + BATCH_SIZE], **settings)) for start in range(0, TEXTS, BATCH_SIZE)]


def real_share(padded: list[Batch]) -> float:
    masks = [batch["attention_mask"] for batch in padded]
    return sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def synthetic(lengths: list[int]) -> Batch:
    keep = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1000, 20000, keep.shape, generator=torch.Generator().manual_seed(0)) * keep
    return {"input_ids": ids, "attention_mask": keep, "token_type_ids": torch.zeros_like(keep)}


def left_padding_tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(DISTILGPT2, padding_side="left", pad_token="<|endoftext|>")


def _random_decoder(auto: Any, model_type: str, **settings: Any) -> Any:
    """Six layers of width 384, for GPT-2's tokenizer."""
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "head_dim": 64}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": 50257, "pad_token_id": 50256}
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(model_type, **sizes, tie_word_embeddings=True, **settings)).eval()


def small_llama(auto: Any, **settings: Any) -> Any:
    return _random_decoder(auto, "llama", **settings)


def small_hybrid(auto: Any) -> Any:
    heads = {
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    }
    layers = ["linear_attention", "linear_attention", "full_attention"] * 2
    return _random_decoder(auto, "qwen3_next", layer_types=layers, mlp_only_layers=list(range(6)), **heads)
