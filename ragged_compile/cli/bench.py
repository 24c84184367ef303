"""The `bench` subcommand. It times a model in up to four ways, which take turns so that noise affects them alike."""

import contextlib
import statistics
import time
from typing import Any

import torch

import ragged_compile
from ragged_compile import _compat
from ragged_compile.cli.workload import Batch, Workload, uncompiled_twin
from ragged_compile.core.remarks import first_line

EAGER, COMPILED, SORTED, OURS = "padded eager", "torch.compile", "eager, sorted by length", "ragged_compile"
_WORTH_HAVING = 1.15  # The verdict calls any smaller speed-up little to gain.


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


def measure(workload: Workload, texts: list[str], size: int, rounds: int, options: dict[str, Any], skip: bool) -> Any:
    """Times each contender for `rounds` rounds on batches of `size` texts, and returns the results as JSON data.

    `skip` leaves out plain torch.compile, which takes longest to start.
    """
    model, device, batches = workload.model, workload.loading.device, workload.batches(texts, size)
    ours = ragged_compile.compile(uncompiled_twin(model), **options)
    model = uncompiled_twin(model)
    contenders = {EAGER: (model, batches)}
    if not skip:
        contenders[COMPILED] = torch.compile(uncompiled_twin(model), dynamic=True), batches
        # Start Dynamo and Inductor here, or whichever contender compiled first would pay for that.
        with contextlib.suppress(Exception):
            torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    if workload.tokenize:
        contenders[SORTED] = model, workload.batches(workload.by_length(texts), size)
    contenders[OURS] = ours, batches

    first, failures = {}, {}
    for name in _compat.progress(list(contenders), "compiling"):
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
    times: dict[str, list[float]] = {name: [] for name in contenders}
    turns = [name for turn in range(rounds) for name in list(contenders)[:: -1 if turn % 2 else 1]]
    for name in _compat.progress(turns, "timing"):
        times[name].append(_seconds(*contenders[name], device))

    speed_ups = {
        name: statistics.median(a / b for a, b in zip(times[EAGER], own, strict=True)) for name, own in times.items()
    }
    stats = ragged_compile.stats(ours)
    return {
        "device": str(device),
        "batches": len(batches),
        "rounds": rounds,
        "real_token_share": stats.packed_tokens / stats.padded_tokens if stats.padded_tokens else None,
        "contenders": {
            name: {"speed_up": speed_ups[name], "seconds": statistics.median(own), "first_call_seconds": first[name]}
            for name, own in times.items()
        },
        "failures": failures,
        "verdict": _verdict(speed_ups, stats),
    }


def render(result: Any) -> str:
    """Formats the results of `measure` as a table, followed by the verdict."""
    lines = [f"{'':26}{'speed-up':>9}{'seconds':>9}{'first call':>12}"]
    for name, row in result["contenders"].items():
        lines.append(f"{name:26}{row['speed_up']:8.2f}x{row['seconds']:9.2f}{row['first_call_seconds']:10.1f} s")
    lines += [f"{name:26}failed: {why}" for name, why in result["failures"].items()]
    return "\n".join([*lines, "", result["verdict"]])
