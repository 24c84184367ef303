"""Decode steps on torch's real CUDA graphs, with the split-key kernel as the real JIT compiles it."""

import torch
from triton.runtime.jit import JITFunction

import ragged_compile
from tests.cuda.support import on_gpu
from tests.null_gpu import device, generation
from tests.support.models import DECODER, keep_of, stock
from tests.support.triton_build import spilled_bytes


def test_a_step_is_one_replay_and_each_bucket_is_captured_once(monkeypatch):
    kernels, run = [], JITFunction.run
    monkeypatch.setattr(JITFunction, "run", lambda *x, **rest: kernels.append(run(*x, **rest)) or kernels[-1])
    eager = stock("llama", "AutoModelForCausalLM", **DECODER | dict(head_dim=64, eos_token_id=2, pad_token_id=0))
    model, counts = on_gpu(eager, torch.bfloat16, token_buckets=[64]), []
    for lengths in [9, 3, 5, 7], [2, 11, 4, 6]:
        counts.append([])
        generation.generate(
            model, keep_of(lengths, side="left"), 5, lambda: counts[-1].append(ragged_compile.stats(model)),
            live=lambda step: torch.arange(4) >= step - 1,
        )  # fmt: skip
    first, last = counts[1][1], counts[1][-1]
    assert (last.replays - first.replays, last.packed_tokens - first.packed_tokens) == (4, 4 + 3 + 2 + 1)
    assert last.captures == counts[0][-1].captures == counts[0][1].captures + 3 and not last.fallbacks
    splits = {kernel.hash: kernel for kernel in kernels if kernel.name == "attend_splits"}.values()
    assert splits and not device.take_faults()
    for kernel in splits:
        assert not spilled_bytes(kernel) and "mma" in kernel.asm["ptx"]
        assert "cp.async" in kernel.asm["ptx"] or "ld.global.v4" in kernel.asm["ptx"]
