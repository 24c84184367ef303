"""Records torch's modes as plain data, so that another process can run a call under the same ones."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ragged_compile.core.autocast import ambient_state, autocast_state


class Modes(NamedTuple):
    """The state of gradient mode, inference mode and autocast."""

    gradients: bool
    inference: bool
    autocast: dict[str, str]  # It maps each device type to the name of its dtype.

    @staticmethod
    def now() -> "Modes":
        casts = {device: str(dtype).removeprefix("torch.") for device, dtype in ambient_state().items()}
        return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        casts = {device: getattr(torch, name) for device, name in self.autocast.items()}
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.gradients), autocast_state(casts):
            yield
