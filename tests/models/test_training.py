"""Training gives the padded model's loss and gradients."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ragged_compile
from ragged_compile import stats
from tests.support.checks import assert_same, compiled_copy, reading_pad_rows, work_of
from tests.support.models import (
    DECODER,
    ENCODER,
    VOCABULARY,
    WIDTH,
    Encoder,
    additive,
    batches,
    causal,
    key_mask,
    stock,
)

NO_DROPOUT = ENCODER | dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
T5 = dict(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, vocab_size=VOCABULARY, dropout_rate=0.0)


@pytest.fixture(autouse=True)
def with_gradients(fresh_state):
    with torch.enable_grad():
        yield


def labels_of(batch):
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def own_loss(model, batch):
    return model(**batch, labels=labels_of(batch)).loss


def masked_loss(model, batch):
    return (model(**batch) * batch["attention_mask"][..., None]).square().mean()


def plain_loss(model, batch):
    return model(**batch).square().mean()


def pooled(x, keep):
    return (x * keep[..., None]).sum(1)


def step(model, batch, loss_of):
    model.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    return {"loss": loss.detach()} | {
        name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None
    }


def check_trains(eager, loss_of, side="right", share=0.5, tolerance=1e-4, **options):
    model = compiled_copy(eager.train(), **options)
    for batch in batches(side):
        assert_same(step(model, batch, loss_of), step(eager, batch, loss_of), tolerance=tolerance)
    assert stats(model).packed_calls == stats(model).calls
    packed, padded = (work_of(functools.partial(step, each, batch, loss_of)) for each in (model, eager))
    assert packed.runs and packed.linear <= share * padded.linear
    return model


def test_masked_lm_with_tied_weights():
    check_trains(stock("bert", "AutoModelForMaskedLM", **NO_DROPOUT), own_loss, strict=True)


def test_a_left_padded_causal_loss_inside_the_model():
    check_trains(stock("llama", "AutoModelForCausalLM", **DECODER), own_loss, "left", strict=True)


def test_a_learned_bias_gets_its_gradient():
    eager = stock("t5", "AutoModelForTextEncoding", **T5)
    check_trains(eager, lambda model, batch: model(**batch).last_hidden_state[:, 0].square().mean(), strict=True)


def test_a_bias_that_starts_at_zero_and_is_shared_by_the_heads():
    class Biased(Encoder):
        def __init__(self):
            super().__init__()
            self.bias, self.mask = nn.Parameter(torch.zeros(30, 30)), self.biased

        def biased(self, keep):
            return additive(key_mask(keep), -10000.0) + self.bias[: keep.shape[1], : keep.shape[1]]

    assert check_trains(Biased(), masked_loss).bias.grad.any()


def test_experts_train():
    settings = DECODER | dict(num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=2)
    check_trains(stock("mixtral", "AutoModelForCausalLM", **settings), own_loss, strict=True)


def test_each_backward_uses_its_own_forwards_plan_and_gradients_accumulate():
    def loss_of(model, batch):
        losses = [masked_loss(model, {name: x.flip(0)[:, :cut] for name, x in batch.items()}) for cut in (7, 9, 30)]
        losses[0].backward()
        return losses[1] * losses[2]

    check_trains(Encoder(), loss_of, share=0.75)


class Labeller(Encoder):
    def __init__(self, **settings):
        super().__init__(layers=1)
        self.classes, self.settings = nn.Linear(WIDTH, 500), settings

    def forward(self, labels, **batch):
        return F.cross_entropy(self.classes(super().forward(**batch)).mT, labels, **self.settings)


def few_labels(model, batch):
    return model(**batch, labels=labels_of(batch).masked_fill(torch.arange(batch["input_ids"].shape[1]) % 9 != 0, -100))


@pytest.mark.parametrize(
    "settings", [{"reduction": "sum"}, {"label_smoothing": 0.1, "weight": torch.linspace(0.1, 1, 500)}]
)
def test_ignored_rows_need_no_logits(settings):
    check_trains(Labeller(**settings), few_labels, share=0.13, tolerance=3e-4)


@pytest.mark.thorough
def test_pieces_and_the_loss_are_compiled_for_training():
    eager = Labeller()
    model, batch = compiled_copy(eager, compiler="inductor", strict=True), batches()[2]
    assert_same(step(model, batch, few_labels), step(eager, batch, few_labels))
    with torch.profiler.profile() as profile:
        step(model, batch, few_labels)
    assert not any("softmax" in event.key or "layer_norm" in event.key for event in profile.key_averages())
    with pytest.raises(IndexError, match="out of bounds"):
        model(**batch, labels=labels_of(batch).masked_fill(batch["input_ids"] > 50, 700))


def test_frozen_parameters_and_the_gradient_of_inputs_embeds():
    eager = stock("bert", **NO_DROPOUT | dict(num_hidden_layers=1)).requires_grad_(False)
    eager.pooler.requires_grad_(True)
    eager.embeds = nn.Parameter(torch.randn(5, 21, WIDTH))

    def loss_of(model, batch):
        mask = batch["attention_mask"]
        return model(inputs_embeds=model.embeds[: len(mask), : mask.shape[1]].clone(), attention_mask=mask)[1].sum()

    check_trains(eager, loss_of)


def test_lora_with_checkpoints():
    peft = pytest.importorskip("peft")
    base = stock("llama", "AutoModelForCausalLM", **DECODER, use_cache=False)
    base.gradient_checkpointing_enable()
    check_trains(peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=2, init_lora_weights=False)), own_loss)


def test_autocast_and_grad_scaler():
    def loss_of(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return masked_loss(model, batch)

    model = check_trains(Encoder(), loss_of, tolerance=3e-2)
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=1e38), torch.optim.SGD(model.parameters(), 0.1)
    before = copy.deepcopy(model.state_dict())
    scaler.scale(loss_of(model, batches()[0]) * 1e4).backward()  # overflows, so the step is skipped
    scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() < 1e38
    assert_same(model.state_dict(), before, tolerance=0)


def saved_bytes(function):
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
        function()
    return sum(x.nbytes for x in saved.values() if not x.is_leaf)


class Checkpointed(Encoder):
    def __init__(self, reentrant, rate=0.0):
        super().__init__(attend=functools.partial(F.scaled_dot_product_attention, dropout_p=rate))
        self.reentrant, self.rate = reentrant, rate

    def forward(self, input_ids, attention_mask):
        x, mask = self.token(input_ids), causal(attention_mask.bool())
        for layer in self.layers:

            def block(x, layer=layer):
                return F.dropout(layer(x, mask), self.rate)

            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_pack_and_save_memory(reentrant):
    model, plain = check_trains(Checkpointed(reentrant), masked_loss), compiled_copy(Checkpointed(None))
    plain(**batches()[2])
    kept, all_kept = (saved_bytes(functools.partial(each, **batches()[2])) for each in (model, plain))
    assert kept < 0.3 * all_kept


def seeded_step(model, batch, seed):
    torch.manual_seed(seed)
    return step(model, batch, masked_loss)


def test_dropout_repeats_in_a_checkpoint_and_from_a_seed_and_is_new_each_step():
    plain, batch = compiled_copy(Checkpointed(None, 0.3), strict=True), batches()[2]
    again = compiled_copy(Checkpointed(False, 0.3), strict=True)
    again.load_state_dict(plain.state_dict())
    first = seeded_step(plain, batch, 5)
    assert step(plain, batch, masked_loss)["loss"] != first["loss"]
    assert_same(seeded_step(plain, batch, 5), first, tolerance=0)
    assert_same(seeded_step(again, batch, 5), first, tolerance=1e-6)
    with torch.no_grad():  # a cached contrastive loss relies on this
        torch.manual_seed(5)
        assert_same(masked_loss(plain, batch), first["loss"], tolerance=1e-6)
    assert stats(plain).packed_calls == 4 and stats(again).packed_calls == 1


def spelled_out(q, k, v, mask):
    return F.dropout((q @ k.mT / 3).masked_fill(~mask, -torch.inf).softmax(-1), 0.4) @ v


@pytest.mark.parametrize("attend", [functools.partial(F.scaled_dot_product_attention, dropout_p=0.4), spelled_out])
def test_dropout_has_the_padded_models_mean_and_spread(attend):
    eager = Encoder(attend=attend, head=lambda x, keep: F.dropout(x, 0.2), layers=1).requires_grad_(False)
    model, batch = compiled_copy(eager, strict=True), {name: x.repeat(2000, 1) for name, x in batches()[0].items()}
    got, want = (each(**batch)[batch["attention_mask"].bool()].view(2000, -1) for each in (model, eager))
    assert ((got.mean(0) - want.mean(0)).abs() < 6 * want.std(0) * (2 / 2000) ** 0.5).all()
    assert abs(got.std(0).mean() / want.std(0).mean() - 1) < 0.01 and stats(model).packed_calls == 1


def test_switching_between_train_and_eval():
    eager, batch = stock("bert", **ENCODER | dict(num_hidden_layers=1)), batches()[0]
    model, expected = compiled_copy(eager, strict=True), eager(**batch).pooler_output
    for _ in range(2):
        assert not torch.allclose(model.train()(**batch).pooler_output, expected, atol=1e-3)
        assert_same(model.eval()(**batch).pooler_output, expected)
    assert (stats(model).graphs, stats(model).packed_calls) == (2, 4)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0].cos() + gradient.mean()


def reversed_gradient(x, keep):
    return Reverse.apply(x)


def hooked(x, keep):
    x.register_hook(lambda gradient: 5 * gradient + 0.01)
    return x


def partly_without_gradient(x, keep):
    with torch.no_grad():
        scale, same = x.float().sin(), x.to(x.device)
    return x * scale + same + x.detach().cos() + x.data.tanh()


def test_detaches_are_kept():
    check_trains(Encoder(between=partly_without_gradient, head=pooled), plain_loss, share=0.5)


@pytest.mark.filterwarnings("ignore:.*pad-rows-read:ragged_compile.FallbackWarning")
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("between", [reversed_gradient, hooked])
def test_custom_backwards_and_hooks_that_reach_pad_rows_are_kept(between, fullgraph):
    if fullgraph and between is hooked and torch.__version__ < (2, 12):
        pytest.skip("Dynamo can't trace a hook there")
    eager, batch = Encoder(between=between, head=pooled), batches()[2]
    model = torch.compile(copy.deepcopy(eager), backend="ragged", fullgraph=fullgraph, options={"compiler": "eager"})
    padded = pytest.warns(ragged_compile.FallbackWarning, match="unsupported-graph|gradients")
    with padded if fullgraph else contextlib.nullcontext():
        assert bool(work_of(lambda: step(model, batch, plain_loss)).runs) is not fullgraph
    assert_same(*(list(step(each, batch, plain_loss).values()) for each in (model, eager)))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


@pytest.mark.filterwarnings("ignore:.*pad-rows-read:ragged_compile.FallbackWarning")
def test_a_custom_backward_has_a_second_derivative_and_still_packs():
    def penalty(model, batch):
        (gradient,) = torch.autograd.grad(plain_loss(model, batch), model.token.weight, create_graph=True)
        return gradient.square().sum()

    eager = Encoder(between=lambda x, keep: Square.apply(x), head=pooled).double()
    model, batch = compiled_copy(eager), batches()[0]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        got, want = (step(each, batch, penalty) for each in (model, eager))
    assert_same(got, want)
    assert stats(model).packed_calls == 1


def test_a_hook_sees_what_has_changed_since_the_forward():
    def between(x, keep):
        x.register_hook(lambda gradient: gradient * factors[0])
        return x

    def loss_then_a_change(model, batch):
        factors[0] = 1.0
        loss = plain_loss(model, batch)
        factors[0] = -3.0
        return loss

    factors = [1.0]
    check_trains(Encoder(between=between, head=pooled), loss_then_a_change, share=0.5)


def clamps_unseen(x, keep):
    x = x * 2
    with torch.no_grad():
        x.clamp_(-1, 1)
    return x


def adds_through_data(x, keep):
    average = torch.zeros(WIDTH)
    average.data.add_(x[:, 0].mean(0))
    return x - average


class WithQueue(Encoder):
    def __init__(self):
        super().__init__(head=pooled)
        self.queue = nn.Buffer(torch.randn(WIDTH, WIDTH))

    def forward(self, **batch):
        embedded = super().forward(**batch)
        scores = embedded @ self.queue.clone().detach()
        with torch.no_grad():
            self.queue[: len(embedded)] = embedded / 10
        return scores / 10


def test_a_buffer_that_is_read_and_then_overwritten():
    check_trains(WithQueue(), plain_loss, share=0.6, tolerance=1e-3)


def test_a_buffer_with_one_part_written_and_another_read():
    class Model(Encoder):
        def __init__(self):
            super().__init__(layers=1, head=pooled)
            self.moments = nn.Buffer(torch.ones(2, WIDTH))

        def forward(self, **batch):
            self.moments[0].mul_(0.9)
            return super().forward(**batch) / self.moments[1]

    check_trains(Model(), plain_loss, tolerance=1e-3)


def test_zeroed_rows_put_no_nan_into_a_gradient_and_padding_counts_as_frequency():
    class Model(Encoder):
        def __init__(self):
            super().__init__()
            self.gain, self.conv = nn.Parameter(torch.ones(WIDTH)), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
            self.token.scale_grad_by_freq = True

        def forward(self, input_ids, attention_mask):
            x = super().forward(input_ids % 5, attention_mask)
            return self.conv((x / x.norm(dim=-1, keepdim=True) * self.gain).mT).mT

    check_trains(Model(), masked_loss, share=0.55)


@pytest.mark.parametrize("between", [clamps_unseen, adds_through_data])
def test_a_write_that_autograd_doesnt_see_runs_padded(between):
    eager, batch = Encoder(between=between), batches()[0]
    with pytest.warns(ragged_compile.FallbackWarning, match=r"\[gradients\] aten.* out of autograd's sight"):
        assert_same(step(compiled_copy(eager), batch, masked_loss), step(eager, batch, masked_loss))


def test_a_soft_mask_gets_its_gradient_from_the_rows_that_it_hides():
    class Gated(Encoder):
        def forward(self, gate, **batch):
            return (super().forward(**batch) * gate[..., None]).sum()

    eager, batch = Gated(), batches()[0]
    gate = batch["attention_mask"].float().requires_grad_()
    model = compiled_copy(eager)
    assert_same(*(torch.autograd.grad(each(gate, **batch), gate) for each in (model, eager)))
    stats = ragged_compile.stats(model)
    assert (stats.packed_calls, stats.fallbacks) == (0, {"all-rows-needed": 1})


def test_a_shifted_loss_outside_reads_the_pad_row_before_each_sequence_and_still_packs():
    def smoothed(model, batch):
        logits = model(**batch).logits[:, :-1]
        return F.cross_entropy(logits.mT, labels_of(batch)[:, 1:], label_smoothing=0.1)

    check_trains(stock("llama", "AutoModelForCausalLM", **DECODER | dict(num_hidden_layers=1)), smoothed, "left")


def test_a_checkpoint_around_the_whole_model():
    def loss_of(model, batch):
        return checkpoint(model, *batch.values(), use_reentrant=False).square().mean()

    eager = Encoder(layers=1, head=pooled)
    model = compiled_copy(eager, strict=True)
    for batch in batches():
        assert_same(step(model, batch, loss_of), step(eager, batch, loss_of))
    assert stats(model).packed_calls >= 3 and not stats(model).fallbacks


def test_dropout_before_a_custom_backward_repeats_without_gradients():
    def between(x, keep):
        return F.dropout(Reverse.apply(F.dropout(x, 0.3)), 0.3)

    model, batch = compiled_copy(Encoder(between=between, head=pooled)), batches()[0]
    results = []
    for with_gradients in (False, True):
        torch.manual_seed(1)
        with torch.set_grad_enabled(with_gradients):
            results.append(model(**batch))
    assert_same(*results)
    assert ragged_compile.stats(model).packed_calls == 2 and not torch.equal(model(**batch), results[1])


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="Dynamo doesn't show a hook as one there")
def test_dropout_before_a_hook_draws_the_same_with_gradients_and_without():
    def between(x, keep):
        if (x := F.dropout(x, 0.1)).requires_grad:
            x.register_hook(torch.neg)
        return x

    model, batch, outputs = compiled_copy(Encoder(between=between, head=pooled)), batches()[0], []
    for gradients in False, True:
        torch.manual_seed(3)
        with torch.set_grad_enabled(gradients):
            outputs.append(model(**batch))
    assert_same(*outputs)
    assert stats(model).packed_calls == 2


def test_forward_mode_runs_padded():
    class Model(Encoder):
        def forward(self, x, keep):
            return pooled(self.layers[0](x, key_mask(keep)), keep)

    eager = Model(layers=1, attend=lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) @ v)
    model, keep = compiled_copy(eager), batches()[0]["attention_mask"].bool()
    with torch.no_grad(), forward_ad.dual_level(), pytest.warns(ragged_compile.FallbackWarning, match="forward-mode"):
        dual = forward_ad.make_dual(*torch.randn(2, 3, 13, WIDTH))
        assert_same(*(forward_ad.unpack_dual(each(dual, keep)) for each in (model, eager)))


@pytest.mark.parametrize("pools_inside", [True, False])
def test_a_second_derivative_is_eagers(pools_inside):
    def penalised(model, batch):
        loss = model(**batch).square().mean() if pools_inside else masked_loss(model, batch)
        return torch.autograd.grad(loss, model.token.weight, create_graph=True)[0].square().sum()

    eager, batch = Encoder(head=pooled) if pools_inside else Encoder(), batches()[0]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = step(eager, batch, penalised)
    with contextlib.nullcontext() if pools_inside else reading_pad_rows():
        assert_same(step(model := compiled_copy(eager), batch, penalised), want, tolerance=1e-6)
    assert stats(model).packed_calls == 1


@pytest.mark.filterwarnings("ignore::ragged_compile.FallbackWarning")
@pytest.mark.parametrize("why", ["finished", "refused"])
def test_dropout_repeats_in_a_checkpoint_that_runs_padded(why, monkeypatch):
    def step(reentrant):
        model = compiled_copy(Checkpointed(reentrant, 0.3))
        model.load_state_dict(weights)
        torch.manual_seed(0)
        with torch.enable_grad():
            model(**batches()[2]).square().mean().backward()
        assert bool(ragged_compile.stats(model).finished) == (why == "finished")
        return [weight.grad for weight in model.parameters()]

    weights = Checkpointed(None).state_dict()
    if why == "refused":
        monkeypatch.setattr("ragged_compile.passes.pipeline.analyse", None)
    assert_same(step(False), step(None))
