"""Batches for the attention ops, with the dense attention that each must equal."""

import dataclasses
import itertools

import torch
import torch.nn.functional as F

from ragged_compile.kernels.attention import oracle
from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.attention.dropout import kept as dropout_mask
from ragged_compile.kernels.attention.dropout import seed_table
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.attention.triton.device_plan import DevicePlanner
from ragged_compile.kernels.attention.triton.marks import Mark
from ragged_compile.ops import attention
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
        return attention.plan(self.facts, [self.causal, self.size, 0], torch.device(device))

    def operands(self, heads=4, kv_heads=2, head_dim=32, dtype=torch.float32, device="cpu", value_dim=None):
        """Filler rows are NaN, so reading one shows."""
        shapes = [(0, heads, head_dim), (1, kv_heads, head_dim), (1, kv_heads, value_dim or head_dim)]
        real = (torch.randn(int(self.facts[side].sum()), *rest) for side, *rest in shapes)
        return [F.pad(x, (0, 0, 0, 0, 0, self.filler), value=torch.nan).to(device, dtype) for x in real]

    def score_changes(self, heads=4, softcap=3.0):
        """A bias that hides some keys and is shared along random axes, and a soft cap."""
        (rows, queries), keys = self.facts[0].shape, self.facts[1].shape[1]
        bias = torch.randn([size if torch.rand(()) < 0.7 else 1 for size in (rows, heads, queries, keys)])
        q_places, k_places = (F.pad(self.facts[side].nonzero(), (0, 0, 0, self.filler)).contiguous() for side in (0, 2))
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


def cached(new, total, window=1000):
    """Left-padded rows, whose last `new` tokens ask. A row with none asks from its last column, and sees nothing."""
    queries, keys = keep_of([max(1, count) for count in new], side="left"), keep_of(total, side="left")
    own = torch.arange(keys.shape[1])[-queries.shape[1] :].expand_as(queries)
    return Case([queries, keys, keys, (own - window).clamp(min=0), own + 1])


