"""Runs `generate` on the null GPU, where no kernel computes a mask or tells when to stop."""

import contextlib
from unittest import mock

import torch

from ragged_compile.frontend import rare_calls
from ragged_compile.integrations.transformers import caches
from ragged_compile.ops import host_transfer
from tests.null_gpu import device


def generate(model, keep, tokens, on_step, live=lambda step: True, **settings):
    """`keep` is the prompts' mask, on the host. `on_step` is called before each token, and after the last."""
    steps, stack = [], contextlib.ExitStack()

    def download(facts, real=host_transfer.download):
        """The real read, and then what the kernels would have written: the live sequences and the mask."""
        real(facts)
        return steps[-1]

    def goes_on(*unused, **also_unused):
        if not steps:
            stack.close()
            stack.enter_context(mock.patch.object(host_transfer, "download", download))
        steps.append(answers[len(steps)])
        on_step()
        return len(steps) <= tokens

    masks = (torch.nn.functional.pad(keep, (0, step), value=True) for step in range(tokens + 1))
    lives = (torch.as_tensor(live(step)).expand(len(keep)) for step in range(tokens + 1))
    answers = [torch.cat([rows, mask.flatten()]) for rows, mask in zip(lives, masks, strict=True)]
    # These two read the mask from the device, where no kernel has written it.
    sees_padding = mock.patch.object(rare_calls, "_padding_of", lambda arguments: (not keep.all(), len(keep)))
    hides = mock.patch.object(caches, "_hides", lambda *given, real=caches._hides: real(*given) or True)
    # `goes_on` stands in for the library's own method, so it mustn't count as a user's, which could read any row.
    is_stock = mock.patch("ragged_compile.integrations.transformers.generate._has_users_method", lambda model: False)
    with stack, sees_padding, hides, is_stock, mock.patch.object(model, "_has_unfinished_sequences", goes_on):
        stack.enter_context(device.Values())
        batch = {"input_ids": torch.ones_like(keep).long(), "attention_mask": keep.long()}
        batch = {name: tensor.to(device.DEVICE) for name, tensor in batch.items()}
        model.generate(**batch, max_new_tokens=tokens + 1, do_sample=False, **settings)
