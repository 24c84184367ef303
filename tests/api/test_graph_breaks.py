"""Partial tensors carry the packing across a graph break. Whatever the model does there, it sees eager's values."""

import concurrent.futures
import contextlib
import copy
import logging.handlers
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ragged_compile
from tests.support.checks import (
    assert_same,
    check_packs,
    check_trains,
    compiled_copy,
    lacks_rows,
    real_of,
    step_of,
    work_of,
)
from tests.support.marks import slow_except
from tests.support.models import (
    VOCABULARY,
    Encoder,
    batch_of,
    batches,
    keep_of,
    key_mask,
    labelled,
    token_loss,
    with_forward,
)

MAY_READ = pytest.mark.filterwarnings("ignore:.*pad-rows-read:ragged_compile.FallbackWarning")
ENTRIES = pytest.mark.parametrize("entry", ["compile", "backend"])
graph_break = torch._dynamo.graph_break


def hidden(model, input_ids, attention_mask):
    return model.hidden(input_ids, key_mask(attention_mask.bool()))


def checks_its_labels(self, input_ids, attention_mask, labels):
    logits = self.head(hidden(self, input_ids, attention_mask))
    if labels.max() >= VOCABULARY:
        raise ValueError("a label is outside the vocabulary")
    return token_loss(logits, labels)


def _encode(model, input_ids, keep):
    if keep.all():
        return model.hidden(input_ids, None)
    return model.hidden(input_ids, key_mask(keep))


def branches_in_a_helper(self, input_ids, attention_mask, labels):
    return token_loss(self.head(_encode(self, input_ids, attention_mask.bool())), labels)


def breaks_between_layers(self, input_ids, attention_mask, labels):
    x, mask = self.token(input_ids), key_mask(attention_mask.bool())
    for layer in self.first, self.second:
        x = layer(x, mask)
        graph_break()
    return token_loss(self.head(x), labels)


def _skipped_loss(logits, labels):
    for _ in range(1):  # Dynamo gives up on a frame with a break in a loop.
        graph_break()
    return F.cross_entropy(logits.view(-1, VOCABULARY).float(), labels.view(-1))


def has_an_uncompiled_loss(self, input_ids, attention_mask, labels):
    return _skipped_loss(self.head(hidden(self, input_ids, attention_mask)), labels)


def _logged_loss(logits, labels):
    loss = token_loss(logits, labels)
    assert loss.tolist() > 0
    return loss


def reads_its_loss(self, input_ids, attention_mask, labels):
    return _logged_loss(self.head(hidden(self, input_ids, attention_mask)), labels)


HARMLESS = [reads_its_loss, checks_its_labels, branches_in_a_helper, breaks_between_layers, has_an_uncompiled_loss]


@ENTRIES
@pytest.mark.parametrize("forward", slow_except(HARMLESS, checks_its_labels, reads_its_loss))
def test_a_training_step_packs_across_a_break(forward, entry):
    check_trains(with_forward(forward), [labelled(batch) for batch in batches()[1:]], 0.45, entry=entry)


@pytest.mark.parametrize("entry", slow_except(["compile", "backend"], "backend"))
def test_rows_that_are_handed_out_after_a_break_pack(entry):
    def forward(self, input_ids, attention_mask):
        return {"logits": self.head(_encode(self, input_ids, attention_mask.bool()))}

    check_packs(with_forward(forward), batches()[:2], entry=entry)


@ENTRIES
def test_the_check_still_raises_and_the_next_call_is_right(entry):
    eager, batch = with_forward(checks_its_labels), labelled(batches()[0])
    model = compiled_copy(eager, entry)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model(**batch | {"labels": batch["labels"] + VOCABULARY})
    assert_same(model(**batch), eager(**batch))
    assert work_of(lambda: model(**batch)).runs


class _Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(1, keepdim=True)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def _overwrites_a_weight(model, x, ids):
    model.first.mix.weight.data.mul_(0.5)
    return x