SEGMENT_CASES = {
    "full": padding([70, 0, 1, 130], filler=7),
    "causal": padding([70, 0, 1, 130], causal=True),
    "single-tokens": padding([1, 0, 1], filler=2),
    "many-short": padding([3, 4, 2, 4, 3, 7, 8, 6, 5, 40], causal=True, filler=1),
    "hidden-keys": extra_queries(causal=False),
    "cross": Case([keep_of([2, 5, 3]), *[keep_of([11, 0, 70])] * 2], filler=4),
    "chunks": runs([20, 9], lambda c: c // 8 * 8, lambda c: c + 1),
    "nothing": padding([0, 0], filler=5),
    "cached": cached([3, 0, 40, 1], [30, 0, 41, 9]),
}
INTERVAL_CASES = {
    "hidden-keys-causal": extra_queries(causal=True),
    "window": runs([200, 9], lambda c: c - 70, lambda c: c + 1, filler=2),
    "two-way-window": runs([150, 40], lambda c: c - 3, lambda c: c + 4),
    "cached-window": cached([3, 20, 1], [30, 20, 9], window=5),
    "backwards": runs([12, 7], lambda c: 9 - c, lambda c: 12 - c),
}
CASES = SEGMENT_CASES | INTERVAL_CASES


def by_oracle(q, k, v, table, header, scale, **scores):
    out, lse = attention._results(q, k, v)
    oracle.attend(AttentionCall.of(q, k, v, Plan.of(table, header), scale, out, lse, **scores))
    return out, lse


def check_kernel(kernel, case, dtype=torch.float32, device="cpu", scores=None, expected=None, **sizes):
    name = expected or kernel
    q, k, v = case.operands(dtype=dtype, device=device, **sizes)
    table, header = case.plan(device)
    scale = 0.7 * q.shape[2] ** -0.5
    scores = {
        name: given.to(device) if isinstance(given, torch.Tensor) else given for name, given in (scores or {}).items()
    }
    expected = by_oracle(q, k, v, table, header, scale, **scores)
    into = torch.full_like(expected[0], torch.nan)
    attention.run_into(q, k, v, table, header, scale, kernel, into, **scores)
    actual = attention.run(q, k, v, table, header, scale, kernel, **scores)
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close((into, *actual), (expected[0], *expected), atol=tolerance, rtol=tolerance)
    assert {choice.kernel.name for choice in Plan.of(table, header).choices.values()} <= {name}


def seeds(step=0):
    """Dropout's seeds, for any of the cases."""
    of_queries, of_keys = torch.randint(-(2**31), 2**31, (2, 4096), generator=torch.Generator().manual_seed(step))
    return seed_table(of_queries.view(-1, 4), of_keys)


def dense_attention(case, q, k, v, scale, softcap=0.0, sinks=None, bias=None, dropout=0.0, seed=None, **places):
    """The whole batch as one masked softmax, which autograd can differentiate. Filler rows are left out."""
    allowed, (queries, keys, visible) = case.allowed(), case.facts[:3]
    q, k, v = (x[:rows].transpose(0, 1) for x, rows in zip((q, k, v), (*allowed.shape, allowed.shape[1]), strict=True))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    if bias is not None:
        (row, column), key_column = queries.nonzero().t(), keys.nonzero()[:, 1]
        whole = bias.expand(len(queries), len(q), queries.shape[1], keys.shape[1])
        scores = scores + whole[row, :, column][..., key_column].transpose(0, 1)
    scores = scores.masked_fill(~allowed, -torch.inf)
    sink = torch.full((len(q),), -1e30, dtype=q.dtype) if sinks is None else sinks  # a blind row's weight goes here
    weights = torch.cat([scores, sink[:, None, None].expand(-1, len(allowed), 1)], 2).softmax(2)[..., :-1]
    if dropout:
        kept = dropout_mask(seed.cpu(), dropout, len(q), range(len(allowed)), range(int(visible.sum()) + 1))
        weights = weights * kept[..., visible[keys].cumsum(0) - 1] / (1 - dropout)
    return (weights @ v).transpose(0, 1)


def check_backward(kernel, case, dtype=torch.float32, device="cpu", scores=None, **sizes):
    scores = scores or {}
    learned = {name: scores[name] for name in ("bias", "sinks") if name in scores}
    inputs = [x.to(device).requires_grad_() for x in (*case.operands(dtype=dtype, **sizes), *learned.values())]
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    moved = {name: given.to(device) if isinstance(given, torch.Tensor) else given for name, given in scores.items()}
    table, header = case.plan(device)
    with torch.enable_grad():
        named, exact_named = (dict(zip(learned, each[3:], strict=True)) for each in (inputs, exact))
        out, _ = attention.run(*inputs[:3], table, header, 0.2, kernel, trains=True, **moved | named)
        expected = dense_attention(case, *exact[:3], 0.2, **scores | exact_named)
        d_out = torch.randn(out.shape).to(dtype)
        actual = out[: len(expected)], *torch.autograd.grad(out, inputs, d_out.to(device))
        wanted = expected, *torch.autograd.grad(expected, exact, d_out[: len(expected)].double())
    tolerance = 4 * TOLERANCES[dtype]
    torch.testing.assert_close([x.cpu().double() for x in actual], list(wanted), atol=tolerance, rtol=tolerance)
    ran = {choice.kernel.name for key, choice in Plan.of(table, header).derived.items() if "backward" in key}
    assert ran == {kernel}


def check_nan_stays_in_its_sequence(kernel, dtype, device="cpu"):
    case = padding([5, 4, 6, 3, 70], filler=3)
    for poisoned in range(3):
        operands = case.operands(dtype=dtype, device=device, head_dim=128)
        operands[poisoned][5:9] = torch.nan
        out, _ = attention.run(*operands, *case.plan(device), 0.1, kernel)
        assert out.isnan().any(2).any(1).nonzero().flatten().tolist() == [5, 6, 7, 8]


def assert_attends(out, q, k, v, lengths, causal=False, tolerance=3e-2, scale=None):
    expected = torch.zeros(q.shape)
    for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
        heads = (x[start:end].transpose(0, 1)[None].float().cpu() for x in (q, k, v))
        attended = F.scaled_dot_product_attention(*heads, is_causal=causal, scale=scale, enable_gqa=True)
        expected[start:end] = attended[0].transpose(0, 1)
    torch.testing.assert_close(out.float().cpu(), expected, atol=tolerance, rtol=0)


def check_device_planner(gpu, device, rows, columns):
    """Against dense masks, for several bands at once, with hidden keys, idle queries and an empty sequence."""
    bands, (packed, keys, asks) = [(None, None), (None, 0), (-3, 2), (2, None)], torch.rand(3, rows, columns) < 0.8
    packed[0] = False
    keys, count = keys & packed, int(packed.sum())
    planner = DevicePlanner(gpu, device, bands, count + 5)
    marks = (packed * Mark.PACKED + keys * Mark.KEY + asks * Mark.ASKS).to(device, torch.uint8).repeat(len(bands), 1, 1)
    positions = torch.empty(2, rows, columns, dtype=torch.int32, device=device)
    with gpu.turn():
        planner.plan(marks, positions, count + 5, rows + 2)
        assert planner.summary() == (count, (int(keys.sum()),) * len(bands), False)
    places = packed.nonzero()
    assert torch.equal(planner.places.cpu(), torch.cat([places, places[:1].expand(5, 2)]))
    for ranks, marked in zip(positions.cpu().long(), (packed, keys), strict=True):
        assert torch.equal(ranks, torch.full_like(ranks, -1).masked_scatter(marked, torch.arange(count)))
    on_host = Plan.of(*attention.plan([packed, packed, keys], [0, count + 5, rows + 2], torch.device("cpu")))
    row, column = places.t()
    for mask, (low, high) in enumerate(bands):
        plan = Plan.of(*planner.as_static(mask, on_host, indexed=True))
        (lo, hi), index = (x.cpu()[:, None] for x in plan.intervals), plan.key_index.cpu()[: int(keys.sum())]
        ahead, key = column[index] - column[:, None], torch.arange(len(index))
        inside = (ahead >= (-columns if low is None else low)) & (ahead <= (columns if high is None else high))
        expected = (row[:, None] == row[index]) & inside & asks[packed][:, None]
        assert torch.equal(index.long(), keys[packed].nonzero()[:, 0])
        assert torch.equal((key >= lo) & (key < hi), F.pad(expected, (0, 0, 0, 5)))
        assert plan.device_offsets[0].tolist() == [0, *packed.sum(1).cumsum(0).tolist(), count, count]
