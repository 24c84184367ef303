"""Finds the tokens that repeat another sequence's prefix.

Under a causal mask, a token's values follow from its own inputs and those of the tokens before it. So where two
sequences' inputs are equal up to some token, one's work serves both. Equality is read from the inputs themselves.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_LEAST_SHARE, _LEAST_TOKENS = 0.05, 16  # below these, the key index costs more than it saves


def find_sources(members: Tensor, inputs: Sequence[Tensor]) -> Tensor | None:
    """For each member, in order, the member that stands for it. None if too few repeat.

    `members` is [sequences, columns]. Each input is [sequences or 1, columns or 1, ...].
    """
    lengths = members.sum(1)
    least = max(_LEAST_TOKENS, _LEAST_SHARE * int(lengths.sum()))
    if len(members) < 2 or int(lengths.sum() - lengths.max()) < least:
        return None
    inputs = sorted((x.expand(*members.shape, *x.shape[2:]) for x in inputs), key=lambda x: x[0, 0].numel())
    columns = members.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, : int(lengths.max())]
    ranks = torch.arange(columns.shape[1], device="cpu")

    # Sorted, a sequence shares its longest prefix with a neighbour. The order only proposes pairs.
    firsts = [x.as_strided(x.shape[:2], x.stride()[:2]).gather(1, columns).real.double() for x in inputs]
    keys = [
        row[: length * len(inputs)]
        for row, length in zip(torch.stack(firsts, 2).flatten(1).tolist(), lengths.tolist(), strict=True)
    ]
    order = torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), device="cpu")
    columns, present = columns[order], ranks < lengths[order, None]

    repeats = present[1:] & present[:-1]  # of the sequence before
    for x in inputs:
        row, rank = repeats.nonzero().unbind(1)
        if len(row) < least:
            return None
        equal = x[order[row + 1], columns[row + 1, rank]] == x[order[row], columns[row, rank]]
        repeats[row, rank] = equal.reshape(len(row), -1).all(1)
        repeats = repeats.cummin(1).values
    if int(repeats.sum()) < least:
        return None

    own = (lengths.cumsum(0) - lengths)[order, None] + ranks
    holder = torch.arange(len(order), device="cpu")[:, None] * torch.cat([present[:1], ~repeats])
    sources = torch.empty(int(lengths.sum()), dtype=torch.long, device="cpu")
    return sources.index_copy_(0, own[present], own.gather(0, holder.cummax(0).values)[present])
