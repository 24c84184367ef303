"""Attention in a decode step: writes each live sequence's new entry into the cache, and reads that in place."""

from typing import Any

import torch
from torch import Tensor

from ragged_compile.core import running
from ragged_compile.kernels.attention import cascade
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.ops import attention, large_scores
from ragged_compile.ops.caches import cache_rows, pitch_of
from ragged_compile.ops.decode.plan import DecodePlan
from ragged_compile.ops.decode.rooms import active_step
from ragged_compile.ops.define import STEP_FORMS, define


def _live_sequences(count: int) -> Tensor:
    step = active_step()
    if step and step.live is not None and step.live.shape == (count,):
        return step.live != 0
    return torch.ones(count, dtype=torch.bool, device="cpu")


# This op marks every sequence as live, unless the step's caller vouches for fewer.
live_sequences = define(
    "live_sequences(SymInt count) -> Tensor",
    _live_sequences,
    lambda count: torch.empty(count, dtype=torch.bool, device="cpu"),
)


def run(
    q: Tensor, new_keys: Tensor | None, new_values: Tensor | None, keys: Tensor, values: Tensor, plan: DecodePlan,
    scale: float, kernel: str, *, layer: str = "", out: Tensor | None = None, **scores: Any,
) -> Tensor:  # fmt: skip
    """Writes the new keys and values into the caches, and attends over those. It is safe to run twice.

    The first three operands are [rows, heads, size], and the caches are [sequences, heads, columns, size].
    """
    pitch = pitch_of(keys)
    own = plan.of(keys, values, pitch)
    for cache, new in (keys, new_keys), (values, new_values):
        if new is not None and plan.is_whole:
            cache.select(2, own.column).copy_(new[: plan.count])
        elif new is not None:
            cache.select(2, own.column).index_copy_(0, plan.sequences, new[: plan.count])
    k, v = cache_rows(keys, pitch), cache_rows(values, pitch)
    if own.weakly_hidden is not None:  # Their scores aren't computed, so the keys' own sizes stand in for those.
        large_scores.note_scores(k[own.weakly_hidden], large_scores.largest_input(plan.sight.score_limit))
    out = q.new_empty(q.shape[0], q.shape[1], v.shape[2]) if out is None else out
    if own.cascade and not running.is_explaining():
        cascade.attend(own.cascade, AttentionCall.of(q, k, v, own.plan, scale, out, None, **scores), kernel)
    else:
        operands = q, k, v, own.table, own.header, scale, kernel
        STEP_FORMS[attention.run](*operands, layer=layer, out=out, **scores, **own.scores)
    return out


STEP_FORMS[run] = lambda *operands, **settings: (run(*operands, **settings),)
