"""All that another process of the same kind needs in order to run a model's frames at once."""

from typing import NamedTuple

import torch

from ragged_compile.frontend.saving.graphs import Stored
from ragged_compile.frontend.saving.store import Store
from ragged_compile.kernels import registry
from ragged_compile.kernels.cpu import build
from ragged_compile.runtime import pieces


class Bundle(NamedTuple):
    """A model's saved frames, with the kernels and compiled code that they use."""

    frames: list[Stored]
    choices: dict[str, str]  # They say which kernels the registry chose.
    library: bytes | None  # It holds the built C++ kernels.
    inductor: bytes | None  # It holds Inductor's caches.

    @staticmethod
    def of(frames: list[Stored]) -> "Bundle":
        caches = torch.compiler.save_cache_artifacts() if pieces.any_compiled() else None
        return Bundle(frames, registry.settled(), build.built(), caches and caches[0])

    def install(self, store: Store) -> None:
        """Puts the kernels and caches in place in this process, and adds the frames to `store`."""
        if self.library:
            build.install(self.library)
        if self.inductor:
            torch.compiler.load_cache_artifacts(self.inductor)
        registry.adopt(self.choices)
        store.loaded += self.frames