def _replaces_a_weight(model, x, ids):
    model.first.mix.weight.data = model.first.mix.weight.data * 0.5
    return x


def _overwrites_the_ids(model, x, ids):
    ids.data.add_(1).remainder_(VOCABULARY)
    return x


def _overwrites_through_a_view(model, x, ids):
    x.detach()[:, 0] = 1
    return x


def _overwrites_a_column(model, x, ids):
    x[:, 0].detach().zero_()
    return x


def _stores(model, x, ids):
    earlier, model.last = getattr(model, "last", torch.zeros(1)), x.detach()
    return x + earlier.mean()


def _sets_data(model, x, ids):
    centre = torch.zeros(x.shape[-1])
    centre.data = x.detach().mean((0, 1))
    return x - centre


def _writes_through_numpy(model, x, ids):
    ids.numpy()[:] = 5
    return x


def _reads_in_threads(model, x, ids):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return x + sum(pool.map(lambda at: x[at, -1, 0].item(), range(3)))


def _hooks(model, x, ids):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 2)
    return x


IN_A_BREAK = {
    "tolist": lambda model, x, ids: x + sum(x[:, -1, 0].tolist()),
    "numpy": lambda model, x, ids: x + float(x.detach().numpy().mean()),
    "branch": lambda model, x, ids: x * 2 if x[:, -1].sum() > 0 else x * 3,
    "mean": lambda model, x, ids: x - x.mean(1, keepdim=True),
    "deep-copy": lambda model, x, ids: x + copy.deepcopy(x.detach()).mean(),
    "custom-function": lambda model, x, ids: _Centred.apply(x),
    "checkpoint": lambda model, x, ids: checkpoint(lambda y: y * y.mean(), x, use_reentrant=False),
    "another-backend": lambda model, x, ids: torch.compile(lambda y: y - y.mean(), backend="eager")(x),
    "torchscript": lambda model, x, ids: torch.jit.CompilationUnit("def f(x):\n  return x * x.mean()\n").f(x),
    "weight-written": _overwrites_a_weight,
    "weight-replaced": _replaces_a_weight,
    "input-written": _overwrites_the_ids,
    "result-written": _overwrites_through_a_view,
    "column-written": _overwrites_a_column,
    "stored": _stores,
    "hook": _hooks,
    "result-read-first": lambda model, x, ids: x + (x * 2)[:, 0].sum().item() * 1e-2,
    "data-set": _sets_data,
    "numpy-write": _writes_through_numpy,
    "threads": _reads_in_threads,
    "tensor-of-scalars": lambda model, x, ids: x + torch.tensor([x.detach().sum(), x.detach().mean()]).mean() * 1e-3,
    "custom-function-in-a-residual": lambda model, x, ids: x + _Centred.apply(x),
}
_QUICK = "tolist", "custom-function", "input-written", "data-set", "result-read-first", "column-written"


def uncompiled(function):
    function = torch.compiler.disable(function)

    def skipped(*given):
        for _ in range(1):
            graph_break()
        return function(*given)

    return skipped


