"""A mixed batch over a paged cache, with what attention should give."""

import itertools

import torch
import torch.nn.functional as F

from ragged_compile import AttentionState

PAGE, POOL, QUERIES, KEYS = 4, 24, [5, 1, 0, 3, 0, 1], [14, 21, 0, 3, 6, 1]  # chunks, decodes and idle slots
OFFSETS = [0, *itertools.accumulate(QUERIES)]
SIGHTS = [{"causal": True}, {}, {"causal": True, "window": 6}, {"window": 2}, {"causal": True, "chunk": 5}]

LAYOUTS = [
    lambda pages: pages,
    lambda pages: pages.transpose(0, 1).contiguous().unbind(1),  # each page's keys beside its values
    lambda pages: pages.transpose(2, 3).contiguous().transpose(2, 3),  # heads before slots
]


def seen(queries, keys, causal=False, window=10**6, chunk=10**6):
    key = torch.arange(keys)
    query = key[keys - queries :, None]
    return ((key <= query) | (not causal)) & ((query - key).abs() < window) & (key // chunk == query // chunk)


def example(sight, dtype=torch.float32):
    """Whatever no query sees is NaN, and a page that none sees has left the table."""
    q, pages = torch.randn(OFFSETS[-1], 4, 16).to(dtype), torch.full((2, POOL, PAGE, 2, 16), torch.nan, dtype=dtype)
    table, free, packed, expected = torch.full((len(KEYS), 6), -1), iter(torch.randperm(POOL)), [], []
    for segment, (own, keys) in enumerate(zip(q.split(QUERIES), KEYS, strict=True)):
        packed.append(kv := torch.randn(2, keys, 2, 16).to(dtype))
        mask = seen(len(own), keys, **sight)
        for key in mask.any(0).nonzero()[:, 0]:
            if table[segment, key // PAGE] < 0:
                table[segment, key // PAGE] = next(free)
            pages[:, table[segment, key // PAGE], key % PAGE] = kv[:, key]
        if len(own):
            heads_first = (x.float().transpose(0, 1) for x in (own, *kv))
            expected.append(F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1))
    return q, pages, table, torch.cat(packed, 1), torch.cat(expected)


def assert_attends(sight, dtype, device="cpu", **settings):
    q, pages, table, packed, expected = (each.to(device) for each in example(sight, dtype))
    tolerance = 1e-5 if dtype == torch.float32 else 3e-2
    state = AttentionState(4, 16, num_kv_heads=2, device=device, **sight, **settings)
    for keys, page_table in *((layout(pages), table) for layout in LAYOUTS), (packed, None):
        state.plan(OFFSETS, kv_lens=KEYS, page_table=page_table)
        torch.testing.assert_close(state.run(q, *keys).float(), expected, atol=tolerance, rtol=tolerance)
