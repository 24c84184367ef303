"""`AttentionState` over a cache, paged or not, with windows and chunks."""

import pytest
import torch
import torch.nn.functional as F

from ragged_compile import AttentionState
from ragged_compile.ops import attention
from tests.support.paged import KEYS, LAYOUTS, OFFSETS, SIGHTS, assert_attends, example, seen


@pytest.mark.parametrize("sight", SIGHTS, ids=str)
@pytest.mark.parametrize("kernel", ["cpp", "torch"])
def test_on_the_cpu(kernel, sight):
    assert_attends(sight, torch.float32, kernel=kernel)


@pytest.mark.parametrize("sight", SIGHTS[::2], ids=str)
@pytest.mark.parametrize("kernel", ["triton", "flash", "flashinfer", "flashinfer-fa3"])
def test_on_the_gpus_kernels(kernel, sight, gpu, request):
    if kernel.startswith("flashinfer"):
        request.getfixturevalue("flashinfer")
    assert_attends(sight, torch.bfloat16, kernel=kernel)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_pool_is_read_in_place(layout, monkeypatch):
    (q, pages, table, *_), state, read = example({}), AttentionState(4, 16, num_kv_heads=2), []
    monkeypatch.setattr(attention, "run_into", lambda q, k, v, *rest: read.extend([k.data_ptr(), v.data_ptr()]))
    state.plan(OFFSETS, kv_lens=KEYS, page_table=table)
    state.run(q, *(pools := layout(pages)))
    assert read == [pool.data_ptr() for pool in pools]


def test_a_window_without_a_cache_and_a_batch_with_no_query():
    state, (q, k, v) = AttentionState(2, 8, causal=True, window=3), torch.randn(3, 9, 2, 8)
    state.plan([0, 9])
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), seen(9, 9, True, 3))
    torch.testing.assert_close(state.run(q, k, v), expected.transpose(0, 1))
    state.plan([0, 0], kv_lens=[2], page_table=[[0]])
    assert state.run(q[:0], k[None], v[None]).shape == (0, 2, 8)


@pytest.mark.parametrize(
    "kv_lens, page_table, message",
    [
        (None, [[0]], "needs kv_lens"),
        ([1], [[0]], "fewer than its 2 queries"),
        ([3, 3], [[0]], r"kv_lens has shape \[2\]"),
        ([3], [0], r"page_table has shape \[1\]"),
        ([3], [[0.5]], "dtype int32 or int64"),
        ([3], [[0], [0, 1]], "an even list"),
        ([5], [[0]], "more than the page_table's 1 pages of 4 hold"),
        ([5], [[0, -1]], r"page_table\[0, 1\] is -1"),
        ([5], [[3, 0]], "is 3, but the cache has 3 pages"),
    ],
)
def test_a_bad_table_is_refused(kv_lens, page_table, message):
    state, pages = AttentionState(2, 8), torch.randn(3, 4, 2, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        state.plan([0, 2], kv_lens=kv_lens, page_table=page_table)
        state.run(torch.randn(2, 2, 8), pages, pages)
