"""State that a hand-written model carries from one call to the next."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from ragged_compile import stats
from ragged_compile.ops.caches import any_overlap
from tests.support.checks import assert_same, compiled_copy, work_of
from tests.support.models import VOCABULARY, batch_of, causal, keep_of

KEEP = F.pad(keep_of([66, 3, 41], side="left"), (0, 14))
SHAPE = 3, 2, 80, 8


class Block(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling, self.token, self.qkv = spelling, nn.Embedding(VOCABULARY, 16), nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)

    def attend(self, *operands):
        return self.out(F.scaled_dot_product_attention(*operands).transpose(1, 2).flatten(2))


class Cached(Block):
    def forward(self, ids, keep, start, caches):
        q, k, v = self.split(self.token(ids))
        end = start + ids.shape[1]
        keys, values = self.spelling(k, v, start, end, *caches)
        seen = torch.arange(keys.shape[2]) <= torch.arange(start, end)[:, None]
        return self.attend(q, keys, values, keep[:, None, None, : keys.shape[2]] & seen)


def sliced(k, v, start, end, keys, values):
    keys[:, :, start:end], values[:, :, start:end] = k, v
    return keys, values


def filled_part(k, v, start, end, keys, values):
    rows = len(k)
    keys[:rows, :, start:end], values[:rows, :, start:end] = k, v
    return keys[:rows, :, :end], values[:rows, :, :end]


def stacked(k, v, start, end, caches, layer):
    columns = torch.arange(start, end)
    caches[layer, 0].index_copy_(2, columns, k)
    caches[layer, 1, :, :, columns] = v
    return caches[layer, 0], caches[layer, 1]


def stacked_and_read_whole(k, v, start, end, caches, layer):
    return stacked(k + 0 * caches.flatten()[0], v, start, end, caches, layer)


def run_chunks(spelling, memory, caches_of, pad_rows="zero"):
    """The masked slots hold old entries, and only the columns that a call writes may change."""
    eager, ids = Cached(spelling), batch_of(KEEP)["input_ids"]
    model, own, expected = compiled_copy(eager, pad_rows=pad_rows), memory.clone(), memory.clone()
    for start, end in ((0, 30), (30, 65), (65, 66)):
        inputs, before = (ids[:, start:end].clone(), KEEP, start), own.clone()
        assert_same(
            model(*inputs, caches_of(own)),
            eager(*inputs, caches_of(expected)),
            KEEP[:, start:end],
            zeroed=pad_rows == "zero",
        )
        zeroed = (own == 0) & (expected != before) & (pad_rows == "zero")
        assert not (zeroed[..., :3, :, :, :] & KEEP[:, None, :, None]).any()
        assert_same(own, expected.masked_fill_(zeroed, 0))
    inputs = ids[:, 30:65].clone(), KEEP, 30, caches_of(own)
    return model, work_of(lambda: model(*inputs)).linear / work_of(lambda: eager(*inputs)).linear, inputs


@pytest.mark.parametrize(
    "spelling, shape, caches_of",
    [
        (sliced, (2, *SHAPE), tuple),
        (filled_part, (2, 5, *SHAPE[1:]), tuple),
        (stacked, (3, 2, *SHAPE), lambda memory: (memory, 2)),
    ],
    ids=["views-of-one-buffer", "filled-part", "stacked"],
)
def test_a_cache_packs_and_is_written_in_place(spelling, shape, caches_of, rewrites):
    model, share, inputs = run_chunks(spelling, torch.randn(shape), caches_of)
    assert share < 0.75 and stats(model).packed_calls >= 3
    targets = {node.target for _, split in rewrites for part in split.children() for node in part.graph.nodes}
    assert torch.ops.aten.copy_.default not in targets
    assert ragged_compile.verify(model, *inputs).packed


def test_by_default_a_cache_that_is_written_in_place_gets_every_row():
    model, *_ = run_chunks(sliced, torch.randn(2, *SHAPE), tuple, pad_rows="auto")
    assert stats(model).packed_calls >= 3


def test_other_layers_of_a_stacked_cache_stay_as_they_were():
    model, share, _ = run_chunks(stacked_and_read_whole, torch.randn(3, 2, *SHAPE), lambda memory: (memory, 2))
    assert share < 1 and stats(model).packed_calls == stats(model).calls and not stats(model).fallbacks


def test_only_bytes_in_common_count_as_an_overlap():
    memory = torch.zeros(4, 6)
    assert not any_overlap([memory[0], memory[1:], memory[2], 5, memory[:0]], [0])
    assert any_overlap([memory[0], memory[1:], memory[2]], [2]) and any_overlap([memory[:, 0], memory[1]], [0])
    assert any_overlap([memory[0].expand(2, 6)], [0]) and not any_overlap([memory.t()[::2]], [0])
    assert any_overlap([memory[0], memory[1]], [0], whole_storages=True)


def by_padding(x, weight):
    x = x.mT
    return F.conv1d(F.pad(x, (3, 0)), weight, groups=16).mT, x[..., -3:]


def transposed(x, weight):
    return F.conv1d(x.double().mT, weight.double(), padding=3, groups=16)[..., :-3].mT.float(), x[:, -3:].mT


def by_shifted_sums(x, weight):
    wide, width = F.pad(x, (0, 0, 3, 0)), x.shape[1]
    return sum(wide[:, tap : tap + width].float() * weight[:, 0, tap] for tap in range(4)), x[:, -3:]


def by_joined_shifts(x, weight):
    wide, width = F.pad(x, (0, 0, 3, 0)), x.shape[1]
    joined = torch.cat([wide[:, tap : tap + width] for tap in range(4)], -1)
    return F.linear(joined, weight.flatten().expand(16, 64)), x[:, -3:]


def pooled_after_a_norm(x, weight):
    return F.max_pool1d(F.pad(F.layer_norm(x, [16]).mT, (3, 0)), 4, 1).mT, x[:, -3:]


@pytest.mark.parametrize("spelling", [by_padding, transposed, by_shifted_sums, by_joined_shifts, pooled_after_a_norm])
def test_a_convolutions_history_keeps_its_pad_rows(spelling):
    class Convolved(Block):
        def forward(self, ids, keep, weight):
            x = self.token(ids)
            mixed, history = self.spelling(self.out(x), weight)
            return self.attend(*self.split(x + mixed), causal(keep)), history.clone()

    eager, keep = Convolved(spelling), keep_of([12, 0, 2], side="left")
    model, inputs = compiled_copy(eager), (batch_of(keep)["input_ids"], keep, torch.randn(16, 1, 4))
    (got, history), (want, expected) = model(*inputs), eager(*inputs)
    assert_same(got, want, keep)
    assert_same(history, expected)
    assert stats(model).packed_calls == 1
