"""Launches a Triton kernel without its JIT's look-up, which takes longer than the launch."""

from typing import Any

import torch
from torch import Tensor


class TritonLauncher:
    """A launcher that compiles a kernel on its first call, and reuses that build for all later ones.

    So the kernel must always specialise alike: with equal constants, aligned tensors and no specialised integer.
    """

    def __init__(self, kernel: Any, device: torch.device) -> None:
        self._kernel, self._device, self._compiled = kernel, device.index, None

    def __call__(self, grid: tuple[int, int, int], tensors: tuple[Tensor, ...], *numbers: int) -> None:
        """Launches the kernel. Its arguments are the `tensors` and then the `numbers`, which include its constants."""
        if (compiled := self._compiled) is None:
            self._compiled = self._kernel[grid](*tensors, *numbers)  # Triton's interpreter returns None.
        else:
            stream, hooks = torch._C._cuda_getCurrentRawStream(self._device), (None, None, None)
            addresses = [tensor.data_ptr() for tensor in tensors]
            compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, *hooks, *addresses, *numbers)
