"""Masks are read by meaning."""

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from ragged_compile.ops.select import Selection
from tests.support.checks import check_packs, check_padded, compiled_copy, run_both, work_of
from tests.support.models import (
    Encoder,
    additive,
    batch_of,
    batches,
    causal,
    keep_of,
    key_mask,
    positions,
    with_holes,
)

LOWEST, INF = torch.finfo(torch.float32).min, float("inf")
falls_back = pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")


def square(keep):
    return torch.ones(keep.shape[1], keep.shape[1])


def expanded_then_inverted(keep):
    inverted = 1.0 - key_mask(keep).expand(-1, 1, keep.shape[1], -1).float()
    return inverted.masked_fill(inverted.bool(), LOWEST)


def distance(keep):
    return torch.sub(*positions(keep))


SYMBOLIC = {
    "boolean": key_mask,
    "minus-inf": lambda keep: additive(key_mask(keep), -INF),
    "lowest": lambda keep: (1.0 - key_mask(keep).float()) * LOWEST,
    "minus-10000-from-integers": lambda keep: (1.0 - key_mask(keep.cumsum(1).clamp(max=1) * keep)) * -10000.0,
    "from-lengths": lambda keep: key_mask(positions(keep)[1] < keep.sum(1, keepdim=True)),
    "outer-product": lambda keep: keep[:, None, :, None] & key_mask(keep),
    "expanded-first": expanded_then_inverted,
    "repeated-per-head": lambda keep: key_mask(keep).repeat(1, 4, keep.shape[1], 1),
    "causal": causal,
    "causal-by-tril": lambda keep: key_mask(keep) & square(keep).tril().bool(),
    "causal-negated": lambda keep: ~(key_mask(~keep) | (square(keep).tril() == 0)),
    "causal-added": lambda keep: additive(key_mask(keep), -INF) + (square(keep) * -INF).triu(1),
    "causal-by-where": lambda keep: torch.where(causal(keep), torch.tensor(0.0), LOWEST),
    "window": lambda keep: causal(keep) & (distance(keep) < 3),
    "two-way-window": lambda keep: key_mask(keep) & (distance(keep).abs() <= 2),
}
BY_VALUE = {
    "prefix-lm": lambda keep: causal(keep) | (key_mask(keep) & (positions(keep)[1] < 3)),
    "chunks": lambda keep: causal(keep) & (positions(keep)[0] // 4 == positions(keep)[1] // 4),
}


def layouts():
    return [batch_of(with_holes()), *batches("left")[:1], *batches()]


@pytest.mark.parametrize("name", [*SYMBOLIC, *BY_VALUE])
def test_packs(name, rewrites):
    additive_and_causal = name in ("causal-added", "causal-by-where")
    given = batches() if name == "from-lengths" or additive_and_causal else layouts()
    check_packs(Encoder(mask=(SYMBOLIC | BY_VALUE)[name]), given, strict=True)
    (mask,) = set(rewrites[0][0].analysis.masks.values())
    assert (mask.pairs is None) == (name in SYMBOLIC)


@pytest.mark.parametrize("name", SYMBOLIC)
def test_reader_agrees_with_the_dense_mask(name, monkeypatch):
    seen, plan_inputs = [], Selection.plan_inputs

    def plan_inputs_spy(self, index):
        mask = self.masks[index]
        first, end = (bound[..., None] for bound in mask.runs)
        key = torch.arange(first.shape[1])
        seen.append(mask.keys[:, None] & (key >= first) & (key < end))
        return plan_inputs(self, index)

    monkeypatch.setattr(Selection, "plan_inputs", plan_inputs_spy)
    compiled = compiled_copy(Encoder(mask=SYMBOLIC[name], layers=1))
    for _ in range(10):
        keep = torch.rand(3, 11) < 0.6
        keep[:, 0] = True
        compiled(**batch_of(keep))
        dense = SYMBOLIC[name](keep)
        dense = dense if dense.dtype == torch.bool else dense > -9000
        assert torch.equal(seen.pop(), dense.expand(3, -1, 11, 11)[:, 0])


def test_a_mask_that_arrives_ready_made_is_read_by_value():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask, ready):
            return self.layers[0](self.token(input_ids), ready)

    for make in (causal, lambda keep: additive(causal(keep), LOWEST)):
        check_packs(Model(), [b | {"ready": make(b["attention_mask"].bool())} for b in batches()], strict=True)


