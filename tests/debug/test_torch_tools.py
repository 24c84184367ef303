"""Stages and pieces in depyf, in torch's logs and traces, and in the profiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ragged_compile.frontend.stages import NAMES
from tests.support.checks import assert_same, compiled_copy, real_of
from tests.support.models import Encoder, batches

pytestmark = pytest.mark.thorough

LABELS = [f"ragged_{number}_{name.replace('-', '_')}" for number, name in enumerate(NAMES, 1)]


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="depyf 0.20 can't read the bytecode of Python 3.13")
@pytest.mark.filterwarnings("ignore:.*trying to debug")
@pytest.mark.parametrize("compiler, width", [("eager", 24), ("inductor", 8)])
def test_depyf_dumps_every_stage_and_piece_as_steppable_source(tmp_path, compiler, width):
    depyf = pytest.importorskip("depyf")
    eager, batch, stepped = Encoder(width=width, layers=1), batches()[0], set()
    model = compiled_copy(eager, compiler=compiler)
    with depyf.prepare_debug(str(tmp_path)):
        model(**batch)
    sys.settrace(lambda frame, event, argument: stepped.add(frame.f_code.co_filename))
    try:
        result = model(**batch)
    finally:
        sys.settrace(None)
    assert_same(result, eager(**batch), real_of(batch))
    assert all(list(tmp_path.glob(f"*.{label}.*.py")) for label in LABELS)
    pieces = list(tmp_path.glob("*.ragged_piece_*.py"))
    assert len(pieces) == 2 and all("linear" in piece.read_text() for piece in pieces)
    running = pieces if compiler == "eager" else list(tmp_path.glob("*.kernel_*.py"))
    assert running and {str(path) for path in (*running, *tmp_path.glob("*.ragged_eager_*.py"))} <= stepped


def test_stages_reach_torch_logs_and_torch_trace(tmp_path):
    script = """import torch; from tests.support.models import Encoder, batches
with torch.no_grad(): torch.compile(Encoder(), backend="ragged", options={"compiler": "eager"})(**batches()[0])"""
    environment = os.environ | {"TORCH_LOGS": "graph_code", "TORCH_TRACE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0 and all(f"===== {label} =====" in done.stderr for label in LABELS), done.stderr
    (trace,) = tmp_path.iterdir()
    assert all(json.dumps({"name": label})[1:-1] in trace.read_text() for label in LABELS)


def test_the_profiler_names_plan_run_and_pieces():
    model, batch = compiled_copy(Encoder(layers=3)), batches()[0]
    model(**batch)
    with torch.profiler.profile() as profile:
        model(**batch)
    counts = {event.key: event.count for event in profile.key_averages() if event.key.startswith("ragged::")}
    assert (counts.pop("ragged::plan"), counts.pop("ragged::run_into")) == (1, 3)
    assert sorted(counts.values()) == [1, 1, 2] and all(name.startswith("ragged::piece_") for name in counts)