@MAY_READ
@pytest.mark.parametrize("is_disabled", slow_except([False, True], False))
@pytest.mark.parametrize("entry", slow_except(["compile", "backend"], "compile"))
@pytest.mark.parametrize("trains", slow_except([False, True], False))
@pytest.mark.parametrize("name", slow_except(IN_A_BREAK, *_QUICK))
def test_eager_code_in_a_break_sees_the_padded_models_values(name, trains, entry, is_disabled):
    """A disabled function is given plain tensors. Behind a function that Dynamo merely skips, it gets partial ones."""
    eager_code = torch.compiler.disable(IN_A_BREAK[name]) if is_disabled else uncompiled(IN_A_BREAK[name])

    def forward(self, input_ids, attention_mask):
        ids = input_ids.clone() if trains else input_ids
        x = hidden(self, input_ids, attention_mask)
        return self.head(eager_code(self, x, ids))

    eager = with_forward(forward)
    model = compiled_copy(eager, entry)
    for batch in batches()[:2]:
        real = real_of(batch)
        if trains:
            got, want = (
                step_of(each, batch, lambda out, real=real: out[real].square().mean()) for each in (model, eager)
            )
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
        else:
            got, want = (each(**copy.deepcopy(batch)) for each in (model, eager))
            assert_same(got[real], want[real])
            # Pad rows that were left out can't be computed once the weights have changed behind our back.
            is_too_late = name.startswith("weight-") and not is_disabled and lacks_rows(got)
            with pytest.raises(ragged_compile.LateReadError) if is_too_late else contextlib.nullcontext():
                assert_same(got, want, real)


def with_dropout(q, k, v, mask):
    return F.dropout(F.scaled_dot_product_attention(q, k, v, mask), 0.3)


@MAY_READ
@pytest.mark.parametrize("where", slow_except(["inside", "around"], "inside"))
@pytest.mark.parametrize("use_reentrant", slow_except([False, True], False))
def test_a_checkpoint_repeats_its_dropout_across_a_break(where, use_reentrant):
    def block(self, x, mask):
        y = self.second(x, mask)
        graph_break()
        return y

    def forward(self, x, mask, labels):
        x = self.first(x, mask)
        x = checkpoint(block, self, x, mask, use_reentrant=use_reentrant) if where == "inside" else block(self, x, mask)
        return token_loss(self.head(x), labels)

    model, batch = compiled_copy(with_forward(forward, attend=with_dropout).double()), labelled(batches()[0])

    @torch.enable_grad()
    def loss():
        torch.manual_seed(1)
        given = model.token(batch["input_ids"]), key_mask(real_of(batch)), batch["labels"]
        return model(*given) if where == "inside" else checkpoint(model, *given, use_reentrant=use_reentrant)

    loss().backward()
    weight, values = model.second.mix.weight, []
    for step in 1e-5, -2e-5:
        weight += step * weight.grad / weight.grad.norm()
        values.append(loss())
    torch.testing.assert_close((values[0] - values[1]) / 2e-5, weight.grad.norm(), rtol=1e-4, atol=0)


@pytest.mark.slow
def test_weights_that_are_frozen_for_a_part_of_the_call():
    def forward(self, input_ids, attention_mask, labels):
        torch.compiler.disable(self.requires_grad_)(False)
        target = hidden(self, input_ids, attention_mask)
        torch.compiler.disable(self.requires_grad_)(True)
        x = hidden(self, input_ids.flip(0), attention_mask)
        graph_break()
        return token_loss(self.head(x + target), labels)

    check_trains(with_forward(forward), [labelled(batches()[2])], 0.45)


@pytest.mark.slow
def test_the_models_own_handler_sees_its_layers_error():
    def layers(self, input_ids, attention_mask):
        x = hidden(self, input_ids, attention_mask)
        graph_break()
        return x

    def forward(self, input_ids, attention_mask):
        try:
            return layers(self, input_ids, attention_mask)
        except IndexError:
            return layers(self, input_ids % VOCABULARY, attention_mask)

    eager, batch = with_forward(forward), batches()[0]
    model = compiled_copy(eager)
    model(**batch)
    batch["input_ids"][0, 0] = 500
    assert_same(model(**batch), eager(**batch), real_of(batch))


def test_explain_and_verify_see_across_a_break():
    model, batch = compiled_copy(with_forward(checks_its_labels)), labelled(batches()[0])
    assert ragged_compile.verify(model, **batch).packed
    assert "2 of 2" in str(ragged_compile.explain(model, **batch))


