"""Whatever the model reads from pad rows keeps the padded model's value."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from ragged_compile.ops import layout, unpack
from tests.support.checks import (
    assert_same,
    check_packs,
    check_padded,
    compiled_copy,
    reading_pad_rows,
    run_both,
    step_of,
    work_of,
)
from tests.support.models import (
    WIDTH,
    Encoder,
    TwoTowers,
    batch_of,
    batches,
    keep_of,
    key_mask,
    labelled,
    tower_batch,
    with_forward,
)


def last_real(keep):
    return keep.sum(1) - 1


def loss(x, keep):
    labels = keep.cumsum(1).masked_fill(~keep, -100)
    return F.cross_entropy(x[:, :-1].reshape(-1, WIDTH), labels[:, 1:].reshape(-1), label_smoothing=0.1)


def assembled(x, keep):
    out = x.new_zeros(len(x), 2, WIDTH)
    out[:, 0] = x[:, 0]
    out[:, 1] += x[:, -1]
    return out


READ_SOME_ROWS = {
    "masked-mean": lambda x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True),
    "expanded-float-mask": lambda x, keep: (keep.unsqueeze(-1).expand_as(x).float() * x).sum(1),
    "masked-max": lambda x, keep: x.masked_fill(~keep[..., None], -1e9).amax(1),
    "where": lambda x, keep: torch.where(keep[..., None], x, 0).sum(1),
    "where-not": lambda x, keep: torch.where(~keep[..., None], 1.0, x).sum(1),
    "weighted-sum": lambda x, keep: keep[:, None].float() @ x,
    "weighted-sum-on-the-right": lambda x, keep: x.mT @ keep[..., None].float(),
    "weighted-sum-by-einsum": lambda x, keep: torch.einsum("bsd,bs->bd", x, keep.float()),
    "stacked-masks": lambda x, keep: (x[:, :, None] * torch.stack([keep, keep], 2)[..., None]).sum(1),
    "take-along": lambda x, keep: x.take_along_dim(last_real(keep)[:, None, None], 1),
    "assembled": assembled,
    "first-column": lambda x, keep: x[:, 0],
    "last-column": lambda x, keep: x[:, -1],
    "last-column-kept": lambda x, keep: x[:, -1:],
    "column-from-width": lambda x, keep: x[:, keep.shape[1] - 1],
    "index": lambda x, keep: x[torch.arange(len(x)), last_real(keep)],
    "index-past-the-end": lambda x, keep: x[torch.arange(len(x)), keep.sum(1).clamp(max=keep.shape[1] - 1)],
    "index-select": lambda x, keep: x.index_select(1, last_real(keep)[:1]),
    "gather": lambda x, keep: x.gather(1, last_real(keep)[:, None, None].expand(-1, 1, WIDTH)),
    "shifted-loss": loss,
    "channels-first-loss": lambda x, keep: F.cross_entropy(x.mT, keep.long().masked_fill(~keep, -100)),
    "masked-mean-of-a-slice": lambda x, keep: (x[:, 1:].tanh() * keep[:, 1:, None]).sum(1),
}
READ_EVERY_ROW = {
    "mean": lambda x, keep: x.mean(1),
    "across-the-batch": lambda x, keep: x - x.mean(0),
    "cumsum": lambda x, keep: x.cumsum(1),
    "flip": lambda x, keep: x.flip(1),
    "reshaped-across-tokens": lambda x, keep: x.reshape(x.shape[1], x.shape[0], WIDTH).transpose(0, 1),
    "weights-from-activations": lambda x, keep: (x * x[..., :1].sigmoid()).sum(1),
    "index-from-activations": lambda x, keep: x[torch.arange(len(x)), x[..., 0].argmax(1)],
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", READ_SOME_ROWS)
@pytest.mark.usefixtures("without_dynamo")
def test_heads_that_read_some_rows_pack(name, side):
    check_packs(Encoder(head=READ_SOME_ROWS[name], layers=1), batches(side), real=None, strict=True)


@pytest.mark.parametrize("name", READ_EVERY_ROW)
@pytest.mark.usefixtures("without_dynamo")
def test_heads_that_read_every_row_run_padded(name):
    check_padded(Encoder(head=READ_EVERY_ROW[name], layers=1), batches(), "all-rows-needed", strict=True)


def test_a_head_that_reads_only_padding_gets_it():
    check_packs(
        Encoder(head=lambda x, keep: (x * ~keep[..., None]).sum(1)), batches(), real=None, share=1, full_batches=3
    )


def test_a_wide_slice_is_still_per_token():
    model = Encoder(head=lambda x, keep: x[:, 1:].exp())
    check_packs(model, batches(), real=lambda batch: batch["attention_mask"][:, 1:].bool(), share=0.45)


def test_a_row_packed_for_one_reader_is_not_garbage_in_another_output():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            mask = key_mask(attention_mask.bool())
            x = self.layers[0](self.token(input_ids), mask)
            return x[:, -1], self.layers[1](x, mask).log_softmax(-1)

    check_packs(Model(), batches())


class Convolution(nn.Module):
    def __init__(self, zero_pads):
        super().__init__()
        self.conv, self.zero_pads = nn.Conv1d(WIDTH, WIDTH, 5, padding=2), zero_pads

    def forward(self, x, keep):
        return x + self.conv((x * keep[..., None] if self.zero_pads else x).mT).mT


def test_a_convolution_over_zeroed_pads_leaves_both_sides_packed():
    check_packs(Encoder(between=Convolution(zero_pads=True)), batches())


def test_a_convolution_leaks_as_in_eager():
    check_packs(Encoder(between=Convolution(zero_pads=False)), batches(), share=0.75)


def test_an_output_of_integers_packs_unless_its_padding_would_be_zeroed():
    model = Encoder(head=lambda x, keep: x.argmax(-1), layers=1)
    check_packs(model, batches())
    check_padded(model, batches(), "all-rows-needed", pad_rows="zero")


def test_exact_pad_rows():
    model, batch = Encoder(), batches()[0]
    compiled = compiled_copy(model, pad_rows="exact", strict=True)
    result = compiled(**batch)
    assert type(result) is torch.Tensor
    assert_same(result, model(**batch))
    check_packs(Encoder(head=lambda x, keep: x[:, 0]), batches(), real=None, pad_rows="exact")


def test_one_pack_per_input_and_one_unpack(rewrites):
    check_packs(Encoder(layers=3), batches())
    targets = [node.target for part in rewrites[0][1].children() for node in part.graph.nodes]
    assert (targets.count(layout.pack), targets.count(unpack.unpack)) == (
        2,
        1,
    )  # ids and positions; the result


@pytest.mark.parametrize("lengths", [([9, 2, 3], [4, 12, 1]), ([9, 2, 3], [4, 9, 1]), ([3], [7])])
def test_two_towers_both_pack(lengths):
    model, batch = TwoTowers(), tower_batch(*lengths)
    compiled = check_packs(model, [batch], share=1, entry="backend")
    assert ragged_compile.stats(compiled).packed_tokens == 2 * sum(map(sum, lengths))
    work = work_of(lambda: compiled(**batch))
    assert (work.plans, work.runs) == (3, 4)  # the document's last layer has a narrow plan


def test_nan_in_a_needed_row_remains_and_stays_in_its_sequence():
    model, batch = Encoder(), batches()[0]
    model.token.weight[1] = float("nan")
    batch["input_ids"][1, 0] = 1
    compiled = compiled_copy(model)
    run_both(model, compiled, [batch])
    assert (compiled(**batch).isnan().any(2) & batch["attention_mask"].bool()).any(1).tolist() == [False, True, False]


@torch.compiler.disable
def through_a_list(x):
    return torch.tensor(x.tolist())


def after_a_break(x, keep):
    torch._dynamo.graph_break()
    return through_a_list(x).mean(1)


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_code_after_a_graph_break_gets_its_pad_rows_and_one_warning(entry):
    model = Encoder(head=after_a_break)
    with pytest.warns(
        ragged_compile.FallbackWarning, match=r"pad-rows-read.*test_needed_rows.py.*pad_rows='zero'"
    ) as caught:
        compiled = compiled_copy(model, entry)
        run_both(model, compiled, batches(), real=None)
    assert len([w for w in caught if w.category is ragged_compile.FallbackWarning]) == 1


def test_pad_rows_zero_packs_across_a_break():
    def head(x, keep):
        torch._dynamo.graph_break()
        return x * 2

    check_packs(Encoder(head=head), batches(), pad_rows="zero")


def test_the_graph_after_a_break_is_last():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            x = self.token(input_ids)
            torch._dynamo.graph_break()
            return self.layers[0](x, key_mask(attention_mask.bool()))

    check_packs(Model(), batches())


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
def test_one_graph_serves_as_last_and_as_nested():
    encoder, batch = Encoder(), batches()[0]

    def pooled(**batch):
        results = []
        for _ in range(2):
            torch._dynamo.graph_break()
            results.append(encoder(**batch).mean(1))
        return results

    alone, nested = (torch.compile(f, backend="ragged", options={"compiler": "eager"}) for f in (encoder, pooled))
    assert_same(alone(**batch), encoder(**batch), batch["attention_mask"].bool())
    assert_same(nested(**batch), pooled(**batch))
    assert_same(alone(**batch), encoder(**batch), batch["attention_mask"].bool())
    assert ragged_compile.stats(alone).calls == 2 and ragged_compile.stats(alone).packed_calls


def test_a_forward_hook_under_torch_compile_sees_real_pad_rows():
    model, batch = Encoder(), batches()[0]
    model.register_forward_hook(lambda module, args, out: out.mean(1))
    compiled = torch.compile(model, backend="ragged", options={"compiler": "eager"})
    with reading_pad_rows():
        assert_same(compiled(**batch), model(**batch))
    assert ragged_compile.stats(compiled).saved_work == 0


def test_a_shared_position_table_does_not_join_queries_to_the_keys_padding():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            def embedded(ids):
                return self.token(ids) + self.position(torch.arange(ids.shape[1]).expand_as(ids))

            queries, keys = embedded(input_ids.flip(1)), self.layers[0].mix(embedded(input_ids))
            return F.scaled_dot_product_attention(queries, keys, keys, attention_mask.bool()[:, None])

    check_packs(Model(), batches(), real=None, entry="backend")


def test_a_convolution_needs_only_the_neighbours_of_its_rows():
    given = [batch_of(keep_of([40, 3, 5], side=side)) for side in ("left", "right")]
    compiled = check_packs(Encoder(between=Convolution(zero_pads=False)), given, share=0.44)
    assert ragged_compile.stats(compiled).packed_tokens == 3 * (48 + 2 + 2)  # three calls; two neighbours per short row


@pytest.mark.parametrize(
    "settings", [dict(stride=2), dict(dilation=3, padding=1), dict(padding="same"), dict(padding=4, groups=WIDTH)]
)
def test_strided_dilated_and_padded_convolutions(settings):
    conv = nn.Conv1d(WIDTH, WIDTH, 3, **settings)
    model = Encoder(head=lambda x, keep: conv(F.pad(x.mT, (2, 1))).tanh()[..., 3], layers=1)
    check_packs(model, batches("left"), real=None, share=0.75)


def test_rows_known_to_be_zero_need_no_work():
    layer = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
    model = Encoder(head=lambda x, keep: F.silu(layer(x * keep[..., None])).cumsum(1))
    check_packs(model, batches("left"), real=None)


def test_a_bias_makes_zero_rows_matter():
    layer = nn.Linear(WIDTH, WIDTH)
    check_packs(Encoder(head=lambda x, keep: layer(x * keep[..., None]).cumsum(1)), batches(), real=None, share=0.5)


def test_a_token_joined_in_front_shifts_the_need():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            x = self.layers[1].qkv(self.token(input_ids))[..., :WIDTH]
            x = torch.cat([self.position.weight[:1].expand(len(x), 1, -1), x], 1)
            return self.layers[0](x, key_mask(F.pad(attention_mask, (1, 0), value=1).bool()))[:, 0]

    check_packs(Model(), batches("left"), real=None)


JOINS = {
    "a first token": lambda x, keep: (torch.cat([x[:, :1] * 0 + 1, x], 1), F.pad(keep, (1, 0), value=True)),
    "padding": lambda x, keep: (F.pad(x, (0, 0, 2, 0)), F.pad(keep, (2, 0), value=True)),
    "a convolution": lambda x, keep: (F.conv1d(x.mT, torch.ones(WIDTH, 1, 3), padding=1, groups=WIDTH).mT, keep),
}


@pytest.mark.parametrize("name", JOINS)
def test_blocks_that_attend_apart_are_not_taken_for_one_run_of_columns(name):
    def encode(words, keep):  # Each sentence attends to itself, as a head would, and then all attend together.
        x = first(words)
        x, keep = JOINS[name](second(sdpa(x, x, x, keep[:, :, None]).flatten(1, 2)), keep.flatten(1))
        return sdpa(*[third(x)[:, None]] * 3, key_mask(keep))[:, 0, 0]

    sdpa, (first, second, third) = F.scaled_dot_product_attention, (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    keep = torch.arange(4) < torch.tensor([[4, 4], [1, 3], [2, 4]])[..., None]
    words, compiled = torch.randn(3, 2, 4, WIDTH), compiled_copy(encode)
    torch._dynamo.mark_static(words, (1, 3))
    assert_same(compiled(words, keep), encode(words, keep))
    assert ragged_compile.stats(compiled).packed_calls == 1


def test_lengths_in_a_list_make_padding():
    def forward(self, input_ids, lengths):
        return self.hidden(input_ids, key_mask(torch.arange(input_ids.shape[1]) < torch.tensor(lengths)[:, None]))

    model = compiled_copy(eager := with_forward(forward))
    for lengths in [13, 2, 6], [4, 9, 3]:
        ids = batch_of(keep := keep_of(lengths))["input_ids"]
        assert_same(model(ids, lengths), eager(ids, lengths), keep)
    stats = ragged_compile.stats(model)
    assert (stats.graphs, stats.packed_tokens) == (1, 21 + 16)


def test_a_convolution_over_no_rows_still_gives_gradients():
    def forward(self, input_ids, attention_mask, labels):
        hidden = self.hidden(input_ids, key_mask(attention_mask.bool()))
        return F.cross_entropy(self.convolution(hidden.mT), labels, reduction="sum")

    eager = with_forward(forward, {"convolution": nn.Conv1d(WIDTH, 97, 3, padding=1)})
    model, batch = compiled_copy(eager), labelled(batch_of(keep_of([0, 0], 8)))
    torch.testing.assert_close(step_of(model, batch), step_of(eager, batch))
    assert ragged_compile.stats(model).packed_calls == 1


def test_a_slice_that_is_cut_into_blocks_is_no_plain_window():
    def forward(self, input_ids, attention_mask):
        x, keep = self.token(input_ids), attention_mask.bool()
        halves = x[:, 1:].reshape(len(x), 2, -1, WIDTH)
        blocks = F.scaled_dot_product_attention(*[self.head(halves)] * 3, key_mask(keep[:, 1:7] | keep[:, 7:]))
        return self.hidden(input_ids, key_mask(keep))[:, 0], blocks[:, :, 0]

    check_packs(with_forward(forward), batches()[:1], real=None, share=0.9, entry="backend")
