"""One linear layer, as every linear kernel is given it."""

from typing import NamedTuple

from torch import Tensor


class LinearCall(NamedTuple):
    """In fp32, on the CPU. A kernel returns a new contiguous tensor."""

    x: Tensor
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    outputs: int
    with_gelu: bool

    @property
    def rows(self) -> int:
        return self.x.numel() // self.x.shape[-1]
