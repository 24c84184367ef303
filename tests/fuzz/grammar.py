"""The ways of writing a model that the fuzzer draws from. A `Recipe` picks some, and gives their source.

Each snippet is a few statements of `forward`. There `x` is [B, S, 16], `keep` is [B, S], `i` and `j` count queries and
keys, and `q`, `k` and `v` are [B, 2, S, 8]. The first snippet of each table is the plainest, which shrinking tries.
"""

import dataclasses
import random

from tests.fuzz.callers import draw_chain
from tests.fuzz.situations import CHANGES, EDITS, HOOKED, HOOKS, PROCESS_READS, PROCESSES

KEEPS = {  # rebinds `seen`, the keys that the mask shows. `keep` still tells which tokens are padding.
    "as-given": "",
    "from-ids": "seen = ids != 0",
    "from-floats": "seen = mask.float() > 0.5",
    "twice-negated": "seen = ~(mask == 0)",
    "column-written": "seen = keep.clone(); seen[:, 1] = False",
    "columns-written": "seen = mask.clone(); seen[:, 1:3] = 0; seen = seen.bool()",
    "column-filled": "seen = keep.index_fill(1, torch.tensor([2]), False)",
    "column-multiplied": "seen = (mask * (j != 1)) > 0",
    "column-masked": "seen = mask.masked_fill(j == 2, 0).bool()",
    "column-joined": "seen = torch.cat([keep[:, :-1], keep.new_zeros(B, 1)], 1)",
    "column-anded": "seen = keep & (j != 1)",
    "through-vmap": "seen = torch.vmap(lambda row: row != 0)(ids)",
    "first-always": "seen = keep.clone(); seen[:, 0] = True",
}
PATTERNS = {  # of the pairs that may attend, beside `seen`
    "all": "",
    "causal": "allowed = allowed & (j <= i)",
    "tril": "allowed = allowed & torch.ones(S, S, dtype=torch.bool).tril()",
    "causal-product": "allowed = (allowed.float() * torch.ones(S, S).tril()).bool()",
    "window": "allowed = allowed & ((i - j).abs() <= 2)",
    "causal-window": "allowed = allowed & (j <= i) & (i - j < 3)",
    "unbounded-window": "allowed = allowed & ((i - j).abs() <= 2**63 - 1)",
    "chunks": "allowed = allowed & (i // 3 == j // 3)",
    "prefix": "allowed = allowed & ((j <= i) | (j < 2))",
    "gaps": "allowed = allowed & ((i + j) % 3 != 1)",
    "outer": "allowed = allowed & keep[:, None, :, None]",
    "diagonal-kept": "allowed = allowed | (i == j)",
    "by-head": "allowed = allowed & ((j <= i) | (torch.arange(2)[:, None, None] == 0))",
    "by-vmap": "allowed = torch.vmap(lambda row: torch.vmap(lambda at: row & (j <= at))(j))(seen)[:, None]",
    "from-blocks": "allowed = allowed & torch.cat([(j < 5).expand(3, S), (j >= 0).expand(S - 3, S)])",
    "causal-alone": "allowed = (j <= i).expand(1, 1, S, S)",
    "looks-ahead-alone": "allowed = (j <= i + 1).expand(1, 1, S, S)",
    "table-alone": "allowed = self.pattern[None, None, :S, :S]",
    "dense-copy": "allowed = allowed.expand(B, 1, S, S).contiguous()",
}
ADDITIVES = {  # makes `added` from `allowed`
    "minus-inf": "added = torch.zeros(()).masked_fill(~allowed, -math.inf)",
    "lowest": "added = (1.0 - allowed.float()) * -3e38",
    "minus-1e4": "added = (allowed.float() - 1) * 1e4",
    "where": "added = torch.where(allowed, 0.0, -1e9)",
    "log": "added = allowed.float().log()",
    "alibi": "added = torch.where(allowed, 0.0, -1e9) - (i - j).abs() * self.slopes",
    "learned-bias": "added = self.bias[:, :S, :S].masked_fill(~allowed, -1e9)",
    "bias-cast": "added = ((j * 0.37 + 30) * self.slopes.detach()).masked_fill(~allowed, -math.inf).bfloat16().float()",
    "minimum": "added = torch.minimum(torch.where(allowed, 0.0, -1e9), torch.where(j > i + 5, -0.5, 0.0))",
    "clamped-sum": "added = (torch.where(allowed, 0.0, -3e38) + torch.where(allowed, 0.0, -3e38)).clamp(min=-3e38)",
    "hides-a-row": "added = torch.where(allowed, 0.0, -1e9) + torch.where(i == 1, -1e9, 0.0) * self.slopes.sign()",
    "soft": "added = torch.where(allowed, 0.0, -4.0)",
    "undone": "added = torch.where(allowed, 0.0, -1e4) + (j == 0) * 1e4",
}
_SCORES, _MIX = "s = q @ k.mT * 0.35", "y = s.softmax(-1) @ v"
_MAXIMUM = "s = s - s.amax(-1, keepdim=True)"
_SINK = "y = torch.cat([s, self.slopes.expand(B, 2, S, 1)], -1).softmax(-1)[..., :-1] @ v"
ATTENTIONS = {  # makes `y` from q, k, v and `allowed` or `added`
    "sdpa": "y = sdpa(q, k, v, allowed)",
    "sdpa-added": "y = sdpa(q, k, v, added.to(q.dtype))",
    "sdpa-scale": "y = sdpa(q, k, v, allowed, scale=0.2)",
    "grouped": "y = sdpa(q, k[:, :1], v[:, :1], allowed, enable_gqa=True)",
    "repeated": "y = sdpa(q, k[:, :1].repeat_interleave(2, 1), v[:, :1].expand_as(q), allowed)",
    "three-axes": "y = sdpa(*(t.flatten(0, 1) for t in (q, k, v, allowed.expand(B, 2, S, S)))).view(B, 2, S, 8)",
    "three-axes-grouped": "y = sdpa(q.flatten(0, 1), k[:, 0], v[:, 0], allowed.expand(B, 2, S, S).flatten(0, 1), "
    "enable_gqa=True).view(B, 2, S, 8)",
    "added": f"{_SCORES} + added; {_MIX}",
    "filled": f"{_SCORES}; s = s.masked_fill(~allowed, -3e38); {_MIX}",
    "filled-in-place": f"{_SCORES}; s.masked_fill_(~allowed, -1e9); {_MIX}",
    "where": f"{_SCORES}; s = torch.where(allowed, s, -1e9); {_MIX}",
    "einsum": "s = torch.einsum('bhqd,bhkd->bhqk', q, k) / 3 + added; "
    "y = torch.einsum('bhqk,bhkd->bhqd', s.softmax(-1), v)",
    "multi-query-einsum": "s = torch.einsum('b...qd,bkd->b...qk', q, k[:, 0]) / 3 + added; "
    "y = torch.einsum('bhqk,bkd->bhqd', s.softmax(-1), v[:, 0])",
    "baddbmm": "s = torch.baddbmm(added.expand(B, 2, S, S).flatten(0, 1), q.flatten(0, 1), k.flatten(0, 1).mT, "
    "alpha=0.3); y = (s.softmax(-1) @ v.flatten(0, 1)).view(B, 2, S, 8)",
    "soft-cap": f"{_SCORES}; s = (s / 2).tanh() * 2 + added; {_MIX}",
    "temperature": f"s = q @ k.mT * self.slopes.exp() + added; {_MIX}",
    "maximum": f"{_SCORES} + added; {_MAXIMUM}; {_MIX}",
    "sink": f"{_SCORES} + added; {_SINK}",
    "maximum-then-sink": f"{_SCORES} + added; {_MAXIMUM}; {_SINK}",
    "maximum-then-cap": f"{_SCORES}; {_MAXIMUM}; s = s.tanh() * 3 + added; {_MIX}",
    "floor": f"{_SCORES} + added; s = torch.max(s, torch.tensor(-1e9)); {_MIX}",
    "floor-then-scale": f"s = (q @ k.mT + added).clamp(min=-1e4) * 1e-4; {_MIX}",
    "mask-then-scale": f"s = (q @ k.mT + added) * 0.3; {_MIX}",
    "weights-filled-again": f"{_SCORES} + added; y = s.softmax(-1).masked_fill(~allowed, 0.0) @ v",
    "relative-shift": "t = F.pad(q @ self.distances[: 2 * S - 1].mT, (1, 0)).view(B, 2, 2 * S, S)[:, :, 1:]; "
    f"{_SCORES} + t.reshape(B, 2, S, -1)[..., :S] + added; {_MIX}",
    "shift-across-rows": "t = F.pad(q @ self.distances[:S].mT, (1, 0)).view(B, 2, S + 1, S)[:, :, 1:]; "
    f"{_SCORES} + t + added; {_MIX}",
    "talking-heads": "s = F.conv2d(q @ k.mT * 0.35, self.heads) + added; y = F.conv2d(s.softmax(-1), self.heads) @ v",
    "scores-by-distance": "s = -(q[:, :, :, None] - k[:, :, None]).abs().mean(-1); "
    f"s = s.masked_fill(~allowed, -1e9); {_MIX}",
    "weights-smoothed": f"{_SCORES} + added; y = (s.softmax(-1) + 0.05) @ v",
    "heads-first": f"{_SCORES}; s = s.transpose(0, 1).flatten(0, 1); "
    "s = s.masked_fill(~allowed.expand(B, 2, S, S).transpose(0, 1).flatten(0, 1), -1e9); "
    "y = s.softmax(-1).view(2, B, S, S).transpose(0, 1) @ v",
    "cosine": f"s = q @ k.mT / k.norm(dim=-1)[:, :, None] + added; {_MIX}",
    "flex": "y = flex(q, k, v, allowed)",
    "whole-divisor": f"s = q @ k.mT / torch.full((), 2.9, dtype=torch.long) + added; {_MIX}",
    "keys-with-a-sentinel": "t = torch.where(keep, ids / 50, -9999.0)[:, None, :, None].expand_as(k); "
    "y = sdpa(q - 2, t.to(q.dtype), v, added.to(q.dtype))",
    "weights-masked-again": f"{_SCORES} + added; y = (s.softmax(-1) * allowed) @ v",
}
_REAL = "keep[..., None]"
LAYERS = {  # rebind `x`
    "none": "",
    "mlp": "x = x + self.b(F.gelu(self.a(x)))",
    "gated": "x = x + self.a(x) * F.silu(self.b(x))",
    "layer-norm": "x = self.norm(x)",
    "rms-norm": "x = x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt()",
    "rotate": "x = x * i.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * i.sin()",
    "flat": "x = self.a(x.reshape(B * S, 16)).view(B, S, 16)",
    "sequence-first": "x = self.a(x.transpose(0, 1).contiguous()).transpose(0, 1)",
    "in-place": "x = x * 0.5; x[..., :4] += x[..., 4:8]; x.tanh_()",
    "idle-dropout-write": "x = F.dropout(x * 1, 0.1, training=False); x[:, 0] = self.a.bias",
    "per-sequence": "x = x / (mask.sum(1) + 1)[:, None, None]",
    "by-width": "x = x * S**-0.25",
    "zeroed": f"x = x * {_REAL}",
    "zeroed-in-place": "x = x + 1; x[~keep] = 0",
    "pad-vector": f"x = torch.where({_REAL}, x, self.a.bias)",
    "convolution": "x = x + self.convolution(x.mT).mT",
    "masked-convolution": f"x = x + self.convolution((x * {_REAL}).mT).mT",
    "reflected-convolution": "x = x + F.conv1d(F.pad(x.mT, (1, 1), 'reflect'), self.convolution.weight).mT",
    "stacked-convolutions": "x = x + self.convolution(self.convolution(x.mT).tanh()).mT",
    "strided-convolution": "t = F.conv1d(x.mT, self.convolution.weight, stride=2, padding=1); "
    "x = x + t.repeat_interleave(2, 2)[..., :S].mT",
    "expert-loop": "t = x.reshape(B * S, 16).float(); u = torch.zeros_like(t); "
    "at, slot = torch.where((t[:, :2] * 0 + (ids.flatten() % 3)[:, None]) == 1); "
    "u.index_add_(0, at, self.a(t[at]).float() * t[at, slot, None]); x = x + u.view(B, S, 16)",
    "some-sequences": "x = x * 1; x[[0]] += F.linear(F.linear(x[[0]], self.a.weight[:4]), self.b.weight[:, :4])",
    "scattered": "x = torch.zeros_like(x).scatter(1, j.expand(B, S)[..., None].expand_as(x), x)",
    "checked": "assert not ids.lt(0).any().tolist()",
    "branch": "x = x * (2 if ids[0, 0] > 20 else 0.5)",
    "untraced-layer": "x = untraced(self.a, x)",
    "unfolded": "x = x + F.unfold(x.mT[..., None], (3, 1), padding=(1, 0))[:, ::3].mT",
    "token-shift": "x = x + F.pad(x, (0, 0, 1, 0))[:, :-1]",
    "first-column": "x = x + x[:, :1]",
    "masked-context": f"x = x + (x * {_REAL}).mean(1, keepdim=True)",
    "noise": "x = x + torch.randn(16) * 0.1",
    "noise-after-a-write": "t = x.new_zeros(2, 8); t.mT.copy_(self.a.bias.view(8, 2).detach()); "
    "u = (t.mT * 2).add_(1); x = x + torch.randn_like(u).flatten() * 0.1",
    "noise-in-another-order": "x = x + torch.empty_like(x.mT, dtype=torch.float32).uniform_().mT * 0.1",
    "noise-like-a-chunk": "x = x + torch.randn_like((x.mT.contiguous().float() * 2).chunk(2, 1)[1]).mT.mean(2, True)",
    "coin": "x = x * torch.empty(B, 1, 1).bernoulli_(0.5).add_(1)",
    "written-twice": "x = torch.empty_like(x).copy_(torch.empty_like(x).copy_(x) + x.detach() * 0.1)",
    "overwritten-layer": "x = F.linear(x, self.bias[0]).copy_(x)",
    "rounded-experts": "t = (torch.stack([self.a.weight, self.b.weight]) * 9)[ids.flatten() % 2].to(torch.int8); "
    "x = torch.bmm(x.reshape(B * S, 1, 16), t.to(x.dtype)).view(B, S, 16) / 9",
    "sizes-as-a-tensor": "x = x / torch.tensor([B, S]).detach_().sum()",
    "checkpoint": "x = x + checkpoint(lambda t: self.a(t).tanh(), x, use_reentrant=False)",
    "checkpoint-that-counts": "x = checkpoint(self.counted, x, use_reentrant=False)",
    "custom-backward": "x = Reversed.apply(x)",
    "tensor-hook": "x = x * 1; x.requires_grad and x.register_hook(lambda gradient: gradient * 3 + 0.01)",
    "in-blocks": "t = torch.stack([x, x.tanh()], 1); u = torch.stack([keep, keep.flip(1)], 1)[:, :, None]; "
    "t = F.pad(self.a(sdpa(t, t, t, u).flatten(1, 2)), (0, 0, 1, 0))[:, None]; "
    "x = x + sdpa(t, t, t, F.pad(u.flatten(1), (1, 0), value=True)[:, None, None])[:, 0, :1]",
    "graph-break": "torch._dynamo.graph_break()",
}
MIXING_LAYERS = {  # these read every row
    "mean": "x = x - x.mean(1, keepdim=True)",
    "running-sum": "x = x.cumsum(1) * 0.3",
    "untraced-mean": "x = untraced(lambda t: t - t.mean(1, keepdim=True), x)",
    "flip": "x = x.flip(1)",
    "across-the-batch": "x = x + x.roll(1, 0)",
}
STATES = {
    "none": "",
    "attribute": "x = x + (0 if self.last is None else self.last.mean((0, 1))); self.last = x.detach()",
    "list": "self.history[0] = x.detach(); x = x + old.mean((0, 1))",
    "buffer": "x = x + self.memory.mean((0, 1)); self.memory[:B, :S] = x.detach()",
    "masked-statistic": f"x = x + self.memory[0, 0].clone(); self.memory[0, 0] = (x.detach() * {_REAL}).mean((0, 1))",
    "counter": "self.memory.add_(1); x = x + self.memory[0, 0]",
}
OUTPUTS = {  # Each gives `out`.
    "hidden": "out = x",
    "logits": "out = self.b(x).float()",
    "log-probabilities": "out = self.b(x).log_softmax(-1)",
    "channels-first": "out = x.mT",
    "sequence-first": "out = x.transpose(0, 1)",
    "scrambled": "out = x.reshape(S, B, 16).transpose(0, 1)",
    "flat-tokens": "out = self.b(x).flatten(0, 1)",
    "flat-columns": "out = x.flatten(1)",
    "one-number": "out = self.b(x)[..., 0]",
    "one-number-kept": "out = self.b(x).sum(-1, keepdim=True)",
    "one-number-filled": "out = self.b(x)[..., 0].masked_fill(~keep, -1e4)",
    "filled": f"out = self.b(x).masked_fill(~{_REAL}, -math.inf)",
    "filled-then-scaled": f"out = torch.where({_REAL}, self.b(x), -100.0).float() / 2",
    "assigned": "out = self.b(x); out[~keep] = -1.0",
    "added-mask": f"out = self.b(x) + (~{_REAL}) * -1e9",
    "large-under-a-mask": f"out = (self.b(x).float() * 1e7 + (~{_REAL}) * -1e9) / 1e7",
    "zeroed-then-projected": f"t = x * {_REAL}; out = t, F.linear(t, self.b.weight).sum(1)",
    "zero-times-infinity": f"out = (x * {_REAL} * {_REAL}.float().reciprocal()).sum(1).isnan()",
    # It has an attention of its own, because a masked zero keeps its sign only within that attention's graph.
    "divided-by-zeros": "t = self.token(ids)[:, None]; t = sdpa(t, t, t, keep[:, None, None])[:, 0].float().detach(); "
    f"out = x[:, 0] + (1 / ((t.tanh() - 2) * {_REAL})).clamp(-9, 9).mean(1)",
    "added-soft-mask": f"out = self.b(x) - (~{_REAL}) * 1e4",
    "blended": f"out = self.b(x) * {_REAL} + 5 * ~{_REAL}",
    "with-a-view": "out = self.b(x); out = out, out[:, 1:], out[:, 0]",
    "with-an-earlier-one": "out = x, self.b(self.norm(x))",
    "ids": "out = (self.b(x) > -1e4).sum(-1)",
    "first": "out = self.b(x[:, 0])",
    "last": "out = self.b(x[:, -1])",
    "last-real": "out = self.b(x[torch.arange(B), (mask * j).argmax(1)])",
    "masked-mean": f"out = (x * {_REAL}).sum(1) / (mask.sum(1, keepdim=True) + 1)",
    "masked-maximum": f"out = x.masked_fill(~{_REAL}, -9.0).amax(1)",
    "mean": "out = x.mean(1)",
    "pooled-by-a-query": ("out = (self.a.bias[None, None] @ x.mT).masked_fill(~keep[:, None], -1e9).softmax(-1) @ x"),
    "pooled-by-scores": "out = (self.b(x)[..., :1].masked_fill(~keep[..., None], -1e9).softmax(1) * x).sum(1)",
    "squared-error": f"out = (F.mse_loss(self.b(x).float(), x.float().tanh(), reduction='none') * {_REAL}).sum()",
    "loss": "out = F.cross_entropy(self.b(x).float().mT, (ids % 16).masked_fill(~keep, -100))",
    "chunked-loss": (
        "t, u = self.b(x).flatten(0, 1).float(), (ids % 16).masked_fill(~keep, -100).flatten(); "
        "out = torch.cat([F.cross_entropy(*c, reduction='none') for c in zip(t.split(10), u.split(10))]).sum()"
    ),
    "ctc-loss": (
        "t = self.b(x).float().log_softmax(-1).transpose(0, 1); "
        "out = F.ctc_loss(t, ids[:, :1] % 15 + 1, mask.sum(1), torch.ones_like(ids[:, 0]))"
    ),
    "shifted-loss": (
        "out = F.cross_entropy(self.b(x)[:, :-1].flatten(0, 1).float(), "
        "(ids % 16).masked_fill(~keep, -100)[:, 1:].flatten(), reduction='sum')"
    ),
}
# For each output with tokens, how a caller makes it [B, S, 16]. A mask's fill is clamped, or it would drown the rest.
AS_ROWS = {
    **dict.fromkeys(("hidden", "logits", "log-probabilities", "scrambled", "assigned", "blended"), "out"),
    **dict.fromkeys(("filled", "filled-then-scaled", "added-mask", "added-soft-mask"), "out.clamp(min=-9)"),
    "channels-first": "out.mT",
    "sequence-first": "out.transpose(0, 1)",
    "flat-tokens": "out.unflatten(0, (B, S))",
    "flat-columns": "out.unflatten(1, (S, 16))",
    "one-number": "out[..., None] * torch.linspace(-1, 1, 16)",
    "one-number-kept": "out.expand(B, S, 16)",
    "with-a-view": "out[0]",
    "with-an-earlier-one": "out[1] + out[0]",
}
# These rightly keep most models padded. They are drawn less often, so that the other choices get to run packed.
NEAR_MISSES = {
    *("diagonal-kept", "soft", "undone", "three-axes", "three-axes-grouped", "maximum-then-sink", "maximum-then-cap"),
    *(
        "floor-then-scale",
        "weights-smoothed",
        "heads-first",
        "looks-ahead-alone",
        "attribute",
        "list",
        "buffer",
    ),
    *("mean", "keys-with-a-sentinel", "divided-by-zeros"),
}
AUTOCASTS = ("none", "caller", "layers", "attention", "head", "all-but-attention")
_BF16, _FP32 = 'with torch.autocast("cpu", torch.bfloat16):', 'with torch.autocast("cpu", enabled=False):'


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults are the plainest model."""

    keep: str = "as-given"
    pattern: str = "all"
    additive: str = "minus-inf"
    attention: str = "sdpa"
    blocks: int = 1
    before: str = "none"
    after: str = "none"
    last: str = "none"
    state: str = "none"
    output: str = "hidden"
    autocast: str = "none"
    trains: bool = False
    entry: str = "compile"
    side: str = "right"
    chains: tuple = ()  # There is one for each call of the model.
    learns: bool = False  # Whether a read makes later calls whole.
    overwrites: bool = False  # Whether the weights are changed behind our back before the last reads.
    hooks: tuple = ()  # Pairs of a hook and the layer that it is on.
    changes: tuple = ()  # Pairs of a call's number and what is done to the model before that call.
    process_read: str = "none"
    edit: str = ""  # With this, the model calls a helper, and is compiled anew over one cache for the later calls.
    is_edited: bool = False  # Whether that helper is changed before those.
    later_process: str = ""  # The later calls run in this one.
    is_loaded: bool = False  # Whether those are the calls of a model that was loaded from the earlier ones' program.

    @staticmethod
    def of(seed, part="callers"):
        """Each `part` but "callers" adds one kind of situation to the same model."""
        rng = random.Random(seed)

        def pick(table, chance=1.0):
            weights = [0.3 if name in NEAR_MISSES else 1 for name in table]
            return rng.choices(list(table), weights)[0] if rng.random() < chance else next(iter(table))

        def layer(chance):
            return pick(MIXING_LAYERS) if rng.random() < 0.02 else pick(LAYERS, chance)

        plain = Recipe(
            *(pick(KEEPS, 0.3), pick(PATTERNS, 0.6), pick(ADDITIVES), pick(ATTENTIONS, 0.7), pick((1, 2), 0.3)),
            *(layer(0.4), layer(0.7), layer(0.3), pick(STATES, 0.15), pick(OUTPUTS, 0.8), pick(AUTOCASTS, 0.2)),
            *(rng.random() < 0.3, pick(("compile", "backend")), pick(("right", "left", "holes"), 0.8)),
            *(tuple(draw_chain(rng) for _ in range(6)), rng.random() < 0.4, rng.random() < 0.1),
        )
        count, short = rng.randint(1, 2), plain.chains[:4]
        situations = {
            "callers": {},
            "hooks": {"hooks": tuple((pick(HOOKS), pick(HOOKED)) for _ in range(count)), "chains": short},
            "changes": {"changes": tuple((rng.randrange(4), pick(CHANGES)) for _ in range(count)), "chains": short},
            "processes": {"process_read": pick(PROCESS_READS), "later_process": pick(PROCESSES), "chains": short},
            "cache": {"process_read": pick(PROCESS_READS), "later_process": pick(PROCESSES, 0.4), "edit": pick(EDITS)},
        }[part]
        if part == "cache":
            situations |= {"chains": short, "is_edited": rng.random() < 0.75}
        if part in ("changes", "processes"):  # Plain torch.compile knows nothing of either.
            situations |= {"entry": "compile", "is_loaded": part == "processes" and rng.random() < 0.7}
        return dataclasses.replace(plain, **situations)

    def simpler(self):
        """Each recipe that has one choice fewer."""
        for field in dataclasses.fields(self):
            if getattr(self, field.name) != field.default:
                yield dataclasses.replace(self, **{field.name: field.default})
        for at, chain in enumerate(self.chains):
            for shorter in ((), *(chain[:step] + chain[step + 1 :] for step in range(len(chain)))) if chain else ():
                yield dataclasses.replace(self, chains=(*self.chains[:at], shorter, *self.chains[at + 1 :]))

    def source(self):
        def lines(*snippets):
            return [line for snippet in snippets for line in snippet.split("; ") if line]

        def region(name, body, opening=_BF16):
            return (
                [opening, *(f"    {line}" for line in body), "x = x.float()"]
                if self.autocast == name and body
                else body
            )

        layers, attention = LAYERS | MIXING_LAYERS, ATTENTIONS[self.attention]
        setup = ["B, S = ids.shape", "i, j = torch.arange(S)[:, None], torch.arange(S)", "seen = keep = mask.bool()"]
        setup += lines(
            "old = self.history[0]" * (self.state == "list"), KEEPS[self.keep], "allowed = seen[:, None, None]"
        )
        setup += lines(PATTERNS[self.pattern], ADDITIVES[self.additive] * ("added" in attention), "x = self.token(ids)")
        setup += lines(PROCESS_READS[self.process_read]) + lines(EDITS[self.edit][0] if self.edit else "")
        attend = region("attention", lines(attention))
        attend = (
            region("all-but-attention", lines("q, k, v = q.float(), k.float(), v.float()", attention), _FP32)
            if self.autocast == "all-but-attention"
            else attend
        )
        block = ["q, k, v = self.qkv(x).view(B, S, 3, 2, 8).permute(2, 0, 3, 1, 4)", *attend]
        block += lines("x = x + y.transpose(1, 2).flatten(2)", layers[self.after])
        middle = [*lines(layers[self.before]), *block * self.blocks]
        body = [
            *setup,
            *region("all-but-attention", region("layers", middle)),
            *lines(layers[self.last], STATES[self.state]),
        ]
        body += [*region("head", lines(OUTPUTS[self.output])), "return out"]
        return "def forward(self, ids, mask):\n" + "".join(f"    {line}\n" for line in body)
