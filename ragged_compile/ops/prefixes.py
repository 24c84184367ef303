"""Finds the tokens that repeat another sequence's prefix.

Under a causal mask, a token's values follow from its own inputs and those of the tokens before it. So where two
sequences' inputs are equal up to some token, one's work serves both. Equality is read from the inputs themselves.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_LEAST_SHARE, _LEAST_TOKENS = 0.05, 16  # With fewer repeats than these, the key index costs more than it saves.


def find_sources(members: Tensor, inputs: Sequence[Tensor]) -> Tensor | None:
    """Returns, for each token of `members` in order, the index of the one whose work serves it, which may be itself.

    Returns None if too few tokens repeat. `members` is a [sequences, columns] mask, and each input is [sequences or 1,
    columns or 1, ...].
    """
    lengths = members.sum(1)
    least = max(_LEAST_TOKENS, _LEAST_SHARE * int(lengths.sum()))
    if len(members) < 2 or int(lengths.sum() - lengths.max()) < least:
        return None
    inputs = sorted((x.expand(*members.shape, *x.shape[2:]) for x in inputs), key=lambda x: x[0, 0].numel())
    columns = members.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, : int(lengths.max())]
    ranks = torch.arange(columns.shape[1], device="cpu")

    # Once sorted, each sequence shares its longest prefix with a neighbour. The sort looks only at each input's first
    # feature, so the pairs are compared in full below.
    firsts = [x.as_strided(x.shape[:2], x.stride()[:2]).gather(1, columns).real.double() for x in inputs]
    padded_keys = torch.stack(firsts, 2).flatten(1).tolist()
    keys = [key[: length * len(inputs)] for key, length in zip(padded_keys, lengths.tolist(), strict=True)]
    order = torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), device="cpu")
    columns, present = columns[order], ranks < lengths[order, None]

    repeats = present[1:] & present[:-1]  # Marks the tokens that repeat the sequence before.
    for x in inputs:
        sequence, rank = repeats.nonzero().unbind(1)
        if len(sequence) < least:
            return None
        equal = x[order[sequence + 1], columns[sequence + 1, rank]] == x[order[sequence], columns[sequence, rank]]
        repeats[sequence, rank] = equal.reshape(len(sequence), -1).all(1)
        repeats = repeats.cummin(1).values
    if int(repeats.sum()) < least:
        return None

    own = (lengths.cumsum(0) - lengths)[order, None] + ranks
    holder = torch.arange(len(order), device="cpu")[:, None] * torch.cat([present[:1], ~repeats])
    sources = torch.empty(int(lengths.sum()), dtype=torch.long, device="cpu")
    return sources.index_copy_(0, own[present], own.gather(0, holder.cummax(0).values)[present])
