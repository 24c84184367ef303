"""The default checks of `make gpu-check`. They suit any NVIDIA card from the V100 on, and take only what it offers."""

import pytest
import torch

import ragged_compile
from ragged_compile.kernels.triton_support import triton_refusal
from tests.gpu.context import REHEARSAL
from tests.support import plans
from tests.support.checks import assert_same, compiled_copy, reading_pad_rows, run_both
from tests.support.models import DECODER, ENCODER, Encoder, batch_of, causal, keep_of, stock, with_holes

pytestmark = pytest.mark.thorough

TOLERANCE = 5e-2  # The models are in fp16.
ONE_LAYER = dict(num_hidden_layers=1, num_attention_heads=1)
KEEPS = keep_of([20, 9, 7]), keep_of([1, 31], side="left"), with_holes()
part = pytest.mark.part


@part("quick-kernels")
@pytest.mark.parametrize("name", ["hidden-keys"] if REHEARSAL else ["full", "causal", "hidden-keys", "window"])
@pytest.mark.parametrize("kernel", ["efficient", "flash", "triton"])
def test_a_kernel_and_its_backward(context, kernel, name):
    if kernel != "efficient" and context.gpu.capability < (8, 0):
        pytest.skip(f"{kernel} needs sm_80 or later")
    if kernel == "triton" and (why := triton_refusal(context.device)):
        pytest.skip(why)
    plans.check_kernel(kernel, plans.CASES[name], torch.float16, context.device, head_dim=64)
    plans.check_backward(kernel, plans.CASES[name], torch.float16, context.device, head_dim=64)


@part("quick-kernels")
def test_a_training_step(context):
    eager, batch = Encoder(mask=causal, heads=2).to(context.device), context.on_device(batch_of(KEEPS[0]))
    model, gradients = compiled_copy(eager, strict=True), []
    for each in (model, eager):
        with torch.enable_grad(), torch.autocast(context.device.type, torch.float16):
            loss = (each(**batch) * batch["attention_mask"][..., None]).square().sum() / 100
            gradients.append(torch.autograd.grad(loss, list(each.parameters())))
    assert_same(*gradients, tolerance=TOLERANCE)
    assert ragged_compile.stats(model).packed_calls == 1


@part("quick-models")
def test_a_classifier_on_changing_batches(context):
    eager = stock("bert", "AutoModelForSequenceClassification", **ENCODER | ONE_LAYER).to(context.device, torch.float16)
    model = compiled_copy(eager, compiler=context.compiler, token_buckets=[32, 64], strict=True)
    run_both(eager, model, [context.on_device(batch_of(keep)) for keep in KEEPS[::2]], None, TOLERANCE)
    stats = ragged_compile.stats(model)
    assert stats.packed_calls == 2 and stats.replays, stats


@part("quick-models")
def test_pad_rows_are_finished_after_later_replays(context):
    eager = Encoder(heads=1, layers=1).to(context.device, torch.float16)
    model, given = (
        compiled_copy(eager, token_buckets=[64], strict=True),
        [context.on_device(batch_of(x)) for x in KEEPS],
    )
    first, *_ = [model(**batch) for batch in given]
    with reading_pad_rows():
        total = first.float().mean(1)
    assert_same(total, eager(**given[0]).float().mean(1), tolerance=TOLERANCE)
    assert ragged_compile.stats(model).replays >= len(given)


@part("quick-models")
def test_generate(context):
    settings = DECODER | ONE_LAYER | dict(num_key_value_heads=1)
    eager = stock("llama", "AutoModelForCausalLM", **settings).to(context.device, torch.float16)
    model, batch = compiled_copy(eager, token_buckets=[32]), context.on_device(batch_of(KEEPS[1]))
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids) % 7]}  # Rounding then picks no other token.
    shown = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_same(*(each.generate(**batch, **forced, **shown).logits for each in (model, eager)), tolerance=TOLERANCE)
    assert ragged_compile.stats(model).packed_calls
