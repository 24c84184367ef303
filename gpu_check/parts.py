"""The parts, correctness first. Each is sized to finish within the time limit on its own."""

import functools
from collections.abc import Callable

from gpu_check import correctness, models, speed, workloads
from gpu_check.context import Context

PARTS: dict[str, Callable[[Context], None]] = {
    "kernels": correctness.kernels,
    "score-changes": correctness.score_changes,
    "graphs": correctness.graphs,
    "safety": correctness.safety,
    "attention-state": correctness.attention_state,
    "caches": models.caches,
    "recurrent-state": models.recurrent_state,
    "backward": models.backward,
    "flashinfer": correctness.flashinfer,
    "flashinfer-fa3": correctness.flashinfer_fa3,
    "speed-kernels": speed.kernel_speed,
    # One row is a compile of its own for every contender, so it is a part of its own.
    **{
        f"speed-{name}{suffix}": functools.partial(speed.model_speed, name=name, batch_sizes=sizes)
        for name in workloads.MODELS
        for suffix, sizes in (("", (8, 32, 128)), ("-one-row", (1,)))
    },
}
ON_REQUEST = {"flashinfer-fa3": "its build takes about 20 CPU-minutes; name it to run it"}
