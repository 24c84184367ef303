"""The gated delta rule over packed tokens, from torch's own ops. For each head, with a state S of [key, value]:

S <- exp(g) S;   S <- S + k (beta (v - S^T k))^T;   out = S^T q / sqrt(key size)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ragged_compile.kernels.recurrent import plan as tables
from ragged_compile.kernels.recurrent.plan import Chunks, RecurrentPlan


class Inputs(NamedTuple):
    """The per-token operands of the delta rule.

    q, k and v are [tokens, heads, size], and q and k may have fewer heads. The gates are [tokens, heads].
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


class DeltaCall(NamedTuple):
    """One layer's delta rule. A kernel returns its output and its final states."""

    inputs: Inputs
    state: Tensor  # [sequences, heads, key size, value size]
    normalize: bool
    plan: RecurrentPlan | None = None  # With no plan, each sequence has one token.


def state_type(v: Tensor) -> torch.dtype:
    return torch.promote_types(v.dtype, torch.float32)


def _prepared(inputs: Inputs, normalize: bool) -> Inputs:
    q, k, v, g, beta = (x.to(state_type(inputs.v)) for x in inputs)
    if normalize:
        q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, group = q * q.shape[2] ** -0.5, v.shape[1] // k.shape[1]
    if group > 1:
        q, k = q.repeat_interleave(group, 1), k.repeat_interleave(group, 1)
    return Inputs(q, k, v, g, beta)


def step(inputs: Inputs, state: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    """Advances each sequence by one token. It reads nothing on the host, so it can be captured."""
    q, k, v, g, beta = _prepared(inputs, normalize)
    state = state * g.exp()[..., None, None]
    change = beta[..., None, None] * (v[:, :, None] - k[:, :, None] @ state)
    state = state.addcmul_(k[..., None], change)
    return (q[:, :, None] @ state)[:, :, 0].to(inputs.v.dtype), state


def _in_chunks(x: Tensor, chunks: Chunks) -> Tensor:
    """Gathers packed rows into [chunks, heads, size, ...].

    Past a sequence's end all is zero, and such a step leaves the state alone.
    """
    x = x.index_select(0, chunks.rows).unflatten(0, chunks.inside.shape)
    return x.masked_fill_(~chunks.inside.view(*x.shape[:2], *[1] * (x.ndim - 2)), 0).transpose(1, 2).contiguous()


def chunked(inputs: Inputs, state: Tensor, normalize: bool, plan: RecurrentPlan) -> tuple[Tensor, Tensor]:
    """Returns the output and the final states, computed a chunk of tokens at a time.

    Within a chunk the steps are one triangular system, so only the chunks of a sequence go in turn.
    """
    out, final = inputs.v.new_zeros(inputs.v.shape), state.to(state_type(inputs.v), copy=True)
    if not plan.longest:
        return out, final
    size = min(plan.longest, 32 if out.is_cpu else 64)
    chunks = Chunks(*plan.derive(tables.chunks, size, out.device))
    q, k, v, g, beta = (_in_chunks(x, chunks) for x in _prepared(inputs, normalize))
    decayed = g.cumsum(2)[..., None]  # It is the log of the decay since the chunk began.
    # The decay between two tokens is summed afresh. A difference of `decayed` would lose it after a very low gate.
    between = g[..., None].expand(*g.shape, size).tril(-1).cumsum_(2).exp_().tril_()
    gated_k = k * beta[..., None]
    known = torch.cat([v * beta[..., None], gated_k * decayed.exp()], 3)
    solved = torch.linalg.solve_triangular(gated_k @ k.mT * between, known, upper=False, unitriangular=True)
    own_change, from_state = solved.split([v.shape[3], k.shape[3]], 3)
    within = q @ k.mT * between
    q, k, kept = q * decayed.exp(), k * between[:, :, -1, :, None], decayed[:, :, -1:].exp()

    state, results, first = final[chunks.order], torch.empty_like(v), 0
    for active in chunks.active:
        these, current = slice(first, first + active), state[:active]
        change = own_change[these] - from_state[these] @ current
        results[these] = q[these] @ current + within[these] @ change
        current.mul_(kept[these]).add_(k[these].mT @ change)
        first += active
    results = results.transpose(1, 2).flatten(0, 1).index_select(0, chunks.real).to(out.dtype)
    return out.index_copy_(0, chunks.rows[chunks.real], results), final.index_copy_(0, chunks.order, state)