@pytest.mark.parametrize("entry", slow_except(["compile", "dynamic"], "compile"))
def test_a_causal_flag_that_compares_sizes_makes_no_break(entry):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)

    def forward(self, input_ids, attention_mask, labels):
        return token_loss(self.head(self.hidden(input_ids, None)), labels)

    model = check_packs(with_forward(forward, attend=attend), [labelled(batches()[2])], real=None, entry=entry)
    assert ragged_compile.stats(model).graphs == 1


def test_a_warning_that_is_an_error_reaches_the_models_own_handler():
    def between(x, keep):
        try:
            warnings.warn("a slow path", RuntimeWarning, stacklevel=1)
        except RuntimeWarning:
            return x * 2
        return x

    model, batch = compiled_copy(eager := Encoder(between=between)), batches()[0]
    for action in "ignore", "error", "ignore":
        with warnings.catch_warnings(action=action, category=RuntimeWarning):
            assert_same(model(**batch), eager(**batch))
    assert ragged_compile.stats(model).packed_calls == 3


def test_warnings_and_log_messages_make_no_break_and_are_still_given():
    logger, records = logging.getLogger("tests.messages"), logging.handlers.BufferingHandler(9)
    logger.addHandler(records)

    def mask(keep):
        warnings.warn("an old flag", category=FutureWarning, stacklevel=2)
        logger.warning("%s columns", "some")
        return key_mask(keep)

    with pytest.warns(FutureWarning, match="an old flag") as given:
        model = compiled_copy(Encoder(mask, layers=1))
        model(**batches()[0])
    assert [record.getMessage() for record in records.buffer] == ["some columns"]
    assert [each.category for each in given].count(FutureWarning) == 1 and ragged_compile.stats(model).graphs == 1
    assert ragged_compile.stats(model).packed_calls == 1


@pytest.mark.parametrize("spelling", slow_except(["sdpa", "module"], "sdpa"))
def test_a_batch_that_the_model_trims_to_its_longest_sequence(spelling):
    def forward(self, input_ids, attention_mask):
        width = int(attention_mask.sum(1).max())
        x, keep = self.token(input_ids[:, :width]), attention_mask[:, :width].bool()
        x = self.first(x, key_mask(keep)) if spelling == "sdpa" else self.own(x, x, x, ~keep, need_weights=False)[0]
        return self.head((x * keep[..., None]).sum(1))

    model = with_forward(forward, {"own": torch.nn.MultiheadAttention(32, 4, batch_first=True)}).train()
    check_packs(model, [batch_of(keep_of(lengths, 24)) for lengths in ([21, 2, 5], [3, 17, 1])], real=None, share=0.5)


@pytest.mark.filterwarnings("ignore:.*(pad-rows-read|block writes):ragged_compile.FallbackWarning")
@pytest.mark.parametrize("effect", ["a counter", "a hook", "a buffer"])
def test_a_checkpoints_side_effect_is_repeated_in_the_backward(effect):
    def block(self, x, mask):
        if effect == "a counter":
            self.runs += 1
        if effect == "a buffer":
            self.seen.add_(1)
        return self.second(x, mask)

    def forward(self, input_ids, attention_mask, labels):
        mask = key_mask(attention_mask.bool())
        x = checkpoint(block, self, self.first(self.token(input_ids), mask), mask, use_reentrant=False)
        return token_loss(self.head(x), labels)

    eager, batch = with_forward(forward).double(), labelled(batches()[0])
    eager.runs, eager.log = 0, []
    eager.register_buffer("seen", torch.zeros(()))
    model = compiled_copy(eager)
    for each in (eager, model) if effect == "a hook" else ():
        each.second.register_forward_pre_hook(lambda *unused, log=each.log: log.append(1))
    assert_same(step_of(model, batch), step_of(eager, batch))
    assert model.runs + len(model.log) + model.seen == eager.runs + len(eager.log) + eager.seen == 2
    assert bool(ragged_compile.stats(model).packed_calls) == (effect != "a buffer")
