"""An output is read after the weights that made it have changed. It has its old values, or the read raises."""

import copy

import pytest
import torch
import torch.nn.functional as F

from ragged_compile import LateReadError, stats
from tests.support.checks import assert_same, compiled_copy, lacks_rows, reading_pad_rows
from tests.support.models import WIDTH, Encoder, batches

MAY_READ = pytest.mark.filterwarnings("ignore:.*pad-rows-read")


def one_weight(model):
    return model.layers[0].mix.weight


NOTICED = {
    "load_state_dict": lambda model: model.load_state_dict(Encoder(layers=1).state_dict()),
    "load_state_dict of a part": lambda model: model.layers.load_state_dict(Encoder(layers=1).layers.state_dict()),
    "a cast": lambda model: model.bfloat16(),
    "a new parameter": lambda model: setattr(model.layers[0].mix, "weight", torch.nn.Parameter(torch.eye(WIDTH))),
}
UNNOTICED = {
    "a write": lambda model: one_weight(model).mul_(2),
    "a write through data": lambda model: one_weight(model).data.mul_(2),
    "a write through numpy": lambda model: one_weight(model).detach().numpy().fill(0.1),
    "new data": lambda model: setattr(one_weight(model), "data", torch.eye(WIDTH)),
    "freed memory": lambda model: one_weight(model).untyped_storage().resize_(0),
}


@MAY_READ
@pytest.mark.usefixtures("without_dynamo")
@pytest.mark.parametrize("name", NOTICED)
def test_it_keeps_its_values(name):
    eager, batch = Encoder(layers=1), batches()[0]
    hidden = (model := compiled_copy(eager))(**batch)
    derived = model(**batch).tanh()
    assert lacks_rows(hidden) and lacks_rows(derived)
    NOTICED[name](model)
    assert_same([hidden.mean(1), derived.mean(1)], [eager(**batch).mean(1), eager(**batch).tanh().mean(1)])


@pytest.mark.usefixtures("without_dynamo")
@pytest.mark.parametrize("name", UNNOTICED)
def test_a_read_that_comes_too_late_names_the_line_the_cause_and_the_remedy(name):
    eager, batch = Encoder(layers=1), batches()[0]
    hidden, real = (model := compiled_copy(eager))(**batch), batch["attention_mask"].bool()
    derived = model(**batch).tanh()
    UNNOTICED[name](model)
    for x in hidden, derived, hidden:
        with pytest.raises(LateReadError, match=r"test_changes.py:\d+ reads .* changed.*pad_rows='exact'"):
            x.mean(1)
    assert_same(hidden[real], eager(**batch)[real])


@pytest.mark.usefixtures("without_dynamo")
def test_a_move_to_where_the_model_is_finishes_nothing():
    hidden = (model := compiled_copy(Encoder(layers=1)))(**batches()[0])
    model.to("cpu").float()
    assert lacks_rows(hidden)


def first_column(out):
    return out[:, 0, :3].square().mean()


@torch.enable_grad()
def train(model, loss_of, after_step, kind=torch.optim.SGD, **settings):
    torch.manual_seed(0)
    optimizer, seen = kind(model.parameters(), lr=0.05, **settings), []
    for step, batch in enumerate(batches() * 2):
        loss_of(out := model(**batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(after_step(step, out))
    return [*model.parameters(), *(x for x in seen if x is not None)]


LOOPS = {
    "a loss over all positions": (lambda out: F.mse_loss(out, torch.ones_like(out)), lambda step, out: None),
    "a look after one late step": (first_column, lambda step, out: out.detach().sum(1) if step == 4 else None),
    "outputs kept to the end": (first_column, lambda step, out: out.detach()),
}


@MAY_READ
@pytest.mark.parametrize("name, fused", [*((name, False) for name in LOOPS), ("a look after one late step", True)])
def test_a_training_loop(name, fused):
    eager = Encoder(layers=1)
    model = compiled_copy(eager)
    assert_same(*(train(each, *LOOPS[name], fused=fused) for each in (model, eager)))
    assert stats(model).packed_calls and stats(model).finished


class Nested(torch.optim.SGD):
    def step(self):
        torch.optim.SGD(self.param_groups).step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, Nested])
