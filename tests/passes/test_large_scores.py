"""Where scores outweigh a finite fill, eager gives weight to hidden keys, and so must we."""

import pytest
import torch
import torch.nn.functional as F

import ragged_compile
from tests.support.checks import assert_same, compiled_copy, step_of
from tests.support.models import Encoder, additive, batches, keep_of, key_mask

sdpa = F.scaled_dot_product_attention
SPELLINGS = {
    "added": lambda q, k, v, shown: sdpa(q, k, v, (~shown).double() * -10000),
    "filled": lambda q, k, v, shown: (q @ k.mT).masked_fill(~shown, -1e4).softmax(-1) @ v,
    "a fill of -1e9": lambda q, k, v, shown: ((q * 1e5) @ k.mT + torch.where(shown, 0.0, -1e9)).softmax(-1) @ v,
    "scores by distance": lambda q, k, v, shown: (
        (-(q[:, :, :, None] - k[:, :, None]).square().sum(-1)).masked_fill(~shown, -1e4).softmax(-1) @ v
    ),
}


def pooled(x, keep):
    return (x * keep[..., None]).sum(1)


def enlarged(*models):
    for model in models:
        model.layers[0].qkv.weight.mul_(300)


def too_large():
    return pytest.warns(ragged_compile.FallbackWarning, match="large-scores|hidden-row")


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_packs_until_the_scores_grow(name):
    eager, batch = Encoder(head=pooled, layers=1, attend=SPELLINGS[name]).double(), batches()[0]
    assert_same((model := compiled_copy(eager))(**batch), eager(**batch))
    assert ragged_compile.stats(model).saved_work > 0.4
    enlarged(model, eager)
    with too_large():
        assert_same(model(**batch), eager(**batch))


def test_in_training_and_with_a_write_that_must_happen_once():
    class Counting(Encoder):
        def forward(self, **batch):
            self.calls.add_(1)
            return super().forward(**batch).square().mean()

    eager, batch = Counting(head=pooled, layers=1, attend=SPELLINGS["added"]).double(), batches()[0]
    eager.register_buffer("calls", torch.zeros(()))
    enlarged(eager)
    with too_large():
        assert_same(step_of(model := compiled_copy(eager), batch), step_of(eager, batch))
    assert model.calls == 1


class Given(Encoder):
    def forward(self, input_ids, mask):
        return self.layers[0](self.token(input_ids), mask)[:, 0]


@pytest.mark.parametrize("fill", [-1e4, torch.finfo(torch.float64).min])
def test_a_fill_that_is_known_only_by_value(fill, recwarn):
    eager, (ids, mask) = Given(layers=1).double(), batches()[0].values()
    enlarged(eager)
    mask = torch.zeros(()).double().masked_fill(~key_mask(mask.bool()), fill)
    assert_same((model := compiled_copy(eager))(ids, mask), eager(ids, mask))
    assert ragged_compile.stats(model).packed_calls == (fill < -1e4)


