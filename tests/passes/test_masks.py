"""Masks are read by meaning."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ragged_compile
from ragged_compile.ops import attention
from ragged_compile.ops.select import Selection
from tests.support.checks import assert_same, check_packs, check_padded, compiled_copy, run_both, work_of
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
from tests.support.simulator import tensors_in

LOWEST, INF = torch.finfo(torch.float32).min, float("inf")
falls_back = pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")


def square(keep):
    return torch.ones(keep.shape[1], keep.shape[1])


def expanded_then_inverted(keep):
    inverted = 1.0 - key_mask(keep).expand(-1, 1, keep.shape[1], -1).float()
    return inverted.masked_fill(inverted.bool(), LOWEST)


def distance(keep):
    return torch.sub(*positions(keep))


def chunks(keep):
    """Counted from each row's first token."""
    chunk = (positions(keep)[1] - (keep.cumsum(1) == 0).sum(1, keepdim=True)) // 4
    return causal(keep) & (key_mask(chunk) == chunk[:, None, :, None])


def with_a_written_corner(keep):
    allowed = torch.ones(keep.shape[1], keep.shape[1], dtype=torch.bool)
    allowed[:2, 2:] = False
    return key_mask(keep) & allowed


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
    "product-of-floats": lambda keep: key_mask(keep).float() * square(keep).tril() > 0,
    "chunks": chunks,
    "two-way-window": lambda keep: key_mask(keep) & (distance(keep).abs() <= 2),
}
BY_VALUE = {
    "prefix-lm": lambda keep: causal(keep) | (key_mask(keep) & (positions(keep)[1] < 3)),
    "product-of-integers": lambda keep: key_mask(keep.cumsum(1) * keep) * square(keep).tril() > 0,
    "written-in-place": with_a_written_corner,
}


def layouts():
    return [batch_of(with_holes()), *batches("left")[:1], *batches()]


@pytest.mark.parametrize("name", [*SYMBOLIC, *BY_VALUE])
@pytest.mark.usefixtures("without_dynamo")
def test_packs(name, rewrites):
    additive_and_causal = name in ("causal-added", "causal-by-where")
    given = batches() if name == "from-lengths" or additive_and_causal else layouts()
    check_packs(Encoder(mask=(SYMBOLIC | BY_VALUE)[name]), given, strict=True)
    (mask,) = {mixer.mask for mixer in rewrites[0][0].analysis.each_mixer}
    assert (mask.pairs is None) == (name in SYMBOLIC)


@pytest.mark.parametrize("name", SYMBOLIC)
@pytest.mark.usefixtures("without_dynamo")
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
        lambda keep: key_mask(keep).float() * square(keep).tril(-1) > 0,
    ],
    ids=["strictly-causal", "even-keys", "either", "product"],
)
@pytest.mark.usefixtures("without_dynamo")
def test_keys_hidden_by_position_alone_are_not_padding(mask):
    check_packs(Encoder(mask=mask), batches())


@pytest.mark.parametrize("keep_in", [Encoder.register_buffer, setattr])
def test_a_mask_kept_in_the_module_makes_no_padding(keep_in):
    class Model(Encoder):
        def forward(self, input_ids, attention_mask):
            return self.layers[0](self.token(input_ids), self.hidden[None, : input_ids.shape[1]])

    model = Model()
    keep_in(model, "hidden", torch.arange(30) % 3 == 0)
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

    check_padded(Encoder(attend=attend), batches(), "no-padding-mask", pad_rows="zero")
    full = [batch_of(keep_of([9, 9])) | {"input_ids": torch.arange(18).view(2, 9)}]
    run_both(eager := Encoder(attend=attend), compiled := compiled_copy(eager), full, real=None)
    assert ragged_compile.stats(compiled).fallbacks == {"nothing-to-skip": 1}


@falls_back
def test_a_needed_row_that_a_finite_fill_blinds_runs_the_call_padded():
    model = Encoder(mask=lambda keep: additive(causal(keep), -1e9), head=lambda x, keep: x[:, 0])
    compiled = check_padded(model, batches("left"), "hidden-row")
    run_both(model, compiled, batches("right"), real=None)
    assert ragged_compile.stats(compiled).packed_calls == 3


