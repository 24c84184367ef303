"""First-call time and peak memory, each in a fresh process with empty caches: python -m benchmarks.startup"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import seconds

CONTENDERS = {
    "padded eager": lambda model: model,
    "torch.compile": torch.compile,
    "ragged_compile": ragged_compile.compile,
}


def peak_bytes(run: Callable[[], object]) -> int:
    """The most tensor memory held at once, from the allocator's own events. Weights aren't counted."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event["ts"]):
        held += event["args"]["Bytes"]
        peak = max(peak, held)
    return peak


@torch.no_grad()
def measure(name: str) -> None:
    batches = workload.batches(AutoTokenizer.from_pretrained(workload.MINILM))
    model = CONTENDERS[name](AutoModel.from_pretrained(workload.MINILM))
    first = seconds(lambda: model(**batches[0]))
    for batch in batches:
        model(**batch)
    peak = max(peak_bytes(lambda batch=batch: model(**batch)) for batch in batches)
    print(f"{name:16} first call {first:5.1f} s   peak memory {peak / 2**20:4.0f} MiB")


def main() -> None:
    for name in CONTENDERS:
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": empty, "TMPDIR": empty}
            subprocess.run([sys.executable, "-m", "benchmarks.startup", name], env=environment, check=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
