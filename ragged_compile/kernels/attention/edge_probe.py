"""Operands on which a kernel that is off by one key gives a very different result.

On a model's own operands, one key among hundreds changes less than rounding does, so a check can pass by luck. Here
each query points straight at a key on an edge of its interval, just inside or just outside.
"""

import math
import random

import torch
from torch import Tensor

from ragged_compile.kernels.attention.call import AttentionCall, empty_lse

_SCORE = 12.0  # A query scores this with the key that it aims at, which then takes nearly all the weight if seen.


def _in_place_of(keys: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
    """Returns a tensor with the strides of `keys`, which holds `rows` at the places that the plan reads."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(keys.shape, keys.stride(), strict=True))
    own = keys.new_zeros(extent).as_strided(keys.shape, keys.stride())
    return own.index_put_((visible,), rows.to(own))


def _signs(source: random.Random, *shape: int) -> Tensor:
    """Returns a tensor of random 1s and -1s.

    It avoids torch's random ops. They are refused in a batched backward, where a kernel's first check may fall.
    """
    # One more byte is drawn, so that the buffer is never empty.
    drawn = torch.frombuffer(bytearray(source.randbytes(math.prod(shape) + 1)), dtype=torch.int8)
    return (drawn[1:] & 1).view(shape) * 2 - 1


def probing_the_edges(call: AttentionCall) -> AttentionCall:
    """Returns a copy of the call in which each query aims at a key on an edge of its interval."""
    config, plan, device = call.config, call.plan, call.q.device
    source, count = random.Random(0), plan.k_offsets[-1]
    k, v = (_signs(source, count, config.kv_heads, size).to(device) for size in (config.head_dim, config.value_dim))
    lo, hi = (bound[: len(call.q), None].long() for bound in plan.intervals)
    rows, heads = (torch.arange(size, device=device) for size in call.q.shape[:2])
    edges = torch.cat([hi, hi - 1, lo - 1, lo], 1).clamp(0, count - 1)
    aimed_at = edges.gather(1, (rows[:, None] + heads) % 4)
    q = k[aimed_at, heads // (config.heads // config.kv_heads)] * (_SCORE / (config.head_dim * (config.scale or 1)))
    visible = torch.arange(count, device=device) if plan.key_index is None else plan.key_index[:count].long()
    k, v = _in_place_of(call.k, k, visible), _in_place_of(call.v, v, visible)
    lse = None if call.lse is None else empty_lse(call.q)
    return call._replace(q=q.to(call.q), k=k, v=v, out=torch.empty_like(call.out), lse=lse, sinks=None)
