"""Builds the C++ kernels on first use, and keeps them beside Inductor's cache for later processes."""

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

_HEADER, *_SOURCES = (Path(__file__).with_name(name) for name in ("vectors.h", "attention.cpp", "linear.cpp"))
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-march=native",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fopenmp",
    "-shared",
    "-fPIC",
]
_lock = threading.Lock()


def _processor() -> str:
    """The build is for this processor alone, and machines may share a cache."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as facts:
        return next(line for line in facts if line.startswith(("flags", "Features")))
    return platform.node()


@functools.cache
def is_amd() -> bool:
    return "sse4a" in _processor().split()  # no other maker has it


def _folder() -> Path:
    return Path(_compat.cache_folder(), "ragged")


def _compile(compiler: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # other processes may be building it too
        built = Path(folder, target.name)
        done = subprocess.run(
            [compiler, *_FLAGS, *map(str, _SOURCES), "-o", str(built)], capture_output=True, text=True
        )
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
        code = [file.read_bytes() for file in (_HEADER, *_SOURCES)]
        key = hashlib.sha256(repr((code, compiler, _FLAGS, _processor())).encode()).hexdigest()
        path = _folder() / f"kernels-{key[:24]}.so"
        if not path.exists():
            _compile(compiler, path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"it couldn't be built ({error})"


@functools.cache
def library() -> ctypes.CDLL | str:
    """The kernels, or why there are none."""
    with _lock:  # threads that come during the build wait for it
        return _load()


@functools.cache
def start_in_background() -> None:
    """It builds while Dynamo traces. With an empty cache, Inductor's slow test programs do too."""
    with contextlib.suppress(OSError):
        if not _folder().exists():
            _compat.probe_cpu_in_background()
    threading.Thread(target=library, name="ragged-kernel-build").start()
