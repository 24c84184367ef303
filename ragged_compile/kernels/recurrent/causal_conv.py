"""A depthwise causal convolution over packed tokens, whose history restarts at each sequence."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.kernels.recurrent import plan as tables
from ragged_compile.kernels.recurrent.plan import RecurrentPlan


def _finished(total: Tensor, bias: Tensor | None, silu: bool, like: Tensor) -> Tensor:
    total = total if bias is None else total.add_(bias)
    return (F.silu(total, inplace=True) if silu else total).to(like.dtype)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def recent(history: Tensor, count: int) -> Tensor:
    """Returns the last `count` columns of [sequences, channels, columns], with zeros before its start."""
    return F.pad(history, (count - history.shape[2], 0))


def step(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, silu: bool) -> Tensor:
    """Convolves one new token for each sequence."""
    window = torch.cat([recent(history, weight.shape[1] - 1).to(x.dtype), x[..., None]], 2)
    return _finished((_wide(window) * weight).sum(2), bias, silu, x)


def ragged(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, silu: bool, plan: RecurrentPlan
) -> Tensor:
    """Convolves packed tokens, and gives zeros for the rows that are in no sequence.

    `x` is [tokens, channels], `weight` is [channels, taps], and `history` holds what came before each sequence.
    """
    if not plan.longest:
        return x.new_zeros(x.shape)
    taps, behind, wide = _wide(weight).t().contiguous(), weight.shape[1] - 1, _wide(x.contiguous())
    total = wide * taps[-1]
    for lag in range(1, behind + 1):
        total[lag:].addcmul_(wide[:-lag], taps[-1 - lag])
    # That took each sequence's first rows from its neighbour, so they are done again.
    rows, sequence, offset = plan.derive(tables.tokens, behind, x.device)
    edges = wide.new_zeros(len(plan.lengths), 2 * behind, x.shape[1])
    if history is not None:
        edges[:, :behind] = recent(history, behind).mT
    edges[sequence, offset + behind] = wide[rows]
    total[rows] = sum((edges[sequence, offset + tap] * taps[tap] for tap in range(behind + 1)), wide.new_zeros(()))
    (outside,) = plan.derive(tables.outside, len(x), x.device)
    return _finished(total, bias, silu, x).index_fill_(0, outside, 0)


def history_after(x: Tensor, history: Tensor, plan: RecurrentPlan) -> Tensor:
    """Returns each sequence's last inputs, as many as `history` holds."""
    starts, lengths = (part.to(x.device, non_blocking=True)[:, None] for part in (plan.starts, plan.lengths))
    kept = history.shape[2]
    place = lengths + torch.arange(kept, device=x.device)  # It counts through the old columns, and then the new.
    old = history.gather(2, place.clamp(max=kept - 1)[:, None].expand_as(history))
    new = x[(starts + place - kept).clamp(0, len(x) - 1)].mT.to(history.dtype)
    return torch.where((place < kept)[:, None], old, new)
