"""Finds the sequences whose caches begin alike. Equality is read from the caches themselves, in every layer."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SHORTEST, _FEWEST_SAVED = 16, 128  # keys of one prefix, and of the batch


class Shared(NamedTuple):
    """From its start, each sequence holds the `lengths` entries that its leader holds from its own. On the host."""

    leaders: Tensor
    starts: Tensor
    lengths: Tensor  # 0 for one that shares nothing


def _common_length(first: list[float], second: list[float]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _groups(order: list[int], common: list[int], least: int) -> list[tuple[list[int], int]]:
    """Runs of neighbours that share at least that much, with what all of a run share."""
    runs = itertools.groupby(range(len(common)), lambda at: common[at] >= least)
    links = [list(run) for is_linked, run in runs if is_linked]
    return [(order[run[0] : run[-1] + 2], min(common[at] for at in run)) for run in links]


def _saved(groups: list[tuple[list[int], int]]) -> int:
    return sum((len(rows) - 1) * length for rows, length in groups)


def find_shared(caches: Sequence[Tensor], starts: list[int]) -> Shared | None:
    """`caches` are [sequences, heads, columns, size]. One feature of the last proposes groups, and all confirm them."""
    features = [row[start:] for row, start in zip(caches[-1][:, 0, :, 0].tolist(), starts, strict=True)]
    order = sorted(range(len(starts)), key=features.__getitem__)
    common = [_common_length(features[a], features[b]) for a, b in itertools.pairwise(order)]
    groups = max((_groups(order, common, n) for n in set(common) if n >= _SHORTEST), key=_saved, default=[])
    if _saved(groups) < _FEWEST_SAVED:
        return None
    leaders, lengths = torch.arange(len(starts), device="cpu"), torch.zeros(len(starts), dtype=torch.long, device="cpu")
    for rows, length in groups:
        prefixes = ([cache[row].narrow(1, starts[row], length) for row in rows] for cache in caches)
        if all(torch.equal(first, other) for first, *others in prefixes for other in others):
            leaders[rows], lengths[rows] = rows[0], length
    return Shared(leaders, torch.tensor(starts, device="cpu"), lengths) if lengths.any() else None
