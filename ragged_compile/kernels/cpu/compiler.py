"""Finds a C++ compiler, and compiles the kernels into a shared library for this processor."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

HEADERS, SOURCES = (sorted(Path(__file__).with_name("cpp").glob(pattern)) for pattern in ("*.h", "*.cpp"))
FLAGS = [
    "-std=c++17",
    "-O2",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fno-math-errno",  # These two change no value, and let loops with sqrt and comparisons be vectorised.
    "-fno-trapping-math",
    "-fopenmp-simd",  # It links no OpenMP runtime: the kernels run on torch's threads.
    "-fPIC",
]
_USUAL_NAMES = "g++", "clang++", "c++"
_ERROR = re.compile(r"^.*\berror\b.*$", re.IGNORECASE | re.MULTILINE)


def setting() -> str:
    return os.environ.get("CXX", "").strip()


def find() -> list[str] | None:
    """Returns the compiler's command, or None. `CXX` may hold a launcher or flags too, as in "ccache g++"."""
    if not (given := setting()):
        return next(([name] for name in _USUAL_NAMES if shutil.which(name)), None)
    return [given] if shutil.which(given) else shlex.split(given)


def _targets() -> tuple[str, ...]:
    """Returns the flags that name this processor, the best first. On ARM, older compilers take only some of them."""
    return "-march=native", *(("-mcpu=native", "-march=armv8-a") if platform.machine() == "aarch64" else ())


def _first_error(done: subprocess.CompletedProcess[str]) -> str:
    """Returns the compiler's first error line. The lines before it only say which file included which."""
    found = _ERROR.search(done.stderr)
    return found.group().strip() if found else done.stderr.strip()[:300] or f"it ended with status {done.returncode}"


def compile_library(command: list[str]) -> bytes:
    """Returns the contents of the built library, or raises `OSError` with the compiler's first error."""
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        for target in _targets():
            arguments = [*command, *FLAGS, target, "-shared", *map(str, SOURCES), "-o", str(built)]
            done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
            if done.returncode == 0:
                return built.read_bytes()
            errors.append(_first_error(done))
    raise OSError(errors[0])
