"""Autograd's state."""

import contextlib
from collections.abc import Iterator

import torch
import torch.autograd.forward_ad
import torch.utils.checkpoint

StopRecomputation = torch.utils.checkpoint._StopRecomputationError  # a checkpoint has all that it needs


@contextlib.contextmanager
def outside_checkpoints() -> Iterator[None]:
    """A checkpoint counts the tensors that are saved inside it, and would count those of a trace."""
    autograd, hooks = torch._C._autograd, []
    while top := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


def backward_names_its_inputs() -> bool:
    """Whether the running backward is `autograd.grad`, or was given `inputs`."""
    return not torch.autograd._is_checkpoint_valid()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0
