"""Attention spelled out by hand, with score changes, and in torch.nn's layers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from tests.support.checks import assert_same, check_packs, check_padded, compiled_copy, real_of, run_both, work_of
from tests.support.marks import slow_except
from tests.support.models import (
    VOCABULARY,
    WIDTH,
    Encoder,
    additive,
    batch_of,
    batches,
    causal,
    keep_of,
    key_mask,
    positions,
)

INF = float("inf")
PER_HEAD = torch.tensor([0.5, 0.25, 1.5, -1.0])


def slopes(q):
    return -PER_HEAD[:, None, None].abs() * torch.sub(*positions(q[:, 0])).abs()


def with_bmm(q, k, v, mask):
    rows, heads, columns, size = q.shape
    q, k, v = (x.reshape(-1, columns, size) for x in (q, k, v))
    scores = torch.bmm(q * 0.3, k.mT).view(rows, heads, columns, columns) + additive(mask, -1e4)
    return torch.bmm(scores.view(-1, columns, columns).softmax(-1), v).view(rows, heads, columns, size)


def with_baddbmm(q, k, v, mask):
    bias = (additive(mask, -INF) + slopes(q)).expand(*q.shape[:3], -1).flatten(0, 1)
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.4)
    return torch.bmm(scores.softmax(2), v.flatten(0, 1)).view(q.shape)


def with_einsum(q, k, v, mask):
    scores = torch.einsum("bkhd,bqhd->bhqk", k.transpose(1, 2), q.transpose(1, 2)) / 3
    return torch.einsum("bhqk,bhkd->bqhd", torch.where(mask, scores, -1e9).softmax(-1), v).transpose(1, 2)


def with_dots(q, k, v, mask):
    scores = torch.einsum("...id,...jd->...ij", q, k).masked_fill(~mask, -1e9)
    return torch.einsum("b...ij,b...jd->b...id", scores.softmax(-1), v)


def with_heads_last(q, k, v, mask):
    scores = torch.einsum("bihd,bjd->bhij", q.transpose(1, 2), k[:, 0]).masked_fill(~mask, -1e9)
    return torch.einsum("bhij,bjd->bihd", scores.softmax(-1), v[:, 1]).transpose(1, 2)


def with_one_key_head(q, k, v, mask):
    scores = torch.einsum("bhid,bjd->bhij", q, k[:, 0]).masked_fill(~mask, -1e9)
    return torch.einsum("bjd,bhij->bhid", v[:, 1], scores.softmax(-1))


def with_sinks(q, k, v, mask):
    scores = torch.cat([(q @ k.mT).masked_fill(~mask, -INF), PER_HEAD.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def with_bias_from_the_queries(q, k, v, mask):
    distance = torch.sub(*positions(q[:, 0])).clamp(0, q.shape[-1] - 1).expand(*q.shape[:3], -1)
    bias = F.normalize(q, dim=-1, eps=0).gather(-1, distance) + k.gather(-1, distance).mT
    return (q @ k.mT + bias).masked_fill(~mask, -1e9).softmax(-1) @ v


def with_log_sum_exp(q, k, v, mask):
    scores = q @ k.mT + additive(mask, -1e9)
    return scores.softmax(-1) @ v * scores.logsumexp(-1).sigmoid()[..., None]


def in_place(q, k, v, mask):
    scores = q @ k.mT
    scores /= 2
    scores.masked_fill_(~mask, -INF)
    return F.dropout(scores.softmax(-1), 0.1, training=False) @ v


SPELLINGS = {
    "masked-fill": lambda q, k, v, mask: (q @ k.mT / 2.5).masked_fill(~mask, -INF).softmax(-1) @ v,
    "double-softmax": lambda q, k, v, mask: (
        F.softmax(q @ k.mT + additive(mask, -1e9), -1, dtype=torch.double).float() @ v
    ),
    "scaled-after-the-mask": lambda q, k, v, mask: ((q @ k.mT).masked_fill(~mask, -1e20) * 0.1).softmax(-1) @ v,
    "temperature": lambda q, k, v, mask: (q @ k.mT * PER_HEAD[:, None, None] + additive(mask, -INF)).softmax(-1) @ v,
    "soft-cap": lambda q, k, v, mask: ((q @ k.mT / 0.7).tanh() * 1.5 + additive(mask, -INF)).softmax(-1) @ v,
    "bmm": with_bmm,
    "baddbmm": with_baddbmm,
    "einsum": with_einsum,
    "einsum-with-dots": with_dots,
    "einsum-multi-query": with_one_key_head,
    "einsum-multi-query-heads-last": with_heads_last,
    "sinks": with_sinks,
    "log-sum-exp": with_log_sum_exp,
    "in-place": in_place,
    "bias-from-the-queries": with_bias_from_the_queries,
    "alibi": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, additive(mask, -INF) + slopes(q)),
    "merged-by-where": lambda q, k, v, mask: F.scaled_dot_product_attention(
        q, k, v, torch.where(mask, slopes(q), -1e9)
    ),
    "narrow-values": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v[..., :4], mask).repeat(1, 1, 1, 2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_packs(name):
    holes = batch_of(torch.tensor([[1, 0, 1, 1, 0, 1, 1], [0, 0, 1, 0, 1, 0, 0]]).bool())
    model = Encoder(mask=causal, attend=SPELLINGS[name], layers=1)
    check_packs(model, [holes, *batches("left")], strict=True, pad_rows="zero")


@pytest.mark.parametrize("name", slow_except(["soft-cap", "sinks", "alibi", "bias-from-the-queries"], "alibi"))
@pytest.mark.thorough
def test_score_changes_on_triton_and_under_graphs(gpu, name):
    model = Encoder(mask=causal, attend=SPELLINGS[name], layers=1)
    compiled = check_packs(model, batches()[:2], share=0.9, strict=True, cudagraphs="piecewise")
    assert ragged_compile.stats(compiled).replays
    run_both(model, compiled_copy(model, max_segments=4, strict=True), batches()[:2])
    assert "kernel: triton" in str(ragged_compile.explain(compiled, **batches()[0]))


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -1e9).softmax(-2) @ v,
        lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -5.0).softmax(-1) @ v,
        lambda q, k, v, mask: (q @ k.mT + additive(mask, -1e9)).tanh().softmax(-1) @ v,
        lambda q, k, v, mask: ((q @ k.mT).masked_fill(~mask, -1e9) * -1).softmax(-1) @ v,
        lambda q, k, v, mask: ((q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) + 0.1) @ v,
    ],
    ids=["softmax-over-queries", "soft-fill", "capped-mask", "negated", "smoothed"],
)
def test_near_misses_are_not_taken_for_attention(attend):
    check_padded(Encoder(attend=attend, layers=1), batches()[:1], "no-attention")


def test_a_fill_that_scaling_shrinks_is_a_bias():
    def attend(q, k, v, mask):
        return ((q @ k.mT).masked_fill(~mask, -1e4) * 1e-4).softmax(-1) @ v

    model = Encoder(attend=attend, layers=1)
    batch = batches()[0]
    with pytest.warns(ragged_compile.FallbackWarning, match="no attention"):
        assert_same(compiled_copy(model)(**batch), model(**batch))


def test_attention_weights_as_an_output_leave_the_layers_packed():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            weights = []

            def attend(q, k, v, mask):
                weights.append((q @ k.mT + additive(mask, -1e4)).softmax(-1))
                return weights[-1] @ v

            x, mask = self.token(input_ids), key_mask(attention_mask.bool())
            for layer in self.layers:
                q, k, v = layer.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
                x = x + layer.mix(attend(q, k, v, mask).transpose(1, 2).flatten(2))
            return x, weights[0].transpose(1, 2), weights[1].mean(1)

    check_packs(Model(), batches(), strict=True)


class Wrapped(nn.Module):
    def __init__(self, layer, call, batch_first=True):
        super().__init__()
        self.token, self.layer, self.call, self.batch_first = nn.Embedding(VOCABULARY, WIDTH), layer, call, batch_first
        for parameter in layer.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        self.eval()

    def forward(self, input_ids, attention_mask):
        x = self.token(input_ids if self.batch_first else input_ids.t())
        x = self.call(self.layer, x, attention_mask == 0)
        return x if self.batch_first else x.transpose(0, 1)


def future(padding):
    return torch.ones(padding.shape[1], padding.shape[1], dtype=torch.bool).triu(1)


def encoder(nested=False, **settings):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 48, **settings), 2, enable_nested_tensor=nested)


LAYERS = {
    "attention": (functools.partial(nn.MultiheadAttention, WIDTH, 4), lambda f, x, pad: f(x, x, x, pad)[0]),
    "causal-attention": (
        functools.partial(nn.MultiheadAttention, WIDTH, 4),
        lambda f, x, pad: f(x, x, x, pad, need_weights=False, attn_mask=future(pad))[0],
    ),
    "encoder": (encoder, lambda f, x, pad: f(x, src_key_padding_mask=pad)),
    "nested-encoder": (functools.partial(encoder, nested=True), lambda f, x, pad: f(x, src_key_padding_mask=pad)),
    "causal-encoder": (
        functools.partial(encoder, norm_first=True, activation="gelu"),
        lambda f, x, pad: f(x, future(pad), pad, is_causal=False),
    ),
    "decoder": (
        lambda **settings: nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 4, 48, **settings), 1),
        lambda f, x, pad: f(x, x.sin(), future(pad), None, pad, pad, tgt_is_causal=False),
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_torch_nn_layers(name, batch_first, monkeypatch):
    build, call = LAYERS[name]
    model = Wrapped(build(batch_first=batch_first), call, batch_first)
    compiled = compiled_copy(model, strict=True)
    for batch in batches():
        assert_same(compiled(**batch), model(**batch), real_of(batch))
    packed = work_of(lambda: compiled(**batch))
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)  # the fused op hides its work
    assert packed.runs and packed.linear <= 0.41 * work_of(lambda: model(**batch)).linear


def test_cross_attention_and_pooling_pack_the_keys_side():
    class Model(Encoder):
        def __init__(self):
            super().__init__(layers=1)
            self.cross, self.probes = nn.MultiheadAttention(WIDTH, 4, batch_first=True), torch.randn(1, 3, WIDTH)

        def forward(self, input_ids, attention_mask):
            x, probes = super().forward(input_ids, attention_mask), self.probes.expand(len(input_ids), -1, -1)
            return [self.cross(queries, x, x, attention_mask == 0)[0] for queries in (probes, probes[:, :1])]

    check_packs(Model().eval(), [*batches("left"), batch_of(keep_of([60, 3, 9]))], real=None, share=0.44, strict=True)


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_an_einsum_over_tokens_and_heads_repeats_no_operand_for_each_token(entry, rewrites):
    def head(x, keep):
        x = x * keep[..., None]
        return torch.einsum("bshc,btc->bsht", x.unflatten(2, (4, 8)), x[..., :8]).sum((1, 3))

    check_packs(Encoder(head=head, layers=1), batches()[:1], real=None, entry=entry)
    nodes = rewrites[0][0].analysis.module.graph.nodes
    *_, product = (node for node in nodes if node.target is torch.ops.aten.matmul.default)
    # `matmul` repeats an operand over the axes before the last two. Those must be the sequences and the heads.
    left, right = (source.meta["val"].shape for source in product.args)
    assert (len(left), left[1], right[1]) == (4, 4, 1)


def test_an_einsum_stays_if_a_matmul_would_repeat_an_operand_over_a_size_that_changes(rewrites):
    def head(x, keep):
        x = x * keep[..., None]
        pairs = x[:, :, None, :8] * x[:, None, :, 8:16]
        return torch.einsum("bsuc,btc->bsut", pairs, x[..., :8]).sum((1, 2, 3))

    check_packs(Encoder(head=head, layers=1), batches()[:1], real=None, entry="compile")
    assert torch.ops.aten.einsum.default in {node.target for node in rewrites[0][0].analysis.module.graph.nodes}