@pytest.mark.parametrize(
    "mask",
    [
        lambda keep: key_mask(keep.cumsum(1) * 0.1 + (keep.long() - 1) * 1e9),
        lambda keep: key_mask(keep) & (sum(positions(keep)) % 2 == 0),
        lambda keep: key_mask(keep) & (distance(keep) <= torch.arange(4)[:, None, None]),
        lambda keep: key_mask(keep) & (positions(keep)[0] % 3 == positions(keep)[1] % 3),
    ],
    ids=["bias-by-value", "gaps", "per-head", "unsorted-groups"],
)
def test_masks_that_intervals_cannot_express(mask):
    check_packs(Encoder(mask=mask), layouts(), strict=True)


def test_a_soft_penalty_is_bias_and_never_padding():
    check_padded(Encoder(mask=lambda keep: additive(key_mask(keep), -5.0)), batches(), "no-padding-mask")


@falls_back
def test_a_needed_row_that_gaps_blind_runs_the_call_padded():
    model = Encoder(mask=lambda keep: additive(key_mask(keep) & (sum(positions(keep)) % 2 == 1), -1e9))
    check_padded(model, [batch_of(keep_of([6, 1]))], "hidden-row")


@pytest.mark.parametrize("name", ["window", "two-way-window", "chunks"])
def test_windows_and_chunks_build_nothing_square(name):
    class Largest(TorchDispatchMode):
        size = 0
        ignore_compile_internals = classmethod(lambda cls: True)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is attention.run_into:  # look inside it too
                with self:
                    return attention._run_into(*args, **kwargs)
            result = op(*args, **(kwargs or {}))
            self.size = max([self.size, *(t.untyped_storage().nbytes() for t in tensors_in(result))])
            return result

    compiled, batch = compiled_copy(Encoder(mask=SYMBOLIC[name], width=8), strict=True), batch_of(keep_of([600, 90]))
    compiled(**batch)
    with Largest() as largest:
        compiled(**batch)
    assert 0 < largest.size < 600 * 600 / 2


def random_term(rng):
    limit, size = rng.randint(-3, 4), rng.randint(2, 5)
    compare = rng.choice([torch.le, torch.lt, torch.ge, torch.gt])
    return rng.choice(
        [
            lambda keep: compare(distance(keep), limit),
            lambda keep: compare(positions(keep)[1] + limit, positions(keep)[0]),
            lambda keep: ~(distance(keep).abs() > size),
            lambda keep: square(keep).triu(limit) != 0,
            lambda keep: key_mask(keep.cumsum(1) // size) == (keep.cumsum(1) // size)[:, None, :, None],
            lambda keep: ~compare(keep.cumsum(1)[:, None, :, None], key_mask(keep.cumsum(1) + limit)),
            lambda keep: keep.roll(limit, 1)[:, None, :, None],
            lambda keep: positions(keep)[1] < size,
            lambda keep: sum(positions(keep)) % size != 0,
        ]
    )


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.thorough
@pytest.mark.usefixtures("without_dynamo")
def test_the_symbolic_reader_agrees_with_the_by_value_one_on_random_masks(seed):
    rng = random.Random(seed)
    first, second, third = (random_term(rng) for _ in range(3))
    either = rng.random() < 0.3

    def mask(keep):
        joined = first(keep) | second(keep) if either else first(keep) & second(keep)
        return (key_mask(keep) & joined & third(keep)).expand(-1, 1, keep.shape[1], -1)

    class Model(Encoder):
        def forward(self, input_ids, attention_mask, ready):
            x, keep = self.token(input_ids), attention_mask.bool()
            return [self.layers[0](x, each) * keep[..., None] for each in (mask(keep), ready)]

    given = [batch_of(torch.rand(3, 12) < 0.7) for _ in range(6)]
    given = [batch | {"ready": mask(batch["attention_mask"].bool()).contiguous()} for batch in given]
    compiled = check_packs(Model(), given, real=None, strict=True)
    for batch in given:
        assert_same(*compiled(**batch))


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
    full_batches = sum(bool(keep.all()) for keep in keeps)
    check_packs(Encoder(), [batch_of(keep) for keep in keeps], full_batches=full_batches, entry=entry)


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