def test_one_plan_serves_all_layers():
    compiled, batch = compiled_copy(Encoder(mask=causal, layers=4)), batches()[0]
    compiled(**batch)
    work = work_of(lambda: compiled(**batch))
    assert (work.plans, work.runs) == (1, 4)
    assert ragged_compile.stats(compiled).plans == 2


@pytest.mark.parametrize(
    "mask",
    [
        lambda keep: key_mask(keep) & (distance(keep) > 0),  # no query sees the last key
        lambda keep: key_mask(keep & (positions(keep)[1] % 2 == 0)),
        lambda keep: (key_mask(keep) & (distance(keep) > 0)) | (key_mask(keep) & (positions(keep)[1] < 1)),
    ],
    ids=["strictly-causal", "even-keys", "either"],
)
def test_keys_hidden_by_position_alone_are_not_padding(mask):
    check_packs(Encoder(mask=mask), batches())


def test_a_mask_kept_in_a_buffer_makes_no_padding():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            return self.layers[0](self.token(input_ids), self.hidden[None, : input_ids.shape[1]])

    model = Model()
    model.register_buffer("hidden", torch.arange(30) % 3 == 0)
    check_padded(model, batches(), "all-rows-needed")


def test_a_key_that_one_layer_sees_is_not_padding():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            x = self.layers[0](self.token(input_ids), None)
            return self.layers[1](x, key_mask(attention_mask.bool()))

    check_padded(Model(), batches(), "all-rows-needed")


def test_is_causal_alone_makes_no_padding():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    check_padded(Encoder(attend=attend), batches(), "no-padding-mask")


@falls_back
def test_a_needed_row_that_a_finite_fill_blinds_runs_the_call_padded():
    model = Encoder(mask=lambda keep: additive(causal(keep), -1e9), head=lambda x, keep: x[:, 0])
    compiled = check_padded(model, batches("left"), "hidden-row")
    run_both(model, compiled, batches("right"), real=None)
    assert ragged_compile.stats(compiled).packed_calls == 3


@falls_back
@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (lambda keep: additive(key_mask(keep), -5.0), "attention-bias"),
        (lambda keep: key_mask(keep.cumsum(1) * 0.1 + (keep.long() - 1) * 1e9), "attention-bias"),
        (lambda keep: key_mask(keep) & (sum(positions(keep)) % 2 == 0), "irregular-mask"),
        (lambda keep: key_mask(keep) & (distance(keep) <= torch.arange(4)[:, None, None]), "irregular-mask"),
    ],
    ids=["soft-penalty", "bias-by-value", "gaps", "per-head"],
)
def test_other_masks_run_padded_with_a_reason(mask, reason):
    check_padded(Encoder(mask=mask, head=lambda x, keep: x[:, 0]), batches(), reason)


@pytest.mark.parametrize(
    "keeps",
    [
        [keep_of([6], 19), keep_of([1], 19)],
        [keep_of([5, 3], 32)],
        [keep_of([0, 0], 11), keep_of([1, 0], 11), keep_of([7, 0, 11])],
        [keep_of([9, 9]), keep_of([9, 2])],
    ],
    ids=["one-row", "wider-than-longest", "empty-rows", "nothing-padded"],
)
@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_layouts(keeps, entry):
    check_packs(Encoder(), [batch_of(keep) for keep in keeps], entry=entry)


def test_axes_are_tracked_when_every_size_is_equal():
    check_packs(Encoder(width=16), [batch_of(keep_of([4, 1, 2, 1]))], entry="backend")


def test_one_column_has_nothing_to_drop():
    check_padded(Encoder(), [batch_of(keep_of([1, 1]))], "one-column", strict=True)


def test_a_mask_refilled_in_place_is_read_again():
    model = Encoder()
    compiled, (first, second, _) = compiled_copy(model), batches()
    compiled(**first)
    first["attention_mask"].copy_(second["attention_mask"])
    run_both(model, compiled, [first])
