"""Finds the sequences whose caches begin alike. Equality is read from the caches themselves, in every layer."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The fewest keys that a shared prefix may have, and that sharing must save over the whole batch.
_SHORTEST, _FEWEST_SAVED = 16, 128


class Shared(NamedTuple):
    """The prefixes that sequences have in common, as [sequences] tensors on the host.

    From column `starts[i]`, sequence i holds the same `lengths[i]` entries that sequence `leaders[i]` holds from its
    own start.
    """

    leaders: Tensor
    starts: Tensor
    lengths: Tensor  # This is 0 for a sequence that shares nothing.


def _common_length(first: list[float], second: list[float]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _groups(order: list[int], common: list[int], least: int) -> list[tuple[list[int], int]]:
    """Finds the runs of sorted neighbours that share at least `least` keys, each with the length that all share."""
    runs = itertools.groupby(range(len(common)), lambda at: common[at] >= least)
    links = [list(run) for is_linked, run in runs if is_linked]
    return [(order[run[0] : run[-1] + 2], min(common[at] for at in run)) for run in links]


def _saved(groups: list[tuple[list[int], int]]) -> int:
    return sum((len(sequences) - 1) * length for sequences, length in groups)


def find_shared(caches: Sequence[Tensor], starts: list[int]) -> Shared | None:
    """Finds the prefixes that are worth sharing among [sequences, heads, columns, size] caches, or returns None.

    One feature of the last cache proposes the groups, and then every cache must confirm them.
    """
    features = [sequence[start:] for sequence, start in zip(caches[-1][:, 0, :, 0].tolist(), starts, strict=True)]
    order = sorted(range(len(starts)), key=features.__getitem__)
    common = [_common_length(features[a], features[b]) for a, b in itertools.pairwise(order)]
    groups = max((_groups(order, common, n) for n in set(common) if n >= _SHORTEST), key=_saved, default=[])
    if _saved(groups) < _FEWEST_SAVED:
        return None
    leaders, lengths = torch.arange(len(starts), device="cpu"), torch.zeros(len(starts), dtype=torch.long, device="cpu")
    for sequences, length in groups:
        prefixes = ([cache[sequence].narrow(1, starts[sequence], length) for sequence in sequences] for cache in caches)
        if all(torch.equal(first, other) for first, *others in prefixes for other in others):
            leaders[sequences], lengths[sequences] = sequences[0], length
    return Shared(leaders, torch.tensor(starts, device="cpu"), lengths) if lengths.any() else None
