"""Builds the C++ attention kernel on first use, and keeps it beside Inductor's cache for later processes."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from ragged_compile import _compat

_SOURCE = Path(__file__).with_name("cpp_attention.cpp")
_FLAGS = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
_lock = threading.Lock()


def _processor() -> str:
    """The build is for this processor alone, and machines may share a cache."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as facts:
        return next(line for line in facts if line.startswith(("flags", "Features")))
    return platform.node()


def _compile(compiler: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # other processes may be building it too
        built = Path(folder, target.name)
        done = subprocess.run([compiler, *_FLAGS, str(_SOURCE), "-o", str(built)], capture_output=True, text=True)
        if done.returncode:
            raise OSError(done.stderr.strip().partition("\n")[0] or f"{compiler} failed")
        built.replace(target)


@functools.cache
def _load() -> ctypes.CDLL | str:
    # Only GCC's OpenMP is the one that torch's Linux builds load. A second one would fight it for the cores.
    compiler = shutil.which(os.environ.get("CXX", "g++")) if platform.system() == "Linux" else None
    if compiler is None:
        return "it needs g++, on Linux"
    try:
        key = hashlib.sha256(repr((_SOURCE.read_bytes(), compiler, _FLAGS, _processor())).encode()).hexdigest()
        path = Path(_compat.cache_folder(), "ragged", f"attention-{key[:24]}.so")
        if not path.exists():
            _compile(compiler, path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"it couldn't be built ({error})"


def library() -> ctypes.CDLL | str:
    """The kernel, or why there is none."""
    with _lock:
        return _load()


@functools.cache
def start_in_background() -> None:
    """It builds while Dynamo traces."""
    threading.Thread(target=library, name="ragged-kernel-build").start()
