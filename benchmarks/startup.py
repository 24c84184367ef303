"""First-call time and peak memory, each in a fresh process, with empty caches and then with the ones it left.

python -m benchmarks.startup
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from benchmarks import workload
from benchmarks.timing import peak_bytes, seconds

CONTENDERS = {
    "padded eager": lambda model: model,
    "torch.compile": torch.compile,
    "ragged_compile": ragged_compile.compile,
}


@torch.no_grad()
def measure(name: str, caches: str) -> None:
    batches, models = workload.batches(AutoTokenizer.from_pretrained(workload.MINILM)), []
    eager = AutoModel.from_pretrained(workload.MINILM)
    first = seconds(lambda: (models.append(CONTENDERS[name](eager)), models[0](**batches[0])))
    second = seconds(lambda: models[0](**batches[1]))  # of another shape
    peak = max(peak_bytes(lambda batch=batch: models[0](**batch)) for batch in batches) if caches == "cold" else None
    memory = f"   peak memory {peak / 2**20:4.0f} MiB" if peak else ""
    print(f"{name:16}{caches}: first call {first:5.1f} s   second {second:5.1f} s{memory}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        for caches in ("cold", *["warm"] * 9):  # the contenders take turns
            for name in list(CONTENDERS)[caches == "warm" :]:  # eager has no caches
                folder = Path(root, name.replace(" ", "-"))
                folder.mkdir(exist_ok=True)
                environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TMPDIR": str(folder)}
                subprocess.run([sys.executable, "-m", "benchmarks.startup", name, caches], env=environment, check=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