def test_a_loop_that_only_keeps_its_last_output_finishes_nothing(kind):
    eager = Encoder(layers=1)
    model = compiled_copy(eager)
    assert_same(*(train(each, first_column, lambda step, out: None, kind) for each in (model, eager)))
    assert stats(model).saved_work > 0.5 and not stats(model).finished


@torch.enable_grad()
def test_a_gradient_in_pad_rows_reaches_the_weights_and_the_earlier_outputs():
    def both(x, keep):
        return x, eager.layers[0](x, keep[:, None, None])

    eager, batch, found = Encoder(head=both, layers=1), batches()[0], []
    gradient = torch.randn(3, 13, WIDTH)
    with reading_pad_rows():
        for model in torch.compile(eager, backend="ragged", options={"compiler": "eager"}), eager:
            earlier, last = model(**batch)
            found.append(torch.autograd.grad(last, [earlier, *eager.parameters()], gradient))
    assert_same(*found)


@pytest.mark.parametrize("gradients", [False, True])
def test_finished_rows_have_the_calls_own_dropout_and_draw_no_random_number(gradients):
    def attend(q, k, v, mask):
        return F.dropout(F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.2), 0.3)

    eager, batch, results = Encoder(attend=attend), batches()[0], []
    for pad_rows in "auto", "exact":
        model = compiled_copy(eager, pad_rows=pad_rows)
        torch.manual_seed(5)
        with torch.set_grad_enabled(gradients):
            results.append(model(**batch))
    assert lacks_rows(results[0])
    state = copy.deepcopy(torch.get_rng_state())
    assert_same(*results)
    assert torch.equal(state, torch.get_rng_state())


def test_finishing_repeats_no_write():
    class Counting(Encoder):
        def forward(self, **batch):
            self.calls.add_(1)
            return super().forward(**batch) * self.calls

    eager, batch = Counting(layers=1), batches()[0]
    eager.register_buffer("calls", torch.zeros(()))
    model = compiled_copy(eager)
    got, want = ([each(**batch) for _ in range(2)] for each in (model, eager))
    assert all(map(lacks_rows, got))
    assert_same([*got, model.calls], [*want, eager.calls])


CONVERSIONS = {
    "a module's cast": lambda module: module.bfloat16(),
    "a wider cast": lambda module: module.double(),
    "new data": lambda module: setattr(module[0], "data", module[0].data.half()),
}
COPIED_TOGETHER = {
    "a first column": lambda x: {"first": x[:, 0], "all": x},
    "each sequence": list,
    "a nested view": lambda x: [(x[0, :2],), x.mT],
}


def both_outputs():
    model, batch = compiled_copy(eager := Encoder(layers=1)), batches()[0]
    got = model(**batch)
    assert lacks_rows(got)
    return got, eager(**batch)


@MAY_READ
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_parameter_made_from_an_output_can_change_its_type(name):
    modules = [torch.nn.ParameterList([torch.nn.Parameter(x.clone())]) for x in both_outputs()]
    for module in modules:
        CONVERSIONS[name](module)
    assert_same(*(module[0] * 1 for module in modules), tolerance=2e-2)


@MAY_READ
@pytest.mark.parametrize("name", COPIED_TOGETHER)
def test_a_deep_copy_has_every_row_though_a_plain_view_came_first(name):
    assert_same(*(copy.deepcopy(COPIED_TOGETHER[name](x)) for x in both_outputs()))


def test_flags_plus_a_float_mask():
    mask = torch.where(batches()[0]["attention_mask"].bool(), 0.0, -1e30)
    assert_same(*((x[..., 0] > 0) + mask for x in both_outputs()))


@MAY_READ
@pytest.mark.parametrize("dtype, scale", [(torch.float32, 100), (torch.float64, 1)])
def test_a_row_that_an_added_mask_hides_whole_still_shows_its_scores(dtype, scale):
    keep = batches()[0]["attention_mask"].to(dtype)
    mask = -1e9 * (1 - keep[:, :, None] * keep[:, None])
    sums = [(x.to(dtype) @ x.to(dtype).mT * scale + mask) - mask for x in both_outputs()]
    torch.testing.assert_close(sums[0] + 0, sums[1], rtol=1e-3, atol=64 if dtype == torch.float32 else 1e-3)
