"""The rule by which dropout keeps an element. It depends on the element's padded position, whichever rows run.

Each row of the padded tensor draws a random 32-bit seed, and so does each column. An element is kept if the product of
its two seeds, made odd and wrapped to 32 bits, reaches a threshold. Those products are uniform and pairwise
independent. So any kernel can work out any part of the mask, and a backward finds its forward's mask without storing
it.
"""

import torch
from torch import Tensor

_SIGN = 2**31
_WIDEST_TILE = 256  # A kernel reads the seeds of a whole tile, which may reach this far past the last query or key.


def draw_seeds(sizes: list[int], device: torch.device) -> Tensor:
    """Draws seeds from the device's own generator, so whatever restores that generator also restores the mask."""
    return torch.randint(-_SIGN, _SIGN, sizes, dtype=torch.int32, device=device)


def threshold(rate: float) -> int:
    """Returns the int32 that a product of seeds must reach for its element to be kept."""
    return min(round(rate * 2 * _SIGN) - _SIGN, _SIGN - 1)


def keep_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def is_kept(row_seeds: Tensor, column_seeds: Tensor, rate: float) -> Tensor:
    return (row_seeds | 1) * (column_seeds | 1) >= threshold(rate)


def seed_table(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """Builds the `seed` that attention's kernels take.

    `of_queries` is [queries, heads], and `of_keys` is [keys] in the order that intervals count them. Entry [query *
    heads + head, 0] of the result is a row's seed, and entry [key, 1] is a column's.
    """
    length = max((len(of_queries) + _WIDEST_TILE) * of_queries.shape[1], len(of_keys) + _WIDEST_TILE)
    table = of_keys.new_zeros(length, 2, dtype=torch.int64)
    table[: of_queries.numel(), 0], table[: len(of_keys), 1] = of_queries.flatten(), of_keys
    return table


def kept(seed: Tensor, rate: float, heads: int, queries: range, keys: range) -> Tensor:
    """Returns the [heads, queries, keys] mask of the weights that are kept, from a `seed_table`."""
    of_queries = seed[queries.start * heads : queries.stop * heads, 0].view(-1, heads).t()
    return is_kept(of_queries.int()[..., None], seed[keys.start : keys.stop, 1].int(), rate)
