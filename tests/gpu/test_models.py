"""Caches, recurrences and backward, against eager or a plain definition."""

import itertools

import pytest
import torch

import ragged_compile
from tests.gpu.context import REHEARSAL
from tests.support import paged, plans, recurrence
from tests.support.checks import assert_same, compiled_copy
from tests.support.models import DECODER, HYBRID, Encoder, batch_of, causal, keep_of, stock

pytestmark = pytest.mark.thorough

TOLERANCE = 5e-2  # half-precision models
PREFILLS = {
    "dynamic cache": ("llama", DECODER, {"prefill_chunk_size": 24}),
    "static cache": ("llama", DECODER, {"prefill_chunk_size": 24, "cache_implementation": "static"}),
    "sliding cache": ("mistral", DECODER | {"sliding_window": 16}, {"prefill_chunk_size": 24}),
    "Gated DeltaNet": ("qwen3_next", HYBRID, {"prefill_chunk_size": 48}),
}


ENDS = [4, 1, 3]  # new tokens
part, cases = pytest.mark.part, pytest.mark.parametrize


@part("caches")
@cases("name", ["static cache"] if REHEARSAL else PREFILLS)
def test_chunked_prefill_and_decoding(context, name):
    model_type, config, settings = PREFILLS[name]
    eager = stock(model_type, "AutoModelForCausalLM", **config).to(context.device, torch.float16)
    model = compiled_copy(eager, compiler=context.compiler, token_buckets=[32, 128])
    batch = context.on_device(batch_of(keep_of([70, 3, 20], side="left")))
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids) % 7]}  # so that rounding picks no other token
    shown = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    shown["disable_compile"] = REHEARSAL  # on a GPU, `generate` also compiles for a static cache
    got, want = (each.generate(**batch, **settings, **forced, **shown).logits for each in (model, eager))
    assert_same(got, want, tolerance=TOLERANCE)
    stats = ragged_compile.stats(model)
    assert stats.replays and stats.packed_tokens < 0.6 * stats.padded_tokens, stats


@part("caches")
def test_decode_graphs_drop_finished_sequences(context):
    def ends(ids, scores, **unused):
        return ids.shape[1] - 20 >= torch.tensor(ENDS, device=ids.device)

    config = PREFILLS["static cache"][1] | dict(num_hidden_layers=1, eos_token_id=2, pad_token_id=0)
    eager = stock("llama", "AutoModelForCausalLM", **config).to(context.device)
    model = compiled_copy(eager, compiler=context.compiler, token_buckets=[32], pad_rows="zero")
    batch = context.on_device(batch_of(keep_of([20, 3, 7], side="left")))
    settings = dict(max_new_tokens=4, stopping_criteria=[ends], output_logits=True, return_dict_in_generate=True)
    settings["prefix_allowed_tokens_fn"] = lambda row, ids: [5 + len(ids) % 7]
    got, want = (torch.stack(each.generate(**batch, **settings).logits, 1).cpu() for each in (model, eager))
    assert_same(got, want, keep_of(ENDS).bool(), tolerance=TOLERANCE, zeroed=True)
    assert not got[1, 3].any() and ragged_compile.stats(model).replays >= 3


@part("caches")
@cases("sight", paged.SIGHTS[2:3] if REHEARSAL else paged.SIGHTS, ids=str)
def test_paged_attention(context, sight):
    paged.assert_attends(sight, torch.bfloat16, device=context.device)


# In bf16 these run flash-linear-attention's kernels, if they are installed.
RECURRENT = cases("dtype, tolerance", [(torch.float32, 1e-3), (torch.bfloat16, TOLERANCE)], ids=str)


@part("recurrent-state")
@RECURRENT
def test_mixed_batches(context, dtype, tolerance):
    recurrence.check_mixed_batches(recurrence.Server(dtype=dtype, device=context.device), tolerance)


@part("recurrent-state")
@RECURRENT
def test_captured_decodes(context, dtype, tolerance):
    server = recurrence.Server(dtype=dtype, device=context.device, max_segments=4)
    recurrence.check_captured_decodes(server, context.capture_as_user, tolerance)


@part("backward")
@cases("kernel", ["auto"] if REHEARSAL else ["auto", "triton"])
def test_a_training_step(context, kernel):
    eager, gradients = Encoder(mask=causal, heads=2).to(context.device), []
    batch = context.on_device(batch_of(keep_of([40, 3, 17])))
    model = compiled_copy(eager, compiler=context.compiler, kernel=kernel, strict=True)
    for each in (model, eager):
        with torch.enable_grad():
            with torch.autocast(context.device.type, torch.float16):
                loss = (each(**batch) * batch["attention_mask"][..., None]).square().sum() / 100
            gradients.append(torch.autograd.grad(loss, list(each.parameters())))
    assert_same(*gradients, tolerance=TOLERANCE)
    assert ragged_compile.stats(model).packed_calls == 1


LAYOUTS = [*itertools.product(["triton"], plans.CASES), *itertools.product(["flash"], plans.SEGMENT_CASES)]


@part("backward")
@cases("dtype", [torch.float16, torch.bfloat16], ids=str)
@cases("kernel, name", [case for case in LAYOUTS if case[1] == "hidden-keys" or not REHEARSAL])
def test_a_kernels_backward(context, kernel, name, dtype):
    plans.check_backward(kernel, plans.CASES[name], dtype, context.device, head_dim=72)


@part("backward")
def test_the_backward_of_bias_soft_cap_sinks_and_dropout(context):
    case = plans.CASES["hidden-keys-causal"]
    scores = case.score_changes() | {"dropout": 0.3, "seed": plans.seeds(), "sinks": torch.randn(4)}
    plans.check_backward("triton", case, torch.float32, context.device, scores)
