"""One layer's attention, as every kernel is given it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ragged_compile.kernels.plan import Plan, Segment


class Config(NamedTuple):
    """All that picks a kernel, apart from the plan's pattern."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    softcap: float = 0.0
    biased: bool = False


class Bias(NamedTuple):
    """Added to the scores, and read at the tokens' original rows and columns."""

    values: Tensor  # [rows, heads, queries, keys], where any axis may be 1
    q_places: Tensor  # [tokens, 2]
    k_places: Tensor

    def block(self, plan: Plan, segment: Segment) -> Tensor:
        """[heads or 1, queries or 1, keys or 1] for a part of one batch row."""
        queries, seen = self.q_places[segment.q_start : segment.q_end], slice(segment.k_start, segment.k_end)
        keys = self.k_places[seen if plan.key_index is None else plan.key_index[seen], 1]
        block = self.values
        for dim, picks in ((0, queries[:1, 0]), (2, queries[:, 1]), (3, keys)):
            if block.shape[dim] == 1:
                continue
            # Places rise, so a block with no hole is a view.
            if picks.is_cpu and len(picks) and (first := int(picks[0])) + len(picks) - 1 == int(picks[-1]):
                block = block.narrow(dim, first, len(picks))
            else:
                block = block.index_select(dim, picks)
        return block[0]


class Job(NamedTuple):
    """Tensors are [tokens, heads, size] with a contiguous last axis. `out` is contiguous; `lse` is [tokens, heads]."""

    q: Tensor
    k: Tensor
    v: Tensor
    plan: Plan
    config: Config
    out: Tensor
    lse: Tensor | None
    bias: Bias | None
    sinks: Tensor | None  # applied after the kernel, from `lse`

    @staticmethod
    def of(
        q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, out: Tensor, lse: Tensor | None,
        softcap: float = 0.0, sinks: Tensor | None = None,
        bias: Tensor | None = None, q_places: Tensor | None = None, k_places: Tensor | None = None,
    ) -> "Job":  # fmt: skip
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
        config = Config(
            q.shape[1], k.shape[1], q.shape[2], v.shape[2], scale, q.dtype, q.device, softcap, bias is not None
        )
        if bias is None:
            return Job(q, k, v, plan, config, out, lse, None, sinks)
        assert q_places is not None and k_places is not None
        return Job(q, k, v, plan, config, out, lse, Bias(bias, q_places, k_places), sinks)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))
