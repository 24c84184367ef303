"""Batches for the attention ops, with the dense attention that each must equal."""

import dataclasses
import itertools

import torch
import torch.nn.functional as F

from ragged_compile.kernels import oracle
from ragged_compile.kernels.job import Job
from ragged_compile.kernels.plan import Plan
from ragged_compile.ops import library
from tests.support.models import keep_of

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float64: 1e-12}


@dataclasses.dataclass
class Case:
    facts: list
    causal: bool = False
    filler: int = 0

    @property
    def size(self):
        return int(self.facts[0].sum()) + self.filler

    def plan(self, device="cpu"):
        return library.plan(self.facts, [self.causal, self.size, 0], torch.device(device))

    def operands(self, heads=4, kv_heads=2, head_dim=32, dtype=torch.float32, device="cpu", value_dim=None):
        """Filler rows are NaN, so reading one shows."""
        shapes = [(0, heads, head_dim), (1, kv_heads, head_dim), (1, kv_heads, value_dim or head_dim)]
        real = (torch.randn(int(self.facts[side].sum()), *rest) for side, *rest in shapes)
        return [F.pad(x, (0, 0, 0, 0, 0, self.filler), value=torch.nan).to(device, dtype) for x in real]

    def score_changes(self, heads=4, softcap=3.0):
        """A bias that hides some keys and is shared along random axes, and a soft cap."""
        (rows, queries), keys = self.facts[0].shape, self.facts[1].shape[1]
        bias = torch.randn([size if torch.rand(()) < 0.7 else 1 for size in (rows, heads, queries, keys)])
        q_places, k_places = (F.pad(self.facts[side].nonzero(), (0, 0, 0, self.filler)).contiguous() for side in (0, 1))
        return dict(bias=bias.masked_fill(bias < -1, -torch.inf), q_places=q_places, k_places=k_places, softcap=softcap)

    def allowed(self):
        """[packed queries, packed keys], worked out apart from the planner."""
        queries, keys, visible, *runs = self.facts
        (q_row, q_column), (k_row, k_column) = queries.nonzero().t(), keys.nonzero().t()
        allowed = (q_row[:, None] == k_row) & visible[keys]
        if runs:
            return allowed & (k_column >= runs[0][queries][:, None]) & (k_column < runs[1][queries][:, None])
        return allowed & (k_column <= q_column[:, None]) if self.causal else allowed


def padding(lengths, causal=False, filler=0):
    return Case([keep_of(lengths, max(1, *lengths))] * 3, causal, filler)


def runs(lengths, first, end, filler=0):
    keep = keep_of(lengths)
    column = torch.arange(keep.shape[1]).expand_as(keep)
    return Case([keep] * 3 + [bound(column).clamp(0, keep.shape[1]) for bound in (first, end)], filler=filler)


def extra_queries(causal):
    keep = keep_of([9, 3, 0, 6], side="left")
    packed = keep | (torch.arange(9) == 0)
    return Case([packed, packed, keep], causal, filler=3)


SEGMENT_CASES = {
    "full": padding([70, 0, 1, 130], filler=7),
    "causal": padding([70, 0, 1, 130], causal=True),
    "single-tokens": padding([1, 0, 1], filler=2),
    "many-short": padding([3, 4, 2, 4, 3, 7, 8, 6, 5, 40], causal=True, filler=1),
    "hidden-keys": extra_queries(causal=False),
    "cross": Case([keep_of([2, 5, 3]), *[keep_of([11, 0, 70])] * 2], filler=4),
    "chunks": runs([20, 9], lambda c: c // 8 * 8, lambda c: c + 1),
    "nothing": padding([0, 0], filler=5),
}
INTERVAL_CASES = {
    "hidden-keys-causal": extra_queries(causal=True),
    "window": runs([200, 9], lambda c: c - 70, lambda c: c + 1, filler=2),
    "two-way-window": runs([150, 40], lambda c: c - 3, lambda c: c + 4),
    "backwards": runs([12, 7], lambda c: 9 - c, lambda c: 12 - c),
}
CASES = SEGMENT_CASES | INTERVAL_CASES


def by_oracle(q, k, v, table, header, scale, **scores):
    out, lse = library._results(q, k, v)
    oracle.attend(Job.of(q, k, v, Plan.of(table, header), scale, out, lse, **scores))
    return out, lse


def check_kernel(kernel, case, dtype=torch.float32, device="cpu", scores=None, **sizes):
    q, k, v = case.operands(dtype=dtype, device=device, **sizes)
    table, header = case.plan(device)
    scale = 0.7 * q.shape[2] ** -0.5
    scores = {
        name: given.to(device) if isinstance(given, torch.Tensor) else given for name, given in (scores or {}).items()
    }
    expected = by_oracle(q, k, v, table, header, scale, **scores)
    into = torch.full_like(expected[0], torch.nan)
    library.run_into(q, k, v, table, header, scale, kernel, into, **scores)
    actual = library.run(q, k, v, table, header, scale, kernel, **scores)
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close((into, *actual), (expected[0], *expected), atol=tolerance, rtol=tolerance)
    assert {choice.kernel.name for choice in Plan.of(table, header).choices.values()} <= {kernel}


def check_nan_stays_in_its_sequence(kernel, dtype, device="cpu"):
    case = padding([5, 4, 6, 3, 70], filler=3)
    for poisoned in range(3):
        operands = case.operands(dtype=dtype, device=device, head_dim=128)
        operands[poisoned][5:9] = torch.nan
        out, _ = library.run(*operands, *case.plan(device), 0.1, kernel)
        assert out.isnan().any(2).any(1).nonzero().flatten().tolist() == [5, 6, 7, 8]


def assert_attends(out, q, k, v, lengths, causal=False, tolerance=3e-2, scale=None):
    expected = torch.zeros(q.shape)
    for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
        heads = (x[start:end].transpose(0, 1)[None].float().cpu() for x in (q, k, v))
        attended = F.scaled_dot_product_attention(*heads, is_causal=causal, scale=scale, enable_gqa=True)
        expected[start:end] = attended[0].transpose(0, 1)
    torch.testing.assert_close(out.float().cpu(), expected, atol=tolerance, rtol=0)
