"""Reads and sets which devices autocast is on for."""

import contextlib
from collections.abc import Iterator

import torch

from ragged_compile._compat import AUTOCAST_DEVICES

State = dict[str, torch.dtype]  # the device types that autocast is on for


def ambient_state() -> State:
    return {
        device: torch.get_autocast_dtype(device) for device in AUTOCAST_DEVICES if torch.is_autocast_enabled(device)
    }


@contextlib.contextmanager
def autocast_state(state: State) -> Iterator[None]:
    """Exactly `state`, whatever was on before."""
    with contextlib.ExitStack() as stack:
        for device in ambient_state() | state:
            stack.enter_context(torch.autocast(device, state.get(device), device in state, cache_enabled=False))
        yield
