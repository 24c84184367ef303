"""Builds the C++ kernels on first use, and keeps them beside Inductor's cache for later processes."""

import contextlib
import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from ragged_compile import _compat
from ragged_compile.kernels import disk_cache

_HEADERS, _SOURCES = (sorted(Path(__file__).parent.glob(pattern)) for pattern in ("*.h", "*.cpp"))
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-march=native",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fno-math-errno",  # these two change no value, and let loops with sqrt and comparisons be vectorised
    "-fno-trapping-math",
    "-fopenmp",
    "-shared",
    "-fPIC",
]
_lock = threading.Lock()


@functools.cache
def sources() -> list[bytes]:
    return [file.read_bytes() for file in (*_HEADERS, *_SOURCES)]


def _compile(compiler: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        done = subprocess.run(
            [compiler, *_FLAGS, *map(str, _SOURCES), "-o", str(built)], capture_output=True, text=True
        )
        if done.returncode:
            raise OSError(done.stderr.strip().partition("\n")[0] or f"{compiler} failed")
        return built.read_bytes()


def _cached() -> disk_cache.CachedFile:
    return disk_cache.CachedFile("kernels-{}.so", (sources(), _FLAGS))


@functools.cache
def _load() -> ctypes.CDLL | str:
    try:
        if (cached := _cached()).read() is None:  # loading a damaged library would kill the process
            # Only GCC's OpenMP is the one that torch's Linux builds load. A second one would fight it for the cores.
            compiler = shutil.which(os.environ.get("CXX", "g++")) if platform.system() == "Linux" else None
            if compiler is None:
                return "it needs g++, on Linux"
            cached.write(_compile(compiler))
        return ctypes.CDLL(str(cached.path))
    except OSError as error:
        return f"it couldn't be built ({error})"


def built() -> bytes | None:
    """The library, if this process has loaded it."""
    return _cached().read() if _load.cache_info().currsize else None


def install(contents: bytes) -> None:
    """Takes what `built` gave, on a processor of the same kind, in place of a build."""
    with contextlib.suppress(OSError):  # the build will say what is wrong with the cache
        if _cached().read() is None:
            _cached().write(contents)
    if _load.cache_info().currsize and isinstance(_load(), str):
        _load.cache_clear()
        library.cache_clear()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # the thread that holds it isn't forked
    os.register_at_fork(after_in_child=_renew_lock)


@functools.cache
def library() -> ctypes.CDLL | str:
    """The kernels, or why there are none."""
    with _lock:  # threads that come during the build wait for it
        return _load()


def refusal() -> str | None:
    return found if isinstance(found := library(), str) else None


@functools.cache
def start_in_background() -> None:
    """It builds while Dynamo traces. With an empty cache, Inductor's slow test programs do too."""
    with contextlib.suppress(OSError):
        if not disk_cache.folder().exists():
            _compat.probe_cpu_in_background()
    threading.Thread(target=library, name="ragged-kernel-build").start()
