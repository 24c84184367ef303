"""Attention dropout, as a hash of the seed, the query, the head and the key's position.

Every kernel computes this same function, so a backward finds its forward's mask without storing it.
"""

import torch
from torch import Tensor

_WORD = 2**32 - 1


def new_seed(device: torch.device) -> Tensor:
    """From the device's own generator, so whatever restores that one also restores the mask."""
    return torch.randint(2**31, (2,), device=device)


def threshold(rate: float) -> int:
    return min(round(rate * 2**32), _WORD)


def keep_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def _mix(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)


def kept(seed: Tensor, rate: float, heads: int, queries: range, keys: range) -> Tensor:
    """[heads, queries, keys]."""
    slots = torch.arange(queries.start * heads, queries.stop * heads, device=seed.device).view(-1, heads).t()
    positions = torch.arange(keys.start, keys.stop, device=seed.device)
    return _mix(_mix((seed[0] ^ slots) & _WORD)[..., None] + _mix(seed[1] ^ positions) & _WORD) >= threshold(rate)
