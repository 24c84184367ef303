"""Launching a Triton kernel without its JIT's look-up, which takes longer than the launch."""

from typing import Any

import torch
from torch import Tensor


class TritonLauncher:
    """For a kernel that always specialises alike: equal constants, aligned tensors, and no specialised integer."""

    def __init__(self, kernel: Any, device: torch.device) -> None:
        self._kernel, self._device, self._compiled = kernel, device.index, None

    def __call__(self, grid: tuple[int, int, int], tensors: tuple[Tensor, ...], *numbers: int) -> None:
        """`numbers` follow the tensors among its arguments, and include the constants."""
        if (compiled := self._compiled) is None:
            self._compiled = self._kernel[grid](*tensors, *numbers)  # the interpreter returns None
        else:
            stream, hooks = torch._C._cuda_getCurrentRawStream(self._device), (None, None, None)
            addresses = [tensor.data_ptr() for tensor in tensors]
            compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, *hooks, *addresses, *numbers)
