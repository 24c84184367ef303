"""Parts of torch that act otherwise under a compiler. Ours act as they do in the uncompiled model."""

import logging
import sys

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import ragged_compile
from tests.support.checks import assert_same, compiled_copy, work_of
from tests.support.models import WIDTH, Encoder, batch_of, batches, keep_of, with_forward


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("entry", ["compile", "backend"])
@pytest.mark.parametrize("settings", [{}, {"norm": nn.LayerNorm(WIDTH)}, {"mask_check": False}], ids=str)
def test_the_encoders_pad_rows_are_zero_wherever_eagers_are(settings, entry):
    def forward(self, input_ids, attention_mask):
        return self.stack(self.token(input_ids), src_key_padding_mask=attention_mask == 0).sum(1)

    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 48, batch_first=True), 1, **settings)
    if stack.norm:
        stack.norm.bias.normal_()
    model = compiled_copy(eager := with_forward(forward, {"stack": stack}), entry)
    for side in "right", "left":
        assert_same(model(**(batch := batches(side)[0])), eager(**batch))
    assert ragged_compile.stats(model).packed_calls == 1 + ("mask_check" in settings)


def _lists(keep, blocks, full):
    """Two blocks of queries, each with one block of keys."""
    counts, indices = torch.ones(2, 1, 2).int(), torch.tensor(blocks).int().repeat(2, 1, 1, 1)
    given = (counts * 0, indices.clone(), counts, indices) if full else (counts, indices)
    return BlockMask.from_kv_blocks(*given, mask_mod=lambda b, h, q, k: keep[b, k])


BLOCK_MASKS = {
    "its own block": lambda keep: _lists(keep, [[0, 1], [1, 0]], full=False),
    "the first block alone": lambda keep: _lists(keep, [[0, 1], [0, 1]], full=False),
    "full blocks, which hide no padding": lambda keep: _lists(keep, [[1, 0], [1, 0]], full=True),
    "made from its function": lambda keep: create_block_mask(lambda b, h, q, k: keep[b, k], 2, None, 256, 256, "cpu"),
}


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name, is_compiled", [*((name, True) for name in BLOCK_MASKS), ("its own block", False)])
def test_flex_attention_goes_by_its_lists_of_blocks_if_the_model_compiles_it(name, is_compiled):
    flex = torch.compile(flex_attention) if is_compiled else flex_attention

    def attend(q, k, v, mask):
        return flex(q.contiguous(), k.contiguous(), v.contiguous(), block_mask=mask)

    eager = Encoder(BLOCK_MASKS[name], head=lambda x, keep: x[:, [0, 130]], layers=1, attend=attend)
    model, batch = compiled_copy(eager), batch_of(keep_of([256, 140]))
    assert_same(model(**batch), eager(**batch))
    assert work_of(lambda: model(**batch)).runs


LOGGER = logging.getLogger("tests.values")
MESSAGES = {
    "print": lambda total: print(total),
    "a formatted string": lambda total: print(f"the total is {total}"),
    "print's settings": lambda total: print("a", "b", sep="-", end="!"),
    "a log message": lambda total: LOGGER.warning("the total is %s", total),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_shows_the_value_at_its_own_line(name, capsys, monkeypatch):
    def head(x, keep):
        MESSAGES[name](total := (x * keep[..., None]).sum().round())
        return total.add_(100)

    monkeypatch.setattr(LOGGER, "handlers", [logging.StreamHandler(sys.stdout)])
    eager, batch = Encoder(head=head, layers=1), batches()[0]
    model = compiled_copy(eager)
    got, want = ((each(**batch), capsys.readouterr().out)[1] for each in (model, eager))
    assert got == want != "" and ragged_compile.stats(model).packed_calls == 1


EXPANSIONS = {
    "heads and queries": lambda keep: torch.where(keep, 0.0, -torch.inf)[:, None, None].expand(
        -1, 4, keep.shape[1], -1
    ),
    "queries": lambda keep: keep[:, None, None].expand(-1, 1, keep.shape[1], -1),
    "queries, in three axes": lambda keep: keep[:, None].expand(-1, keep.shape[1], -1),
}


@pytest.mark.parametrize("name", EXPANSIONS)
def test_an_expanded_mask_is_read_as_the_small_one_that_it_is(name, rewrites):
    def forward(self, input_ids, mask):
        return self.first(self.token(input_ids), mask if mask.ndim == 4 else mask[:, None])[:, 0]

    eager, (ids, mask) = with_forward(forward), batches()[2].values()
    given = ids, EXPANSIONS[name](mask.bool())
    assert_same(compiled_copy(eager)(*given), eager(*given))
    assert [mixer.mask.pairs for mixer in rewrites[0][0].analysis.each_mixer] == [None]
