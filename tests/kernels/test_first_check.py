"""A kernel's first check tells its kind of mask from that kind's neighbours, whatever the model's operands are."""

import pytest
import torch

from ragged_compile.kernels.attention import dispatch, oracle
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.attention.plan import Pattern, Plan
from ragged_compile.ops import attention


def tail_of(length, queries, is_shifted=False):
    """Causal attention of a sequence's last queries. Shifted, they end before its last key."""
    keys = torch.ones(1, length, dtype=torch.bool)
    column = torch.arange(length)[None]
    asking = (column >= length - queries - is_shifted) & (column < length - is_shifted)
    return Plan.of(*attention.plan([asking, keys, keys], [1, queries, 0], torch.device("cpu")))


class OffByOne(type(dispatch.TORCH)):
    def __init__(self, edge, step):
        self.edge, self.step = edge, step

    def run(self, call):
        bound, last = call.plan.intervals[self.edge], call.plan.k_offsets[-1]
        right = bound.clone()
        bound.add_(self.step).clamp_(0, last)
        oracle.attend(call)
        bound.copy_(right)


@pytest.mark.parametrize("edge, step", [(1, 1), (1, -1), (0, 1)], ids=["one more", "one fewer", "not the first"])
def test_one_key_among_five_hundred(edge, step):
    q, k, v = (torch.randn(rows, 4, 64, dtype=torch.bfloat16) * 0.3 for rows in (2, 500, 500))
    call = AttentionCall.of(q, k, v + 1, tail_of(500, 2), 0.125, torch.empty_like(q), None)
    OffByOne(edge, step).run(call)
    assert oracle.spot_check(call), "these operands are meant to hide the fault"
    assert dispatch.FORWARD.is_right(dispatch.TORCH, call) and not dispatch.FORWARD.is_right(OffByOne(edge, step), call)


def test_queries_that_end_before_the_last_key_are_no_window():
    """A library's kernel would take the window's negative edge for none, and show them their own labels."""
    assert tail_of(40, 3).pattern is Pattern.CAUSAL and tail_of(40, 3, is_shifted=True).pattern is Pattern.INTERVALS
