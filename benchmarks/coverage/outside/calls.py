"""What the listed models share: the list itself, and padded inputs of each kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

WIDTH, VOCAB = 64, 256


class Batch:
    def __init__(self, keep: Tensor) -> None:
        self.keep, self.pads, self.lengths, self.rows = keep, ~keep, keep.sum(1), len(keep)

    def ids(self, pad: int = 0) -> Tensor:
        return torch.randint(5, 20, self.keep.shape).masked_fill(self.pads, pad)

    def floats(self, *features: int) -> Tensor:
        return torch.randn(*self.keep.shape, *features) * self.keep.view(*self.keep.shape, *[1] * len(features))

    def stretched(self, times: int) -> "Batch":
        """With this many samples or frames for each token."""
        return Batch(self.keep.repeat_interleave(times, 1))


Built = tuple[nn.Module, Callable[..., Any], Callable[[Batch], dict[str, Any]]]  # the model, its call, its inputs


class Listed(NamedTuple):
    build: Callable[[], Built]
    kind: str
    side: str  # on which its docs pad
    is_subsampled: bool  # its outputs have other columns than the batch


MODELS: dict[str, Listed] = {}


def listed(name: str, kind: str = "text", side: str = "right", is_subsampled: bool = False) -> Callable[[Any], Any]:
    def add(build: Callable[[], Built]) -> Callable[[], Built]:
        MODELS[name] = Listed(build, kind, side, is_subsampled)
        return build

    return add


def forward(model: nn.Module, /, **inputs: Any) -> Any:
    return model(**inputs)
