"""A narrow row set for a model's last layer, and prefixes that are computed once."""

import functools

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from ragged_compile import stats
from ragged_compile.ops.prefixes import find_sources
from tests.support.checks import assert_same, check_packs, compiled_copy, real_of, run_both, work_of
from tests.support.models import DECODER, ENCODER, WIDTH, Encoder, batch_of, batches, causal, keep_of, key_mask, stock


def first(x, keep):
    return x[:, 0]


def last_real(x, keep):
    return x[torch.arange(len(x)), keep.sum(1) - 1]


def test_a_classifiers_last_layer_computes_only_keys_and_values_for_the_other_rows():
    eager, batch = stock("bert", "AutoModelForSequenceClassification", **ENCODER), batches()[2]
    model = check_packs(eager, batches("left") + batches(), strict=True)
    tokens, rows, square, mlp = int(real_of(batch).sum()), 5, WIDTH * WIDTH, 2 * WIDTH * 48
    layers = tokens * (4 * square + mlp) + tokens * 2 * square + rows * (2 * square + mlp)
    assert work_of(lambda: model(**batch)).linear == layers + rows * (square + 2 * WIDTH)
    assert ragged_compile.verify(model, **batch).packed


@pytest.mark.parametrize("head", [first, last_real])
@pytest.mark.parametrize("mask", [key_mask, causal])
def test_one_row_per_sequence(head, mask):
    check_packs(Encoder(mask=mask, head=head, layers=1), batches(), share=0.33, strict=True)


def with_prefixes(side="right"):
    """Rows 0, 1 and 3 share 20 tokens, rows 0 and 3 share 25, and row 2 differs from its second token on."""
    keep = keep_of([30, 22, 26, 28])
    ids = batch_of(keep)["input_ids"]
    ids[1:, :20], ids[3, :25] = ids[0, :20], ids[0, :25]
    ids[2, 1], ids[1, 20], ids[3, 25] = 1, 1, 1
    if side == "left":
        ids = torch.stack([row.roll(int((~own).sum())) for row, own in zip(ids, keep, strict=True)])
    return {"input_ids": ids, "attention_mask": (keep if side == "right" else keep.flip(1)).long()}


ALL_TOKENS, DISTINCT_TOKENS = 106, 106 - 20 - 25 - 1


@pytest.mark.parametrize("head", [lambda x, keep: x, last_real])
def test_equal_prefixes_are_computed_once(head):
    eager, batch = Encoder(mask=causal, head=head), with_prefixes()
    model = check_packs(eager, [batch], share=DISTINCT_TOKENS / 120, strict=True)
    assert stats(model).packed_tokens == 2 * DISTINCT_TOKENS
    assert ragged_compile.verify(model, **batch).packed
    run_both(eager, model, batches())


def test_left_padded_prompts_share_only_if_their_positions_agree_and_the_cache_is_whole():
    eager, batch = stock("llama", "AutoModelForCausalLM", **DECODER), with_prefixes("left")
    positions = {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    for given, tokens in ((batch, ALL_TOKENS), (batch | positions, DISTINCT_TOKENS)):
        model = compiled_copy(eager, strict=True, pad_rows="zero")
        assert_same(model(**given), eager(**given), real_of(batch), zeroed=True)
        assert stats(model).packed_tokens == tokens


def by_length(x, keep):
    return x * keep.sum(1)[:, None, None]


def by_row(x, keep):
    return x + torch.arange(len(x))[:, None, None]


def by_masked_mean(x, keep):
    return x + (x * keep[..., None]).mean(1, keepdim=True)


@pytest.mark.parametrize(
    "settings",
    [{"mask": key_mask}, {"between": by_length}, {"between": by_row}, {"between": by_masked_mean}],
    ids=["two-way", "by-length", "by-row", "by-mean"],
)
def test_equal_ids_that_give_other_values_are_not_shared(settings):
    eager = Encoder(**{"mask": causal} | settings)
    model = compiled_copy(eager)
    run_both(eager, model, [with_prefixes()], tolerance=1e-3)
    assert stats(model).packed_tokens == ALL_TOKENS


def test_a_hole_ends_a_prefix():
    eager, batch = Encoder(mask=causal, head=lambda x, keep: (x, x[:, 3])), with_prefixes()
    batch["attention_mask"][1, 3] = 0  # still packed, as column 3 is read
    model = compiled_copy(eager)
    run_both(eager, model, [batch])
    assert stats(model).packed_tokens == DISTINCT_TOKENS + 17


def test_dropout_and_gradients_turn_sharing_off():
    dropping = compiled_copy(
        Encoder(mask=causal, attend=functools.partial(F.scaled_dot_product_attention, dropout_p=0.5))
    )
    out, learning = dropping(**with_prefixes()), compiled_copy(Encoder(mask=causal))
    with torch.enable_grad():
        learning(**with_prefixes())
    assert stats(dropping).packed_tokens == stats(learning).packed_tokens == ALL_TOKENS
    assert not torch.equal(out[0, :20], out[1, :20])


@pytest.mark.parametrize("seed", range(10))
def test_the_search_finds_every_repeat_and_no_other(seed):
    torch.manual_seed(seed)
    members, ids = torch.rand(12, 14) < 0.9, (torch.rand(12, 14) < 0.08).long()
    sources, prefixes = find_sources(members, [ids]), []
    for row, own in zip(ids, members, strict=True):
        prefixes += [tuple(row[own][: rank + 1].tolist()) for rank in range(int(own.sum()))]
    assert [prefixes[source] for source in sources] == prefixes and len(sources.unique()) == len(set(prefixes))
    assert torch.equal(sources[sources], sources)
