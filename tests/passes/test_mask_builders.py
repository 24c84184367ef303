"""Masks that are built by vmap, FlexAttention, `minimum` or torch's decoder, and sizes that only happen to be equal."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ragged_compile
from tests.support.checks import assert_same, check_packs, compiled_copy
from tests.support.marks import slow_except
from tests.support.models import WIDTH, Encoder, additive, batches, causal, key_mask, positions, with_forward

LOWEST = torch.finfo(torch.float32).min


def future(keep):
    query, key = positions(keep)
    return key > query


def by_vmap(keep):
    def sees(row, query, key):
        return keep[row, key] & (key - query < 3)

    for dims in (None, None, 0), (None, 0, None), (0, None, None):
        sees = torch.vmap(sees, dims)
    columns = torch.arange(keep.shape[1])
    return sees(torch.arange(len(keep)), columns, columns)[:, None]


def by_minimum(keep):
    return torch.minimum(additive(key_mask(keep), LOWEST), additive(~future(keep), LOWEST))


def by_min_with_a_bias(keep):
    return torch.min(additive(key_mask(keep), LOWEST), -future(keep).float())


def by_clamped_sum(keep):
    return (additive(key_mask(keep), LOWEST) + additive(~future(keep), LOWEST)).clamp(min=LOWEST)


@pytest.mark.parametrize(
    "mask", slow_except([by_vmap, by_minimum, by_min_with_a_bias, by_clamped_sum], by_vmap, by_minimum)
)
def test_masks(mask):
    check_packs(Encoder(mask, layers=1), batches()[1:])


SCORE_MODS = {"plain": None, "distance": lambda score, row, head, query, key: score - (query - key).abs() * (head + 1)}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", slow_except(SCORE_MODS, "plain"))
def test_flex_attention(name):
    def mask(keep):
        rows, length = keep.shape
        return create_block_mask(lambda row, head, q, k: keep[row, k] & (k - q < 4), rows, None, length, length, "cpu")

    def attend(q, k, v, mask):
        return flex_attention(q, k, v, SCORE_MODS[name], mask)

    check_packs(Encoder(mask, attend=attend, layers=1, width=64), batches()[:1])


@pytest.mark.parametrize("zeroes_all", slow_except([True, False], True))
def test_weights_that_are_masked_again(zeroes_all):
    def attend(q, k, v, mask):
        again = ~mask if zeroes_all else ~mask[:1]
        return (q @ k.mT).masked_fill(~mask, LOWEST).softmax(-1).masked_fill(again, 0.0) @ v

    model, given = Encoder(attend=attend, layers=1), batches()[1:2]
    if zeroes_all:
        check_packs(model, given)
    else:
        with pytest.warns(match="masked again"):
            assert_same(compiled_copy(model)(**given[0]), model(**given[0]))


def decodes(self, input_ids, attention_mask, memory):
    pads = attention_mask == 0
    masks = dict(tgt_mask=future(pads), tgt_key_padding_mask=pads, memory_key_padding_mask=pads)
    return self.decoder(self.token(input_ids), memory, **masks)


@pytest.mark.parametrize("entry", slow_except(["compile", "backend"], "compile"))
def test_torchs_decoder_needs_no_hint_and_no_proof_that_its_batches_are_equal(entry):
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 4, 48, dropout=0.0, batch_first=True), 1)
    given = [batch | {"memory": torch.randn(*batch["input_ids"].shape, WIDTH)} for batch in batches()[1:]]
    model = with_forward(decodes, {"decoder": decoder}).train()  # the fused layer would hide eager's products
    check_packs(model, given, entry=entry)


def test_a_cache_that_is_written_by_scatter():
    def forward(self, input_ids, attention_mask, cache, columns):
        q, k, _ = self.first.qkv(self.token(input_ids)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        cache.scatter_(2, columns[:, None, :, None].expand_as(k), k)
        shown = torch.zeros(len(k), cache.shape[2], dtype=torch.bool).scatter(1, columns, attention_mask.bool())
        y = torch.nn.functional.scaled_dot_product_attention(q, cache, cache, key_mask(shown))
        return self.head(y.transpose(1, 2).flatten(2))

    model, batch = with_forward(forward), batches()[2]
    columns = torch.stack([torch.randperm(30)[:21] for _ in range(5)])
    caches, compiled = [own.clone() for own in [torch.randn(5, 4, 30, 8)] * 2], compiled_copy(model, pad_rows="zero")
    real = batch["attention_mask"].bool()
    got, want = (
        each(**batch, cache=cache, columns=columns) for each, cache in zip((compiled, model), caches, strict=True)
    )
    assert_same(got, want, real, zeroed=True)
    free = torch.zeros(5, 30, dtype=torch.bool).scatter(1, columns, ~real)
    assert_same(caches[0].transpose(1, 2), caches[1].transpose(1, 2), ~free, zeroed=True)
    assert ragged_compile.stats(compiled).saved_work > 0.5


def test_a_mask_that_is_joined_from_blocks():
    def mask(keep):
        length = keep.shape[1]
        blocks = [torch.arange(length).expand(min(8, length - start), -1) < start + 8 for start in range(0, length, 8)]
        return torch.cat(blocks)

    def forward(self, input_ids, attention_mask):
        return self.first(self.token(input_ids), (mask(attention_mask), key_mask(attention_mask.bool())))

    def attend(q, k, v, masks):
        return (q @ k.mT).masked_fill(~masks[0], -1e8).masked_fill(~masks[1], -1e8).softmax(-1) @ v

    check_packs(with_forward(forward, attend=attend), batches()[1:])


def test_a_sink_lets_a_query_see_no_key_unless_it_is_as_low_as_the_fill():
    def forward(self, input_ids, attention_mask):
        def attend(q, k, v, mask):
            sinks = self.sinks.expand(len(q), -1, q.shape[2], 1)
            return torch.cat([q @ k.mT + mask, sinks], -1).softmax(-1)[..., :-1] @ v

        q, k, v = self.first.qkv(self.token(input_ids)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return attend(q, k, v, additive(causal(attention_mask.bool()), -1e4)).transpose(1, 2).flatten(2)

    eager, batch = with_forward(forward, {"sinks": nn.Parameter(torch.randn(4, 1, 1))}), batches("left")[2]
    model = check_packs(eager, [batch])
    for each in model, eager:
        each.sinks[1] = -1e4
    assert_same(model(**batch), eager(**batch))
    assert ragged_compile.stats(model).packed_calls == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
def test_a_layer_that_goes_by_the_causal_hint_alone_still_gets_it():
    class Hinted(nn.TransformerEncoderLayer):
        def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal)

    encoder = nn.TransformerEncoder(Hinted(WIDTH, 4, 48, dropout=0.0, batch_first=True), 1, enable_nested_tensor=False)
    given = torch.randn(2, 5, WIDTH), nn.Transformer.generate_square_subsequent_mask(5)
    assert_same(compiled_copy(encoder)(*given), encoder(*given))
