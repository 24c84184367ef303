"""A caller's own loop of greedy decode steps."""

import torch
import torch.nn.functional as F


def steps_of(model, batch, shows_padding=False):
    """The prefill's output, and then each step's."""
    out, mask = model(**batch, use_cache=True), batch["attention_mask"]
    while True:
        yield out
        mask = F.pad(torch.ones_like(mask) if shows_padding else mask, (0, 1), value=1)
        tokens = out.logits[:, -1].argmax(-1, keepdim=True)
        out = model(input_ids=tokens, attention_mask=mask, past_key_values=out.past_key_values, use_cache=True)


def decode(model, batch, steps, shows_padding=False):
    return next(out for step, out in enumerate(steps_of(model, batch, shows_padding)) if step == steps)
