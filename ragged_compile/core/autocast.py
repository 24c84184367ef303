"""Reads and sets which devices autocast is on for."""

import contextlib
from collections.abc import Iterator

import torch

from ragged_compile._compat import AUTOCAST_DEVICES

State = dict[str, torch.dtype]  # It maps each device type that autocast is on for to its dtype.


def ambient_state() -> State:
    """Returns the autocast state that is in force in this thread."""
    return {
        device: torch.get_autocast_dtype(device) for device in AUTOCAST_DEVICES if torch.is_autocast_enabled(device)
    }


@contextlib.contextmanager
def autocast_state(state: State) -> Iterator[None]:
    """Turns autocast on for the devices in `state` and off for all others, until the block ends."""
    with contextlib.ExitStack() as stack:
        for device in ambient_state() | state:
            stack.enter_context(torch.autocast(device, state.get(device), device in state, cache_enabled=False))
        yield
