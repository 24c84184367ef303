"""Launching a Triton kernel without its JIT's look-up, which takes longer than the launch."""

from typing import Any


class TritonLauncher:
    """For a kernel that always specialises alike: equal constants, aligned tensors, and no specialised integer."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._compiled = kernel, None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        """`arguments` include the constants."""
        if self._compiled is None:
            self._compiled = self._kernel[grid](*arguments)  # the interpreter returns None
        else:
            self._compiled[grid](*arguments)
