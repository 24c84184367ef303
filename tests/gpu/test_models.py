"""Caches, recurrences and backward, against eager or a plain definition."""

import itertools

import torch

import ragged_compile
from tests.gpu.context import Context
from tests.support import plans, recurrence
from tests.support.checks import assert_same, compiled_copy
from tests.support.models import DECODER, HYBRID, Encoder, batch_of, causal, keep_of, stock

TOLERANCE = 5e-2  # half-precision models
PREFILLS = {
    "dynamic cache": ("llama", DECODER, {"prefill_chunk_size": 24}),
    "static cache": ("llama", DECODER, {"prefill_chunk_size": 24, "cache_implementation": "static"}),
    "sliding cache": ("mistral", DECODER | {"sliding_window": 16}, {"prefill_chunk_size": 24}),
    "Gated DeltaNet": ("qwen3_next", HYBRID, {"prefill_chunk_size": 48}),
}


def _generate(context: Context, model_type: str, config: dict[str, object], settings: dict[str, object]) -> None:
    eager = stock(model_type, "AutoModelForCausalLM", **config).to(context.device, torch.float16)
    model = compiled_copy(eager, compiler=context.compiler, token_buckets=[32, 128])
    batch = context.on_device(batch_of(keep_of([70, 3, 20], side="left")))
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids) % 7]}  # so that rounding picks no other token
    shown = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    shown["disable_compile"] = context.rehearsal  # on a GPU, `generate` also compiles for a static cache
    got, want = (each.generate(**batch, **settings, **forced, **shown).logits for each in (model, eager))
    assert_same(got, want, tolerance=TOLERANCE)
    stats = ragged_compile.stats(model)
    assert stats.replays and stats.packed_tokens < 0.6 * stats.padded_tokens, stats


def caches(context: Context) -> None:
    for name in ["static cache"] if context.rehearsal else PREFILLS:
        context.check(f"chunked prefill and decoding, {name}", _generate, context, *PREFILLS[name])


def recurrent_state(context: Context) -> None:
    """In bf16 this runs flash-linear-attention's kernels, if they are installed."""
    for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, TOLERANCE)):
        mixed, decodes = (recurrence.Server(dtype=dtype, device=context.device, max_segments=n) for n in (None, 4))
        context.check(f"mixed batches, {dtype}", recurrence.check_mixed_batches, mixed, tolerance)
        captured = recurrence.check_captured_decodes, decodes, context.capture_as_user, tolerance
        context.check(f"captured decodes, {dtype}", *captured)


def _trains(context: Context, kernel: str) -> None:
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


def backward(context: Context) -> None:
    for kernel, dtype in itertools.product(("triton", "flash"), (torch.float16, torch.bfloat16)):
        for name in (
            ["hidden-keys"] if context.rehearsal else plans.CASES if kernel == "triton" else plans.SEGMENT_CASES
        ):
            check = plans.check_backward, kernel, plans.CASES[name], dtype, context.device
            context.check(f"{kernel}, {dtype}, {name}", *check, head_dim=72)
    case = plans.CASES["hidden-keys-causal"]
    scores = case.score_changes() | {"dropout": 0.3, "seed": torch.tensor([1, 2]), "sinks": torch.randn(4)}
    context.check(
        "bias, soft cap, sinks and dropout", plans.check_backward, "triton", case, torch.float32, context.device, scores
    )
    for kernel in ["auto"] if context.rehearsal else ["auto", "triton"]:
        context.check(f"a training step, {kernel}", _trains, context, kernel)
