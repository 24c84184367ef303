import gc
import os
import sys
import threading

# Both must be set before torch is imported: it imports Triton, which reads the first once.
os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("RAGGED_COMPILE_CACHE", "off")  # Most tests watch a trace, and the cache has tests of its own.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from ragged_compile._compat import FakeTensorMode
from ragged_compile.kernels import registry
from ragged_compile.kernels.cpu import cpp_pieces
from ragged_compile.passes import pipeline
from tests.support import checks, simulator, standins

registry.FIXED_ORDER = True

torch.manual_seed(0)  # for the data that test modules make on import

# Tracing is most of the suite's time. On models this small, the cache of fake results costs more than it saves.
torch._dynamo.config.fake_tensor_cache_enabled = False

# With no GPU, torch 2.11's CUDA build keeps a pointer into the first thread that traces, and crashes once that is gone.
with FakeTensorMode():
    pass


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the libraries imported


def pytest_configure(config):
    # A fallback that a test doesn't expect fails it. In pyproject.toml this would import Triton too early.
    config.addinivalue_line("filterwarnings", "error::ragged_compile.FallbackWarning")
    config.addinivalue_line("filterwarnings", "ignore:Guards may run slower")  # torch says it thousands of times.


@pytest.fixture(autouse=True)
def fresh_state(request):
    if not request.node.get_closest_marker("shares_compiles"):
        checks.forget_graphs()
    torch.manual_seed(0)
    registry.forget()
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def earlier_threads_unseen(monkeypatch):
    """A decode step is quicker when no other thread runs, and pytest-xdist and earlier tests leave some running."""
    frames, earlier, threads = sys._current_frames, set(sys._current_frames()), threading.enumerate()

    def later_frames():
        hidden = earlier - {thread.ident for thread in threads if not thread.is_alive()}
        return {ident: frame for ident, frame in frames().items() if ident not in hidden}

    monkeypatch.setattr(sys, "_current_frames", later_frames)


@pytest.fixture
def without_dynamo(monkeypatch):
    """Has `compiled_copy` give the passes a graph from `make_fx`, in half the time."""
    monkeypatch.setattr(checks, "DEFAULT_ENTRY", "fx")
    # That tracing counts as the call's own time, which on a busy machine would seem to show nothing to gain.
    monkeypatch.setattr("ragged_compile.frontend.prospects._LEAST_SECONDS", float("inf"))


@pytest.fixture
def gpu():
    """Makes the CPU count as a GPU, with simulated CUDA graphs."""
    with simulator.installed() as simulated, standins.library_kernels():
        yield simulated


@pytest.fixture
def flashinfer(gpu):
    pytest.importorskip("flashinfer")
    with standins.flashinfer(gpu) as modules:
        yield modules


@pytest.fixture
def rewrites(monkeypatch):
    """The (needs, split graph) of each rewrite that the test causes."""
    seen, rewrite = [], pipeline.rewrite

    def spy(row_sets, *settings):
        seen.append((row_sets.needs, rewrite(row_sets, *settings)))
        return seen[-1][1]

    monkeypatch.setattr(pipeline, "rewrite", spy)
    return seen


@pytest.fixture
def native_calls(monkeypatch):
    """The name of each call that runs pieces in C++."""
    seen, library = [], cpp_pieces.functions()
    for name in ("run_piece", "run_stages"):
        own = getattr(library, name)
        monkeypatch.setattr(library, name, lambda *given, name=name, own=own: seen.append(name) or own(*given))
    return seen
