"""What must hold on every card. `make test-cuda` runs this file as sm_75, sm_86 and sm_90."""

import contextlib
import gc
import os
import subprocess
import sys

import pytest
import torch

import ragged_compile
from ragged_compile import FallbackWarning
from ragged_compile.core import running
from tests.cuda.support import batch, call, on_gpu, warm_call
from tests.null_gpu import device, generation
from tests.support.models import DECODER, ENCODER, Encoder, keep_of, stock

D, ONE_LAYER = device.DEVICE, dict(num_hidden_layers=1)
LENGTHS = [208, *range(20, 113, 3)]


def test_a_warm_bert_call_launches_no_more_than_eager(gpu):
    eager, given = stock("bert", **ENCODER | dict(num_hidden_layers=2)).to(D, torch.float16), batch(LENGTHS)
    theirs, model = call(gpu, eager, given), on_gpu(eager, torch.float16, compiler="auto")
    ours = warm_call(gpu, model, given)
    print(f"launches: eager {len(theirs.launches)}, ours {len(ours.launches)} and {len(ours.replays)} replays")
    assert len(ours.launches) + len(ours.replays) <= len(theirs.launches) and len(ours.syncs) == 1
    assert ragged_compile.stats(model).packed_calls == 2


def test_a_decode_step_launches_no_more_than_eager(gpu):
    def launches_of_a_step(model):
        traces, stack = [], contextlib.ExitStack()

        def on_step():
            stack.close()
            traces.append(stack.enter_context(device.traced()))

        with stack:
            generation.generate(model, keep_of([9, 3, 5, 7], side="left"), 4, on_step)
        return len(traces[-2].launches) + len(traces[-2].replays)

    settings = DECODER | dict(head_dim=64, eos_token_id=2, pad_token_id=0)
    eager = stock("llama", "AutoModelForCausalLM", **settings).to(D, torch.float16)
    model = on_gpu(eager, torch.float16, token_buckets=[64])
    theirs, ours = launches_of_a_step(eager), launches_of_a_step(model)
    print(f"launches of a decode step: eager {theirs}, ours {ours}")
    assert ours <= theirs and ragged_compile.stats(model).packed_calls == 4


def test_a_training_step_runs_a_fused_backward(gpu):
    model = on_gpu(Encoder(head=lambda x, keep: x[:, 0], heads=2, layers=3), torch.float16, kernel="efficient")
    with torch.enable_grad(), device.Values(), device.traced() as trace:
        model(**batch([40, 3, 17])).sum().backward()
    assert sum("fmha_cutlassB" in event for event in trace) >= 3


def test_a_bias_packs_or_says_that_the_card_has_no_kernel_for_it(gpu):
    model = on_gpu(stock("mpnet", **ENCODER | ONE_LAYER), torch.float16, strict=False)
    if gpu.capability < (8, 0):
        with pytest.warns(FallbackWarning, match="no-kernel"):
            call(gpu, model, batch([9, 3]))
    call(gpu, model, batch([9, 3]))
    assert ragged_compile.stats(model).packed_calls == (gpu.capability >= (8, 0))


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_a_callers_pooling_adds_at_most_one_wait(gpu, pooling):
    model, given = on_gpu(Encoder(layers=1), torch.float16), batch([9, 3])
    warm_call(gpu, model, given)
    with device.Values(), device.traced() as trace:
        hidden, keep = model(**given), given["attention_mask"][..., None]
        _ = (hidden * keep).sum(1) / keep.sum(1) if pooling == "mean" else hidden[:, 0] * 2
    assert len(trace.syncs) == 1 + (pooling == "mean") and not ragged_compile.stats(model).fallbacks


def test_a_classifiers_narrow_last_layer_is_in_the_graph(gpu):
    gpu.narrows = True
    model = on_gpu(stock("bert", "AutoModelForSequenceClassification", **ENCODER | ONE_LAYER), torch.float16)
    trace = warm_call(gpu, model, batch(LENGTHS))
    assert len(trace.syncs) == 1 and len(trace.replays) == (1 if gpu.capability >= (8, 0) else 3)
    report = ragged_compile.stats(model)
    assert 1 - report.saved_work < 0.6 * sum(LENGTHS) / (len(LENGTHS) * LENGTHS[0])


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_int8_packs_down_to_the_smallest_bucket(gpu, compiler):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = stock("bert", "AutoModelForSequenceClassification", **ENCODER | ONE_LAYER).to(D, torch.float16)
    with device.Values():
        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    ragged_compile.compile(model, compiler=compiler, strict=True)
    assert warm_call(gpu, model, batch([9, 3])).replays and ragged_compile.stats(model).packed_calls == 2


@pytest.mark.parametrize("form", ["batched_mm", "auto"])
def test_a_warm_up_of_experts_takes_little_more_than_its_largest_bucket(gpu, form):
    sizes = dict(hidden_size=512, intermediate_size=1024, num_local_experts=8, num_experts_per_tok=2, head_dim=64)

    def peak_of(given, form, mode):
        torch._dynamo.reset()
        model = stock("mixtral", **DECODER | ONE_LAYER | sizes | dict(use_cache=False))
        model.config._experts_implementation = form
        model = on_gpu(model, torch.float16, token_buckets=[64, 1024], strict=False)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with mode:
            call(gpu, model, given)
        return torch.cuda.max_memory_allocated() - before

    if gpu.capability < (8, 0):
        pytest.skip("the experts' loop reads their sizes, which the null GPU doesn't compute")
    own = peak_of(batch([512, 500]), "grouped_mm", torch.no_grad())
    warm_up = peak_of(batch([9, 3]), form, running.warming_up())
    print(f"{form}: {warm_up / 2**20:.0f} MiB in a warm-up, and {own / 2**20:.0f} MiB for the largest bucket")
    assert own / 2 <= warm_up <= 1.5 * own


class Choosy(Encoder):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask) * (2 if input_ids.numel() <= 64 else 3)


def test_a_warm_up_leaves_out_the_buckets_that_guards_rule_out(gpu):
    model = on_gpu(Choosy(layers=1), torch.float16, token_buckets=[64, 512, 4096], cudagraphs="piecewise")
    with running.warming_up():
        call(gpu, model, batch([9, 3]))
    assert ragged_compile.stats(model).captures == 2 * 2  # There are two pieces, in each of the first two buckets.


def test_running_out_of_memory_in_a_capture_steps_down(gpu, monkeypatch):
    def full(*unused):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = on_gpu(Encoder(layers=1), torch.float16, strict=False)
    monkeypatch.setattr(gpu, "capture", full)
    with pytest.warns(FallbackWarning, match="no-cuda-graph.*out of memory"):
        call(gpu, model, batch([9, 3]))
    assert ragged_compile.stats(model).packed_calls == 1


def test_the_asynchronous_allocator_has_no_pool_to_measure():
    script = (
        "import torch; from ragged_compile.kernels import cuda; print(cuda.of(torch.device('cuda', 0)).pool_bytes())"
    )
    settings = os.environ | {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert subprocess.check_output([sys.executable, "-c", script], env=settings, text=True).strip() == "0"
