"""Loads the C++ kernels. They are built on first use, and kept on disk for later processes."""

import contextlib
import ctypes
import functools
import os
import platform
import threading
import warnings
from typing import NamedTuple

from ragged_compile import _compat
from ragged_compile.core.remarks import FallbackWarning, Reason, Remark
from ragged_compile.kernels import disk_cache
from ragged_compile.kernels.cpu import compiler

# These are the fields of `OpenMp` in threads.h.
_OPENMP = "GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"


class _Build(NamedTuple):
    """The outcome of loading the kernels: the library and its file's contents, or why there are none."""

    library: ctypes.CDLL | None = None
    contents: bytes | None = None
    refusal: str | None = None
    has_failed: bool = False  # A compiler was there, or was named, so its user expects the kernels.


_lock = threading.Lock()
_outcome: _Build | None = None
_installed: bytes | None = None


@functools.cache
def identity() -> tuple[object, ...]:
    """Returns all that a build depends on, except the processor."""
    return [file.read_bytes() for file in (*compiler.HEADERS, *compiler.SOURCES)], compiler.FLAGS, compiler.setting()


def _cached() -> disk_cache.CachedFile:
    return disk_cache.CachedFile("kernels-{}.so", identity())


def _open_from_memory(contents: bytes) -> ctypes.CDLL:
    """Loads a library from an anonymous file in memory.

    The descriptor stays open. If its number were reused, the loader would take the next library under that path for
    this one.
    """
    with open(descriptor := os.memfd_create("ragged-kernels"), "wb", closefd=False) as file:
        file.write(contents)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _open(contents: bytes, cached: disk_cache.CachedFile) -> ctypes.CDLL:
    try:
        if cached.read() != contents:
            cached.write(contents)
        return ctypes.CDLL(str(cached.path))
    except OSError:  # The folder is read-only, full, or mounted so that nothing in it may run.
        return _open_from_memory(contents)


def on_torchs_threads(library: ctypes.CDLL) -> ctypes.CDLL:
    """Gives the library the entry points of the OpenMP runtime that torch has loaded."""
    runtime, table = _compat.native_libraries(), (ctypes.c_void_p * len(_OPENMP)).in_dll(library, "openmp")
    table[:] = [ctypes.cast(getattr(runtime, name), ctypes.c_void_p).value for name in _OPENMP]
    return library


def _load() -> _Build:
    if platform.system() != "Linux":
        return _Build(refusal="it needs Linux")
    cached = _cached()
    try:
        # Loading a damaged file would kill the process, so `read` treats one as absent.
        if (contents := _installed or cached.read()) is None:
            if (command := compiler.find()) is None:
                return _Build(refusal="it needs g++ or clang++")
            contents = compiler.compile_library(command)
        return _Build(on_torchs_threads(_open(contents, cached)), contents)
    except (OSError, ValueError, AttributeError) as error:
        return _Build(refusal=f"it couldn't be built ({error})", has_failed=True)


def _loaded() -> _Build:
    global _outcome
    if _outcome is None:
        with _lock:  # Threads that come during the build wait for it.
            _outcome = _outcome or _load()
    return _outcome


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # A child has no copy of the thread that holds the lock.
    os.register_at_fork(after_in_child=_renew_lock)


def library() -> ctypes.CDLL:
    """Returns the loaded kernels. Call `refusal` first, to learn whether there are any."""
    found = _loaded().library
    assert found
    return found


def refusal() -> str | None:
    """Returns why there are no kernels, or None if there are.

    A failed build warns here, once, since the thread that built it has no caller to warn.
    """
    global _outcome
    if (outcome := _loaded()).has_failed:
        _outcome = outcome._replace(has_failed=False)
        remark = Remark(Reason.NO_CPP_KERNELS, f"torch's ops run in place of our C++ library, as {outcome.refusal}")
        warnings.warn(f"ragged_compile: {remark}", FallbackWarning, stacklevel=2)
    return outcome.refusal


def built() -> bytes | None:
    """Returns the contents of the library's file, if this process has loaded it."""
    return _outcome.contents if _outcome else None


def install(contents: bytes) -> None:
    """Takes a library that `built` returned on a processor of the same kind, so that none need be built."""
    global _installed, _outcome
    _installed = contents
    if _outcome and _outcome.refusal:
        _outcome = None


@functools.cache
def start_in_background(needs_inductor: bool) -> None:
    """Starts the build on a thread, so that it runs while Dynamo traces.

    With an empty cache, it also starts the slow test programs by which Inductor probes the CPU, if that is needed.
    """
    with contextlib.suppress(OSError):
        if needs_inductor and not _cached().path.exists():
            _compat.probe_cpu_in_background()
    threading.Thread(target=_loaded, name="ragged-kernel-build").start()
