"""Serving from threads. After `warmup`, no request waits for the compiler."""

from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def main(**options):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = ragged_compile.compile(AutoModel.from_pretrained(NAME), **options)

    def tokenize(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    @torch.no_grad()  # each thread has its own gradient mode
    def serve(batch):
        return model(**batch).pooler_output

    ragged_compile.warmup(model, **tokenize(["An example.", "Another one, of a different length."]))
    graphs = ragged_compile.stats(model).graphs

    requests = [tokenize(["word " * (3 * row + size) for row in range(size)]) for size in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(serve, requests))
    print(f"served {len(answers)} requests, and compiled {ragged_compile.stats(model).graphs - graphs} more graphs")


if __name__ == "__main__":
    main()
