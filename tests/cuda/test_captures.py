"""Captures, with torch's real allocator, generator and `CUDAGraph`."""

import gc
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import ragged_compile
from ragged_compile import FallbackWarning
from tests.cuda.support import batch, call, on_gpu
from tests.null_gpu import device
from tests.support.models import Encoder

D = device.DEVICE
OTHERS_WORK = {
    "synchronize": torch.cuda.synchronize,
    "accelerator.synchronize": torch.accelerator.synchronize,
    "empty_cache": torch.cuda.empty_cache,
    "random numbers": lambda: torch.randn(4, device=D),
    "a new block, and a read": lambda: torch.empty(1 << 25, device=D)[0].item(),
    "pinned memory": lambda: torch.ones(1 << 20).pin_memory().to(D, non_blocking=True),
}


@pytest.mark.parametrize("name", OTHERS_WORK)
def test_a_capture_breaks_no_other_thread(gpu, name):
    with ThreadPoolExecutor(1) as pool:
        started = []

        def work():
            if gpu.is_capturing():
                started.append(pool.submit(OTHERS_WORK[name]))
                wait(started, timeout=0.5)  # it may be held until the capture ends
            return [torch.ones(3, device=D)]

        replay, _ = gpu.capture(work)
        started[0].result()
    with device.traced() as trace:
        replay()
    assert len(trace.captured) == 1


def test_a_failed_capture_leaves_all_else_working(gpu):
    with pytest.raises(RuntimeError):
        gpu.capture(lambda: [torch.ones(3, device=D).sum().item()])
    assert device.take_faults() == ["cudaStreamSynchronize during a capture"]
    gc.collect()
    for work in OTHERS_WORK.values():
        work()
    gpu.capture(lambda: [torch.ones(3, device=D)])


def test_captures_under_inference_mode_and_outside_it(gpu):
    model = on_gpu(Encoder(layers=1), torch.float16)
    with torch.inference_mode():
        call(gpu, model, batch([9, 3]))
    assert call(gpu, model, batch([40, 3])).replays
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.randn(3, device=D)


def test_a_call_inside_a_users_capture_runs_padded_and_says_so(gpu):
    model, given = on_gpu(Encoder(layers=1), torch.float16, strict=False), batch([9, 3])
    call(gpu, model, given)
    with pytest.warns(FallbackWarning, match="captured"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(**given)
    with device.traced() as trace:
        graph.replay()
    assert trace.captured and call(gpu, model, given).replays
    assert ragged_compile.stats(model).fallbacks == {"captured": 1}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "piecewise"])
def test_rising_buckets_hold_no_more_memory_than_falling_ones(gpu, mode):
    def held_after(sizes):
        torch._dynamo.reset()
        gc.collect()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        model = on_gpu(Encoder(width=1024, heads=16), torch.bfloat16, cudagraphs=mode)
        for size in sizes:
            assert call(gpu, model, batch([size // 32] * 32, 520)).replays
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() - before

    sizes = [step << shift for shift in range(8, 12) for step in (5, 6, 7, 8)]
    falling, rising = held_after(sizes[::-1]), held_after(sizes)
    print(f"{mode}: {falling >> 20} MiB falling, {rising >> 20} MiB rising")
    assert rising <= 1.2 * falling
