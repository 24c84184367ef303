"""Pieces made straight from functions, and the C++ kernels built for other processors."""

import contextlib
import ctypes
import subprocess
from pathlib import Path
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ragged_compile.kernels.cpu import build, compiler, cpp_pieces
from ragged_compile.kernels.cpu.call import PieceCall
from ragged_compile.passes.native.translate import translate
from ragged_compile.program import Spec

HERE = Path(__file__).parent
_ROWS = 11  # of the example; no feature has this size
_AVX512 = ["-mavx2", "-mfma", "-D__AVX512F__", "-D__AVX512BW__", f"-I{HERE / 'avx512'}", "-Wno-psabi", "-O1"]
BUILDS = {
    "sse2": ("g++", ["-march=x86-64"]),
    "avx2": ("g++", ["-march=haswell"]),
    "clang": ("clang++", ["-march=native"]),
    "avx512, emulated": ("g++", ["-march=x86-64", *_AVX512]),
    "avx512 with vnni and bf16, emulated": ("g++", ["-march=x86-64", *_AVX512, "-D__AVX512VNNI__", "-D__AVX512BF16__"]),
}


def _spec(tensor, is_weight):
    sizes = list(tensor.shape)
    dim = sizes.index(_ROWS) if _ROWS in sizes else None
    shape = tuple(1 if at == dim else size for at, size in enumerate(sizes))
    return Spec(shape, dim, tensor.dtype, tensor.device, tensor.stride() if is_weight and dim is None else None)


def program_of(function, inputs):
    """`inputs` makes the function's tensors for a row count. None if the function can't be translated."""
    graph = make_fx(function, pre_dispatch=True)(*inputs(_ROWS)).graph
    for node in graph.nodes:
        if isinstance(node.meta.get("val"), torch.Tensor):
            node.meta["spec"] = _spec(node.meta["val"], node.op == "placeholder")
    return translate(graph, tuple(graph.output_node().args[0]))


def call_of(program, rows, tensors, frozen=False):
    packed = cpp_pieces.pack_weights(program, [tensors[at] for at in program.weights]) if frozen else None
    return PieceCall(program, rows, tensors, packed, None, None)


def compile_command(command, flags):
    return [command, *compiler.FLAGS, *flags, *compiler.SOURCES]


@contextlib.contextmanager
def built_with(command, flags, folder):
    subprocess.run([*compile_command(command, flags), "-shared", "-o", folder / "kernels.so"], check=True)
    library = build.on_torchs_threads(ctypes.CDLL(str(folder / "kernels.so")))
    cpp_pieces.functions.cache_clear()
    try:
        with mock.patch.object(build, "library", lambda: library):
            yield
    finally:
        cpp_pieces.functions.cache_clear()
