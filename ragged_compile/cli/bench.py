"""The `bench` subcommand. It times a model in up to four ways, which take turns so that noise affects them alike."""

import contextlib
import math
import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

import ragged_compile
from ragged_compile import _compat
from ragged_compile.cli.workload import Batch, Workload, uncompiled_twin
from ragged_compile.core.remarks import first_line

EAGER, COMPILED, SORTED, OURS = "padded eager", "torch.compile", "eager, sorted by length", "ragged_compile"
_WORTH_HAVING = 1.15  # The verdict calls any smaller speed-up little to gain.
_ROUND_SECONDS, _MOST_ROUNDS = 5.0, 3  # By default, eager's share of a round takes about this long at most.
_MOST_WEIGHTS = 120  # Plain torch.compile takes about half a minute for a model with this many weight tensors.


class Plan(NamedTuple):
    """How much to time. With no `rounds`, the rounds and the batches are cut so that it ends within about a minute."""

    rounds: int | None
    with_torch_compile: bool | None  # With None, only a model that is shallow enough to compile quickly gets it.


def _seconds(model: Any, batches: list[Batch], device: torch.device) -> float:
    start = time.perf_counter()
    for batch in batches:
        # Some models add to a dict that they are given, so each call gets a copy.
        model(*_compat.tree_map_only(dict, dict, batch.args), **batch.kwargs)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def _verdict(speed_ups: dict[str, float], stats: Any) -> str:
    """Returns a sentence that says whether packing is worth having for this workload."""
    ours = speed_ups[OURS]
    rival = max((name for name in speed_ups if name != OURS), key=speed_ups.__getitem__)
    if not stats.packed_calls:
        reasons = ", ".join(stats.fallbacks)
        return f"There is little to gain: nothing was packed ({reasons}). `ragged-compile explain` says why."
    padding = 1 - stats.packed_tokens / stats.padded_tokens
    if ours < _WORTH_HAVING:
        return f"There is little to gain: {ours:.2f}x, with {padding:.0%} of these tokens skipped as padding."
    if ours < _WORTH_HAVING * speed_ups[rival]:
        return f"{ours:.2f}x padded eager, but little to gain over {rival}, at {speed_ups[rival]:.2f}x."
    return f"{ours:.2f}x padded eager, and {ours / speed_ups[rival]:.2f}x the best other way ({rival})."


def _break_even(first: Mapping[str, float], per_batch: Mapping[str, float]) -> dict[str, float] | None:
    """Returns how long a job must be to win back our first call, in batches and in eager's seconds, if it ever does."""
    if (gain := per_batch[EAGER] - per_batch[OURS]) <= 0:
        return None
    batches = 1 + math.ceil(max(0.0, first[OURS] - first[EAGER]) / gain)
    return {"batches": batches, "seconds": batches * per_batch[EAGER]}


def measure(workload: Workload, texts: list[str], size: int, options: dict[str, Any], plan: Plan) -> Any:
    """Times each contender on batches of `size` texts, and returns the results as JSON data."""
    model, device, batches = workload.model, workload.loading.device, workload.batches(texts, size)
    ours = ragged_compile.compile(uncompiled_twin(model), **options | {"cache": False})
    model = uncompiled_twin(model)
    first = {EAGER: _seconds(model, batches[:1], device)}
    if plan.rounds is None:  # A slow model is timed on fewer batches. Sorting needs two, to differ from eager.
        batches = batches[: max(2, int(_ROUND_SECONDS / first[EAGER]))]
        texts = texts[: size * len(batches)]
    contenders = {EAGER: (model, batches)}
    is_shallow = not isinstance(model, nn.Module) or len(list(model.parameters())) <= _MOST_WEIGHTS
    if is_shallow if plan.with_torch_compile is None else plan.with_torch_compile:
        contenders[COMPILED] = torch.compile(uncompiled_twin(model), dynamic=True), batches
        # Start Dynamo and Inductor here, or whichever contender compiled first would pay for that.
        with contextlib.suppress(Exception):
            torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    if workload.tokenize:
        contenders[SORTED] = model, workload.batches(workload.by_length(texts), size)
    contenders[OURS] = ours, batches

    failures = {}
    for name in _compat.progress(list(contenders)[1:], "compiling"):
        runner, inputs = contenders[name]
        try:
            first[name] = _seconds(runner, inputs[:1], device)
            # A short last batch may compile again, which mustn't happen in a timed round.
            _seconds(runner, inputs[1:][-1:] if name in (COMPILED, OURS) else [], device)
        except Exception as error:
            if name != COMPILED:
                raise
            failures[name] = first_line(error)
            del contenders[name]
    rounds = plan.rounds or max(1, min(_MOST_ROUNDS, int(_MOST_ROUNDS * _ROUND_SECONDS / len(batches) / first[EAGER])))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    turns = [name for turn in range(rounds) for name in list(contenders)[:: -1 if turn % 2 else 1]]
    for name in _compat.progress(turns, "timing"):
        times[name].append(_seconds(*contenders[name], device))

    speed_ups = {
        name: statistics.median(a / b for a, b in zip(times[EAGER], own, strict=True)) for name, own in times.items()
    }
    stats, seconds = ragged_compile.stats(ours), {name: statistics.median(own) for name, own in times.items()}
    return {
        "device": str(device),
        "batches": len(batches),
        "rounds": rounds,
        "real_token_share": stats.packed_tokens / stats.padded_tokens if stats.padded_tokens else None,
        "contenders": {
            name: {"speed_up": speed_ups[name], "seconds": own, "first_call_seconds": first[name]}
            for name, own in seconds.items()
        },
        "failures": failures,
        "break_even": _break_even(first, {name: own / len(batches) for name, own in seconds.items()}),
        "verdict": _verdict(speed_ups, stats),
    }


def render(result: Any) -> str:
    """Formats the results of `measure` as a table, followed by the verdict."""
    lines = [f"{'':26}{'speed-up':>9}{'seconds':>9}{'first call':>12}"]
    for name, row in result["contenders"].items():
        lines.append(f"{name:26}{row['speed_up']:8.2f}x{row['seconds']:9.2f}{row['first_call_seconds']:10.1f} s")
    lines += [f"{name:26}failed: {why}" for name, why in result["failures"].items()]
    sentence = "It never breaks even."
    if even := result["break_even"]:
        job = f"batch {even['batches']}, or {even['seconds']:.1f} s of eager's work"
        sentence = f"A first run breaks even after {job}. Later runs find its graphs cached."
    return "\n".join([*lines, "", sentence, result["verdict"]])