def test_a_decode_step():
    def step(x, keys, values, mask):
        q, k, v = project(x).view(-1, 1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return sdpa(q, keys, values, mask), keys, values

    project, x, compiled = torch.nn.Linear(5, 48), torch.randn(4, 1, 5), compiled_copy(step)
    mask = additive(key_mask(torch.arange(10) > torch.arange(4)[:, None]), -1e4)
    others = torch.randn(4, 2, 9, 8), torch.randn(4, 2, 9, 8), mask
    assert_same(compiled(x, *others), step(x, *others))
    assert ragged_compile.stats(compiled).packed_calls == 1
    with too_large():
        assert_same(compiled(x * 1e5, *others), step(x * 1e5, *others))


@pytest.mark.parametrize(
    ("fill", "low"), [(-1e4, -torch.inf), (-1e300, -torch.inf), (-torch.inf, -torch.inf), (-1e9, -1e10)]
)
def test_a_computed_bias_that_hides_every_key_of_a_row(fill, low):
    def attend(q, k, v, shown):
        weak = (q.sum(-1, keepdim=True) < threshold) & shown
        bias = k.sum(-1)[:, :, None] + torch.where(weak, depth, 0)
        return ((q @ k.mT + bias).masked_fill(~shown, fill)).softmax(-1) @ v

    threshold, depth = torch.tensor(-100.0), torch.tensor(low).double()
    eager, batch = Encoder(head=pooled, layers=1, attend=attend).double(), batches()[0]
    assert_same((model := compiled_copy(eager))(**batch), eager(**batch))
    assert ragged_compile.stats(model).packed_calls == 1
    threshold.zero_()
    with too_large():
        torch.testing.assert_close(model(**batch), eager(**batch), equal_nan=True)


WEAK_CAUSAL = {
    "added": lambda scores: scores + torch.full_like(scores[0, 0], -1e4).triu(1),
    "filled": lambda scores: scores.masked_fill(torch.ones_like(scores[0, 0]).triu(1).bool(), -1e4),
    "chosen": lambda scores: torch.where(torch.ones_like(scores[0, 0]).tril().bool(), scores, -1e4),
}


@pytest.mark.parametrize("name", WEAK_CAUSAL)
def test_a_weak_fill_of_the_models_own_beside_a_strong_one_that_it_is_given(name):
    def attend(q, k, v, mask):
        return (WEAK_CAUSAL[name](q @ k.mT) + mask).softmax(-1) @ v

    eager, (ids, mask) = Given(layers=1, attend=attend).double(), batches()[0].values()
    mask, model = additive(key_mask(mask.bool()), -torch.inf).double(), compiled_copy(eager)
    assert_same(model(ids, mask), eager(ids, mask))
    assert ragged_compile.stats(model).packed_calls == 1
    enlarged(model, eager)
    with too_large():
        assert_same(model(ids, mask), eager(ids, mask))


ADDED_FILLS = {
    "fused": SPELLINGS["added"],
    "spelled out": lambda q, k, v, shown: (q @ k.mT + torch.where(shown, 0.0, -1e4)).softmax(-1) @ v,
    "on padded scores": lambda q, k, v, shown: ((q @ k.mT).abs() + torch.where(shown, 0.0, -1e4)).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", ADDED_FILLS)
def test_features_that_are_padded_with_a_large_number(name):
    def encode(x, keep):
        heads = project(x)[:, None]
        return pooled(ADDED_FILLS[name](heads, heads, heads, key_mask(keep))[:, 0], keep)

    project, compiled, keep = torch.nn.Linear(8, 8).double(), compiled_copy(encode), keep_of([8, 5, 3])
    x = torch.randn(3, 8, 8).double() * 3
    assert_same(compiled(x, keep), encode(x, keep))
    assert ragged_compile.stats(compiled).packed_calls == 1
    x[~keep] = -9999
    with too_large():
        assert_same(compiled(x, keep), encode(x, keep))


BEFORE_THE_LAYERS = {
    "a first token": lambda x, keep: (F.pad(x, (0, 0, 1, 0)), F.pad(keep, (1, 0), value=True)),
    "every other frame": lambda x, keep: (x[:, ::2], keep[:, ::2]),
    "an op with no rule": lambda x, keep: (F.prelu(x, x.new_ones(1)), keep),
    "standardising": lambda x, keep: (x.clamp(min=-20) * torch.where(x < -100, 1e4, 1), keep),
}


@pytest.mark.parametrize("name", BEFORE_THE_LAYERS)
def test_such_features_are_noticed_after_other_steps(name):
    def encode(x, keep):
        x, keep = BEFORE_THE_LAYERS[name](x, keep)
        heads = project(x)[:, None]
        return pooled(SPELLINGS["added"](heads, heads, heads, key_mask(keep))[:, 0], keep)

    project, compiled, keep = torch.nn.Linear(6, 8).double(), compiled_copy(encode), keep_of([9, 5, 3])
    x = torch.randn(3, 9, 6).double() * 3
    assert_same(compiled(x, keep), encode(x, keep))
    assert ragged_compile.stats(compiled).packed_calls == 1
    x[~keep] = -9999
    with too_large():
        assert_same(compiled(x, keep), encode(x, keep))


def assigned(x, keep):
    x = x.clone()
    x[~keep] = -9999
    return x


WRITES = {
    "masked_fill": lambda x, keep: x.masked_fill(~keep[..., None], -1e9),
    "where": lambda x, keep: torch.where(keep[..., None], x, 9999.0),
    "assignment": assigned,
}


@pytest.mark.parametrize("name", WRITES)
def test_large_values_that_the_model_writes_to_its_pad_rows_are_noticed(name):
    eager, batch = Encoder(between=WRITES[name], head=pooled, attend=SPELLINGS["added"]).double(), batches()[0]
    with too_large():
        assert_same(compiled_copy(eager)(**batch), eager(**batch))


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
def test_a_fill_that_the_scores_type_cant_hold_raises_as_in_eager():
    model = compiled_copy(Encoder(attend=lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -1e9).softmax(-1) @ v).half())
    with pytest.raises(RuntimeError, match="without overflow"):
        model(**batches()[0])


def test_such_features_pack_under_a_strong_mask_that_is_known_only_by_value():
    def encode(x, mask):
        heads = project(x)[:, None]
        return sdpa(heads, heads, heads, mask)[:, 0, 0]

    project, compiled, keep = torch.nn.Linear(8, 8), compiled_copy(encode), keep_of([8, 5, 3])
    x, mask = torch.randn(3, 8, 8).masked_fill(~keep[..., None], -9999), additive(key_mask(keep), -torch.inf)
    assert_same(compiled(x, mask), encode(x, mask))
    assert ragged_compile.stats(compiled).packed_calls == 1


def pool(scores, x):
    return (scores.softmax(1)[..., None] * x).sum(1)


# Each takes the encoder's output, a score for each token from a layer on other features, and the mask.
SIDE_SCORES = {
    "pooling": lambda x, side, keep: pool(side + ~keep * -1e4, x),
    "pooling after a fill": lambda x, side, keep: pool(x[..., 0].masked_fill(~keep, -1e4) + side, x),
    "a bias": lambda x, side, keep: pooled(sdpa(x, x, x, (side + ~keep * -1e4)[:, None]), keep),
}


def encoded(x, keep, project):
    heads = project(x)[:, None]
    return sdpa(heads, heads, heads, key_mask(keep))[:, 0]


@pytest.mark.parametrize("name", SIDE_SCORES)
def test_a_sentinel_that_reaches_only_the_scores_is_noticed(name):
    def model(x, side, keep):
        return SIDE_SCORES[name](encoded(x, keep, project), side @ weight, keep)

    project, weight, keep = torch.nn.Linear(8, 8), torch.full((4,), -0.25), keep_of([9, 5, 3])
    compiled, x, side = compiled_copy(model), torch.randn(3, 9, 8), torch.randn(3, 9, 4)
    assert_same(compiled(x, side, keep), model(x, side, keep))
    assert ragged_compile.stats(compiled).packed_calls == 1
    side[~keep] = -9999
    with too_large():
        assert_same(compiled(x, side, keep), model(x, side, keep))


@pytest.mark.parametrize("masked", [lambda s, keep: s.masked_fill(~keep, -1e4), lambda s, keep: s + ~keep * -1e4])
def test_a_bias_that_undoes_a_poolings_fill_is_noticed(masked):
    def model(x, bias, keep):
        x = encoded(x, keep, project)
        return pool(masked(x[..., 0], keep) + bias, x)

    project, keep = torch.nn.Linear(8, 8), keep_of([9, 5, 3])
    compiled, x, bias = compiled_copy(model), torch.randn(3, 9, 8), torch.randn(3, 9)
    assert_same(compiled(x, bias, keep), model(x, bias, keep))
    assert ragged_compile.stats(compiled).packed_calls == 1
    bias[1, -1] = 1e4
    with pytest.warns(ragged_compile.FallbackWarning, match="undo the mask"):
        assert_same(compiled(x, bias, keep), model(x, bias, keep))


KEYS_OF_AN_INPUT = {
    "as they are": lambda q, memory, added: sdpa(q, memory, memory, added),
    "scaled": lambda q, memory, added: sdpa(q, memory * 2, memory.tanh(), added),
    "spelled out": lambda q, memory, added: (q @ memory.mT + added).softmax(-1) @ memory,
    "split into heads": lambda q, memory, added: sdpa(
        *(x[:, 0].unflatten(2, (2, 4)).transpose(1, 2) for x in (q, memory, memory)), added
    ).mean(1, keepdim=True),
}


@pytest.mark.parametrize("name", KEYS_OF_AN_INPUT)
def test_a_sentinel_in_keys_that_pass_through_no_layer_is_noticed(name):
    def model(x, memory, keep):
        return pooled(KEYS_OF_AN_INPUT[name](project(x)[:, None] - 3, memory, ~key_mask(keep) * -1e4)[:, 0], keep)

    project, keep = torch.nn.Linear(8, 8), keep_of([9, 5, 3])
    compiled, x, memory = compiled_copy(model), torch.randn(3, 9, 8), torch.randn(3, 1, 9, 8)
    assert_same(compiled(x, memory, keep), model(x, memory, keep))
    assert ragged_compile.stats(compiled).packed_calls == 1
    memory[:, 0][~keep] = -9999
    with too_large():
        assert_same(compiled(x, memory, keep), model(x, memory, keep))


STEPS_WITH_WEAK_FILLS = {
    "given": lambda q, keys, values, added: sdpa(q, keys, values, added),
    "its own": lambda q, keys, values, added: (q @ keys.mT + torch.where(added == 0, 0.0, -1e4)).softmax(-1) @ values,
}


@pytest.mark.parametrize("name", STEPS_WITH_WEAK_FILLS)
def test_a_sentinel_in_the_hidden_entries_of_a_cache_is_noticed(name):
    def step(x, keys, values, mask):
        q, k, v = project(x).view(-1, 1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return STEPS_WITH_WEAK_FILLS[name](q - 3, keys, values, mask), keys, values

    project, compiled, shown = torch.nn.Linear(5, 48), compiled_copy(step), torch.arange(10) > torch.arange(4)[:, None]
    given = torch.randn(4, 1, 5), torch.randn(4, 2, 9, 8), torch.randn(4, 2, 9, 8), additive(key_mask(shown), -1e4)
    assert_same(compiled(*given), step(*given))
    assert ragged_compile.stats(compiled).packed_calls == 1
    given[1][2, 1, 0] = -9999
    with too_large():
        assert_same(compiled(*given), step(*given))
