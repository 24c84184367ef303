"""The example server under load, from a saved program and in eager: python -m benchmarks.load_test"""

import contextlib
import http.client
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import workload
from ragged_compile.cli.main import main as command

RATES, SECONDS, ROUNDS = (10, 40), 5, 2  # requests a second; and of each contender's turn


@contextlib.contextmanager
def server(*program: str) -> Iterator[int]:
    """Gives its port."""
    with subprocess.Popen(
        [sys.executable, "-m", "examples.server", *program, "--port", "0"], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline().split()[-1])
        finally:
            process.kill()


def latencies(port: int, rate: int, seed: int) -> list[float]:
    """Requests come at random, whether or not earlier ones have been answered."""
    chance, start = random.Random(seed), time.perf_counter()
    texts = chance.sample(workload.corpus(), rate * SECONDS)

    def ask(text: str, due: float) -> float:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/", json.dumps({"text": text}))
            assert "embedding" in json.load(connection.getresponse())
        return time.perf_counter() - due

    with ThreadPoolExecutor(len(texts)) as pool:
        answers = []
        for text, due in zip(texts, start + np.cumsum([chance.expovariate(rate) for _ in texts]), strict=True):
            time.sleep(max(0, due - time.perf_counter()))
            answers.append(pool.submit(ask, text, due))
        return [answer.result() for answer in answers]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command(["build", workload.MINILM, "--freeze", "-o", program := str(Path(folder, "program"))])
        with server() as eager, server(program) as ours:
            for rate in RATES:
                times = {"eager": list[float](), "saved program": list[float]()}
                for turn in range(ROUNDS):
                    for own, port in zip(times.values(), (eager, ours), strict=True):
                        own += latencies(port, rate, turn)
                for name, own in times.items():
                    p50, p99 = 1000 * np.percentile(own, [50, 99])
                    print(f"{rate:3} a second   {name:14} p50 {p50:6.0f} ms   p99 {p99:6.0f} ms", flush=True)


if __name__ == "__main__":
    main()
