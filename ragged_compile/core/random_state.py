"""Lets a graph be run a second time on the same random numbers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class RandomState:
    """A snapshot of the generators of the host and of the arguments' CUDA devices.

    As a context manager, it restores them when the block ends.
    """

    def __init__(self, arguments: Iterable[Any]) -> None:
        devices = {given.device for given in arguments if isinstance(given, Tensor) and given.is_cuda}
        generators = [torch.default_generator, *(torch.cuda.default_generators[device.index] for device in devices)]
        self._states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)

    def seed(self, seed: int) -> None:
        for generator, _ in self._states:
            generator.manual_seed(seed)

    def __enter__(self) -> "RandomState":
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()
