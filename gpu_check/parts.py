"""The parts, correctness first. Each is sized to finish within the time limit on its own."""

import functools
from collections.abc import Callable

from benchmarks.gpu import speed, workloads
from tests.gpu import test_correctness, test_models
from tests.gpu.context import Context

PARTS: dict[str, Callable[[Context], None]] = {
    "kernels": test_correctness.kernels,
    "score-changes": test_correctness.score_changes,
    "graphs": test_correctness.graphs,
    "safety": test_correctness.safety,
    "attention-state": test_correctness.attention_state,
    "caches": test_models.caches,
    "recurrent-state": test_models.recurrent_state,
    "backward": test_models.backward,
    "flashinfer": test_correctness.flashinfer,
    "flashinfer-fa3": test_correctness.flashinfer_fa3,
    "speed-kernels": speed.kernel_speed,
    # One row is a compile of its own for every contender, so it is a part of its own.
    **{
        f"speed-{name}{suffix}": functools.partial(speed.model_speed, name=name, batch_sizes=sizes)
        for name in workloads.MODELS
        for suffix, sizes in (("", (8, 32, 128)), ("-one-row", (1,)))
    },
}
ON_REQUEST = {"flashinfer-fa3": "its build takes about 20 CPU-minutes; name it to run it"}
