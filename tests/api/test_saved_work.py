"""`stats` tells what was really saved."""

import pytest
import torch

import ragged_compile
from tests.support.checks import check_packs, check_padded, compiled_copy, work_of
from tests.support.models import ENCODER, Encoder, batch_of, batches, keep_of, stock

BATCH = batches()[0]


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification"])
def test_saved_work_is_the_share_of_linear_work_that_did_not_run(auto):
    model = stock("bert", auto, **ENCODER)
    compiled = check_packs(model, [BATCH])
    ran = work_of(lambda: compiled(**BATCH)).linear / work_of(lambda: model(**BATCH)).linear
    assert ragged_compile.stats(compiled).saved_work == pytest.approx(1 - ran)


def test_a_batch_with_no_padding_is_not_counted_as_packed():
    compiled = compiled_copy(Encoder(), strict=True)
    compiled(**batch_of(keep_of([13, 13, 13])))
    stats = ragged_compile.stats(compiled)
    assert (stats.packed_calls, stats.saved_work, stats.fallbacks) == (0, 0, {"nothing-to-skip": 1})
    compiled(**BATCH)
    assert ragged_compile.stats(compiled).saved_work == pytest.approx(18 / 78)


def test_a_padded_call_saves_nothing():
    compiled = check_padded(Encoder(head=lambda x, keep: x.mean(1)), [BATCH], "all-rows-needed")
    assert ragged_compile.stats(compiled).saved_work == 0


def test_skipping_keys_alone_is_not_counted_as_packed():
    def pooled(keys, keep, queries):
        return torch.nn.functional.scaled_dot_product_attention(queries * 2, keys, keys, keep[:, None, None])

    compiled = ragged_compile.compile(pooled, compiler="eager")
    given = torch.randn(3, 2, 13, 8), keep_of([13, 2, 6]), torch.randn(3, 2, 5, 8)
    torch.testing.assert_close(compiled(*given), pooled(*given))
    stats = ragged_compile.stats(compiled)
    assert stats.packed_calls == 0 and stats.fallbacks
