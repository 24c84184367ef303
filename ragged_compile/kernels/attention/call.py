"""One layer's attention, as every kernel is given it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ragged_compile.kernels.attention.plan import Plan, Segment
from ragged_compile.kernels.triton_support import allows_tf32


class Config(NamedTuple):
    """The settings of a layer that decide its kernel, together with the plan's pattern."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    softcap: float = 0.0
    biased: bool = False
    dropout: float = 0.0
    trains: bool = False  # A backward will follow.
    trains_bias: bool = False
    tf32: bool = False  # torch's setting lets fp32 products use tensor cores.


class Bias(NamedTuple):
    """A padded tensor that is added to the scores. It is read at each token's own sequence and column."""

    values: Tensor  # It is [sequences, heads, queries, keys], and any axis may be 1. If boolean, false hides a pair.
    q_places: Tensor  # It is [tokens, 2], with each query's sequence and column.
    k_places: Tensor  # It has the same for the keys, in the order that intervals count them.

    def _picks(self, segment: Segment) -> dict[int, Tensor]:
        """Returns the indices of a segment in the sequence, query and key axes of `values`."""
        queries = self.q_places[segment.q_start : segment.q_end]
        return {0: queries[:1, 0], 2: queries[:, 1], 3: self.k_places[segment.k_start : segment.k_end, 1]}

    def add_block(self, total: Tensor, segment: Segment, block: Tensor) -> None:
        """Adds a block into `total`, which has the shape of `values`, at the places that `block` reads."""
        picks = self._picks(segment) | {1: torch.arange(total.shape[1], device=total.device)}
        picks = {dim: at[:1] * 0 if total.shape[dim] == 1 else at for dim, at in picks.items()}
        places = tuple(picks[dim].view(-1, *[1] * (3 - dim)) for dim in range(4))
        total.index_put_(places, block[None].sum_to_size([len(at) for at in places]).to(total.dtype), accumulate=True)

    def block(self, segment: Segment) -> Tensor:
        """Returns the additive bias of a part of one sequence, as [heads or 1, queries or 1, keys or 1]."""
        block = self.values
        for dim, picks in self._picks(segment).items():
            if block.shape[dim] == 1:
                continue
            # Places rise, so a block with no hole is a view.
            if picks.is_cpu and len(picks) and (first := int(picks[0])) + len(picks) - 1 == int(picks[-1]):
                block = block.narrow(dim, first, len(picks))
            else:
                block = block.index_select(dim, picks)
        return torch.where(block[0], 0.0, float("-inf")) if block.dtype == torch.bool else block[0]


class AttentionCall(NamedTuple):
    """The operands of one layer's attention, and the tensors for its results.

    q, k, v and `out` are [tokens, heads, size] with a contiguous last axis, and `out` is wholly contiguous. `lse` is
    the log-sum-exp of each query's scores, as [tokens, heads].
    """

    q: Tensor
    k: Tensor
    v: Tensor
    plan: Plan
    config: Config
    out: Tensor
    lse: Tensor | None
    bias: Bias | None
    sinks: Tensor | None  # They are applied after the kernel, from `lse`.
    seed: Tensor | None  # It is the `dropout.seed_table`, if there is dropout.

    @staticmethod
    def of(
        q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, out: Tensor, lse: Tensor | None,
        softcap: float = 0.0, sinks: Tensor | None = None,
        bias: Tensor | None = None, q_places: Tensor | None = None, k_places: Tensor | None = None,
        dropout: float = 0.0, seed: Tensor | None = None, trains: bool = False,
    ) -> "AttentionCall":  # fmt: skip
        """Builds a call and its `Config`. It raises `ValueError` if q, k and v don't fit together."""
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
        (_, heads, size), (keys, kv_heads, value_size) = q.shape, v.shape
        if k.shape != (keys, kv_heads, size) or heads % kv_heads or not q.dtype == k.dtype == v.dtype:
            operands = ", ".join(f"{x.dtype} {list(x.shape)}" for x in (q, k, v))
            raise ValueError(f"q, k and v don't fit together: {operands}")
        assert (seed is not None) == (dropout > 0)
        config = Config(heads, kv_heads, size, value_size, scale, q.dtype, q.device, softcap, False, dropout, trains)
        config = config._replace(tf32=True) if allows_tf32(q) else config
        if bias is None:
            return AttentionCall(q, k, v, plan, config, out, lse, None, sinks, seed)
        assert q_places is not None and k_places is not None
        config = config._replace(biased=True)
        return AttentionCall(q, k, v, plan, config, out, lse, Bias(bias, q_places, k_places), sinks, seed)


class Gradients(NamedTuple):
    """The two tensors that a backward is given, and then the zeros that it adds to. All are contiguous."""

    out: Tensor
    delta: Tensor  # It is sum(out's gradient * out), less the gradient of `lse`, as [tokens, heads].
    q: Tensor
    k: Tensor  # Its rows, like v's, are in the order that intervals count the keys.
    v: Tensor
    bias: Tensor | None


def broadcast_strides(tensor: Tensor) -> list[int]:
    """Returns the tensor's strides, with 0 for each axis of size 1, so that a kernel broadcasts it."""
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))
