"""The GPU benchmark, in bf16. Contenders are interleaved, and each is compared with eager before it is timed."""

import copy
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ragged_compile
from benchmarks.gpu import workloads
from benchmarks.hand_packed import HandPacked
from benchmarks.timing import interleave, ratio
from gpu_check.device_lock import take_the_device
from ragged_compile import _compat
from ragged_compile.ops import attention
from tests.gpu.context import Context
from tests.support import plans

PADDED = "eager", "torch.compile", "torch.compile with graphs"
HAND_PACKED = "hand-packed with graphs"


class HandPackedGraphs:
    """BERT on varlen flash attention, with one whole-model graph for each token count, rounded up to 64."""

    def __init__(self, context: Context, bert: Any) -> None:
        self._context, self._model, self._graphs = context, HandPacked(bert), {}

    def _capture(self, tokens: Tensor, offsets: Tensor, width: int) -> tuple[Any, ...]:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return _compat.varlen_flash_attention((q, k, v), (offsets, offsets), (width, width), q.shape[2] ** -0.5)[0]

        def forward() -> Tensor:
            return self._model.encode(*tokens, attend)

        forward()
        return tokens, offsets, *self._context.capture_as_user(forward)

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = attention_mask.nonzero(as_tuple=True)
        tokens = F.pad(
            torch.stack([input_ids[rows, columns], token_type_ids[rows, columns], columns]),
            (0, -len(rows) % 64),
        )
        offsets = F.pad(attention_mask.sum(1).cumsum(0), (1, 0)).int()
        key = tokens.shape, input_ids.shape
        if key not in self._graphs:
            self._graphs[key] = self._capture(tokens.clone(), offsets.clone(), input_ids.shape[1])
        static_tokens, static_offsets, replay, packed = self._graphs[key]
        static_tokens.copy_(tokens)
        static_offsets.copy_(offsets)
        replay()
        hidden = packed.new_zeros(*input_ids.shape, packed.shape[1])
        hidden[rows, columns] = packed[: len(rows)]
        return hidden, self._model.bert.pooler(hidden)


def contenders_for(context: Context, name: str, eager: Any) -> dict[str, Any]:
    def padded(mode: str | None) -> Any:
        settings = {"backend": "eager"} if context.rehearsal else {"mode": mode}
        return torch.compile(copy.deepcopy(eager), dynamic=True, **settings)

    def packed(**options: Any) -> Any:
        return ragged_compile.compile(copy.deepcopy(eager), compiler=context.compiler, **options)

    return dict(zip(PADDED, (eager, padded(None), padded("reduce-overhead")), strict=True)) | {
        "packed": packed(),
        "packed, piecewise": packed(cudagraphs="piecewise"),
        **({HAND_PACKED: HandPackedGraphs(context, eager)} if workloads.MODELS[name][0] == "bert" else {}),
    }


def _timer(context: Context, work: list[Callable[[], Any]]) -> Callable[[], None]:
    def run() -> None:
        for call in work:
            torch.compiler.cudagraph_mark_step_begin()
            call()
        context.synchronize()

    return run


def model_speed(context: Context, name: str, contenders: dict[str, Any], rows: int) -> str:
    width, count, rounds = (16, 1, 1) if context.rehearsal else (208, 4, 9)
    batches = [context.on_device(workloads.batch(name, rows, width, seed)) for seed in range(count)]
    real = next(tensor for key, tensor in batches[0].items() if key.endswith("attention_mask")).bool()
    expected = contenders["eager"](**batches[0])[0][real].float()
    runs = {}
    for label, model in contenders.items():
        error = (model(**batches[0])[0][real].float() - expected).norm() / expected.norm()
        assert error < 0.05, f"{label} is off by {error:.1%}"
        if label.startswith("packed"):
            assert ragged_compile.stats(model).replays, ragged_compile.stats(model)
        runs[label] = _timer(context, [functools.partial(model, **batch) for batch in batches])
    interleave(runs, 1 if context.rehearsal else 3)  # torch.compile captures on its third call
    take_the_device()
    times = interleave(runs, rounds)

    milliseconds = {label: 1000 * statistics.median(each) / count for label, each in times.items()}
    best = min(times.keys() & PADDED, key=milliseconds.__getitem__)
    lines = [f"{label}: {time:.2f} ms, {ratio(times, best, label):.2f}x" for label, time in milliseconds.items()]
    if HAND_PACKED in times:
        lines.append(f"packed takes {ratio(times, 'packed', HAND_PACKED):.2f} of the hand-packed time")
    return "\n".join([*lines, f"speed-ups are over {best}"])


def kernel_speed(context: Context, head_dim: int, causal: bool, width: int) -> str:
    rows, heads, repeats = (2, 1, 1) if context.rehearsal else (32, 16, 20)
    case = plans.padding(workloads.lengths(rows, width, 0), causal)
    arguments = (
        *case.operands(heads, heads, head_dim, torch.bfloat16, context.device),
        *case.plan(context.device),
        0.1,
    )
    out = torch.empty_like(arguments[0])
    flash, triton = (attention.run(*arguments, kernel)[0] for kernel in ("flash", "triton"))
    torch.testing.assert_close(triton, flash, atol=5e-2, rtol=5e-2)
    runs = {kernel: functools.partial(attention.run_into, *arguments, kernel, out) for kernel in ("flash", "triton")}
    interleave(runs, 1)
    take_the_device()
    times: dict[str, list[float]] = {kernel: [] for kernel in runs}
    for _ in range(1 if context.rehearsal else 9):
        for kernel, run in runs.items():
            times[kernel].append(context.gpu.seconds(run, repeats))  # between CUDA events
    microseconds = 1e6 * statistics.median(times["triton"])
    return f"Triton takes {microseconds:.0f} us, and runs at {ratio(times, 'flash', 'triton'):.2f}x of varlen flash"
