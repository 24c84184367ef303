"""Gated DeltaNet by its definition, and a check of `RecurrentState` against it."""

import itertools

import torch
import torch.nn.functional as F

import ragged_compile

KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, CHANNELS, TAPS = 2, 4, 16, 32, 6, 4


def delta_inputs(tokens, dtype=torch.float32, device="cpu"):
    q, k, v = (torch.randn(tokens, *sizes) for sizes in ((KEY_HEADS, KEY_SIZE),) * 2 + ((HEADS, VALUE_SIZE),))
    return [x.to(device, dtype) for x in (q, k, v, -0.2 * torch.rand(tokens, HEADS), torch.rand(tokens, HEADS))]


def plain_delta(q, k, v, g, beta, state):
    """One sequence, a token and a head at a time."""
    q, k, v, g, beta, state = (x.cpu().double().clone() for x in (q, k, v, g, beta, state))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    out = torch.zeros_like(v)
    for token, head in itertools.product(range(len(v)), range(v.shape[1])):
        query, key = (x[token, head * x.shape[1] // v.shape[1]] for x in (q, k))
        state[head] *= g[token, head].exp()
        state[head] += key.outer(beta[token, head] * (v[token, head] - state[head].t() @ key))
        out[token, head] = state[head].t() @ query * len(query) ** -0.5
    return out.float(), state.float()


def plain_conv(x, weight, history):
    joined = torch.cat([history.cpu().float(), x.cpu().float().t()], 1)
    return F.silu(F.conv1d(joined, weight.cpu().float()[:, None], groups=len(weight))).t(), joined[:, 1 - TAPS :]


class Server:
    """One layer's pools. Slots start as NaN, so reading a leftover shows."""

    def __init__(self, slots=6, dtype=torch.float32, device="cpu", **bounds):
        self.state = ragged_compile.RecurrentState(slots, device=device, **bounds)
        self.weight = torch.randn(CHANNELS, TAPS).to(device, dtype)
        self.histories = torch.full((slots, CHANNELS, TAPS - 1), torch.nan, dtype=dtype, device=device)
        self.states = torch.full((slots, HEADS, KEY_SIZE, VALUE_SIZE), torch.nan, device=device)

    def inputs(self, tokens):
        return [
            torch.randn(tokens, CHANNELS).to(self.weight),
            *delta_inputs(tokens, self.weight.dtype, self.weight.device),
        ]

    def layer(self, x, *inputs):
        return self.state.conv(x, self.weight, self.histories), self.state.run(*inputs, self.states)

    def check(self, lengths, slots, seq_lens, flags=None, filler=0, inputs=None, run=None, tolerance=1e-4):
        offsets = list(itertools.accumulate(lengths, initial=0))
        x, *inputs = inputs or self.inputs(offsets[-1] + filler)
        outs = [torch.zeros(x.shape), torch.zeros(inputs[2].shape)]
        pools = [pool.cpu().float().clone() for pool in (self.histories, self.states)]
        for (start, end), slot, total in zip(itertools.pairwise(offsets), slots, seq_lens, strict=True):
            if start < end and slot >= 0:
                history, state = (pool[slot] if total > end - start else torch.zeros_like(pool[0]) for pool in pools)
                outs[0][start:end], pools[0][slot] = plain_conv(x[start:end], self.weight, history)
                outs[1][start:end], pools[1][slot] = plain_delta(*(each[start:end] for each in inputs), state)
        split = self.state.plan(offsets, slots, seq_lens, flags)
        actual = [each.cpu().float() for each in (*(run or self.layer)(x, *inputs), self.histories, self.states)]
        torch.testing.assert_close(actual, [*outs, *pools], atol=tolerance, rtol=tolerance, equal_nan=True)
        assert not any(out.isnan().any() for out in actual[:2])
        return split


def check_mixed_batches(server, tolerance=1e-4):
    server.check([70, 2, 1], [3, 0, 5], [70, 2, 1], tolerance=tolerance)
    server.check([1, 1, 5, 0, 1, 2], [5, 3, 0, -1, 1, -1], [2, 71, 7, 0, 1, 2], filler=3, tolerance=tolerance)


def check_captured_decodes(server, capture, tolerance=1e-4):
    """`server` has max_segments=4."""
    inputs = server.inputs(4)
    assert (
        server.check([1] * 4, [0, 1, 2, 3], [1] * 4, [False] * 4, inputs=inputs, tolerance=tolerance).num_decodes == 4
    )
    server.state.plan([0] * 5, [-1] * 4, [0] * 4)
    replay, results = capture(lambda: server.layer(*inputs))
    for layout in (([1, 1, 0, 0], [2, 5, -1, -1], [2, 1, 0, 0]), ([1, 1, 1], [-1, 0, -1], [1, 9, 1]), ([0], [-1], [0])):
        for buffer, fresh in zip(inputs, server.inputs(4), strict=True):
            buffer.copy_(fresh)
        server.check(*layout, inputs=inputs, run=lambda *_: (replay(), results)[1], tolerance=tolerance)
