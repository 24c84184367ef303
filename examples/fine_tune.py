"""Padding-free fine-tuning, with an ordinary padded batch. With `Trainer`, pass it the compiled model."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ragged_compile

NAME = "sentence-transformers/all-MiniLM-L6-v2"
REVIEWS = {
    "Superb.": 1,
    "A dull, overlong film that had me checking my watch before the titles were even over.": 0,
    "I loved every minute.": 1,
    "Awful.": 0,
}


def main(**options):
    model = ragged_compile.compile(AutoModelForSequenceClassification.from_pretrained(NAME), **options).train()
    batch = AutoTokenizer.from_pretrained(NAME)(list(REVIEWS), padding=True, return_tensors="pt")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(10):
        loss = model(**batch, labels=torch.tensor(list(REVIEWS.values()))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"the loss {'fell' if losses[-1] < losses[0] else 'rose'}, from {losses[0]:.2f} to {losses[-1]:.2f}")
    print(f"packed steps: {ragged_compile.stats(model).packed_calls}")


if __name__ == "__main__":
    main()
