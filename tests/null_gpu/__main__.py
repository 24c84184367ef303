"""Runs Python on the null GPU: python -m tests.null_gpu ARGUMENT... It needs g++, and torch built for CUDA 13.

NULL_GPU_CARD names the card by its compute capability: 75, 86 or, by default, 90.
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE, PACKAGES = Path(__file__).parent, Path(sysconfig.get_path("purelib"))
CALLERS = [PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")]
HEADERS = PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"
# Triton looks these up by name.
LOOKED_UP = """cuInit cuCtxGetLimit cuCtxSetLimit cuOccupancyMaxActiveClusters cuTensorMapEncodeIm2col
cuStreamIsCapturing __cudaInitModule"""


def idle_entry_points():
    """C source in which every entry point that torch calls succeeds. The stand-ins override some."""
    imported = subprocess.run(["nm", "-D", "-u", *CALLERS], check=True, stdout=subprocess.PIPE, text=True).stdout
    names = {*re.findall(r" ((?:__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas)\w*)", imported), *LOOKED_UP.split()}
    return "".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in sorted(names))


def build():
    sources = sorted(HERE.glob("*.cpp"))
    contents = b"".join(path.read_bytes() for path in (*sources, HERE / "device.h"))
    folder = Path(sys.prefix, "null-gpu", hashlib.sha256(contents).hexdigest()[:12])
    if not (folder / "libcuda.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "idle.cpp").write_text(idle_entry_points())
        flags = "-O1", "-std=c++17", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in HEADERS)
        subprocess.run(["g++", *flags, *sources, "idle.cpp", "-ldl", "-o", "libcuda.so.1"], cwd=folder, check=True)
        (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def main():
    if not all(path.exists() for path in (*CALLERS, *HEADERS)):
        raise SystemExit("The null GPU needs torch built for CUDA 13, with Triton. `make test-cuda` sets that up.")
    folder, card = build(), os.environ.get("NULL_GPU_CARD", "90")
    settings = {
        "NULL_GPU": folder / "libcuda.so.1",
        "LD_PRELOAD": folder / "libcuda.so.1",
        "LD_LIBRARY_PATH": folder,
        "TRITON_LIBCUDA_PATH": folder,
        "TRITON_INTERPRET": 0,
        # Kernels tuned on made-up times must never reach a real GPU's caches.
        "TRITON_CACHE_DIR": folder.parent / "triton",
        "TORCHINDUCTOR_CACHE_DIR": folder.parent / f"inductor-{card}",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
    }
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
