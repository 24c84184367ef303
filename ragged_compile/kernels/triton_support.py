"""The checks and launch helpers that all our Triton kernels share. Importing this module doesn't import Triton."""

import functools
import importlib.util
import os
from typing import Any

import torch

from ragged_compile.kernels import cuda

DTYPES = torch.float32, torch.float16, torch.bfloat16


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_refusal(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Returns why Triton can't run on this device and dtype, or None if it can."""
    if device.type != "cuda" and not interpreting():
        return "it needs a CUDA device, or TRITON_INTERPRET=1"
    if (gpu := cuda.of(device)) and gpu.capability < (8, 0):
        return "it needs sm_80 or later"
    if not _installed():
        return "Triton isn't installed (pip install triton)"
    return None if dtype in DTYPES else f"it takes fp32, fp16 and bf16, not {dtype}"


def triton_reluctance(device: torch.device) -> str | None:
    return None if cuda.of(device) else "its interpreter is for tests"


def allows_tf32(operand: torch.Tensor) -> bool:
    return operand.dtype == torch.float32 and operand.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def dot_constants(dtype: torch.dtype, tf32: bool) -> dict[str, Any]:
    """Returns the constants that tell a kernel how to call `tl.dot`."""
    upcast = interpreting() and dtype == torch.bfloat16  # The interpreter's bf16 dot gives garbage.
    return {"UPCAST": upcast, "PRECISION": "tf32" if tf32 else "ieee"}


def launch(device: torch.device, kernel: Any, *arguments: Any, **constants: Any) -> None:
    if gpu := cuda.of(device):
        gpu.launch(kernel, *arguments, **constants)
    else:
        kernel(*arguments, **constants)
