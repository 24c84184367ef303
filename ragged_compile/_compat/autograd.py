"""Reads and changes the state of autograd, autocast and torch's tracers."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.autograd.forward_ad
import torch.utils.checkpoint
from torch._C import (
    _are_functorch_transforms_active,
    _current_graph_task_id,
    _get_dispatch_mode,
    _is_tracing,
    _len_torch_dispatch_stack,
    _TorchDispatchModeKey,
)
from torch._C._autograd import (  # type: ignore[attr-defined]
    _get_current_graph_task_keep_graph,
    _pop_saved_tensors_default_hooks,
    _push_saved_tensors_default_hooks,
    _saved_tensors_hooks_is_enabled,
    _top_saved_tensors_default_hooks,
)
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.autograd import _is_checkpoint_valid
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

indexing_under_vmap = TransformGetItemToIndex  # FlexAttention runs its mask and score functions in this mode.
AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
# A checkpoint raises this to end its recomputation, once it has all the tensors that it needs.
StopRecomputation = torch.utils.checkpoint._StopRecomputationError


@contextlib.contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Lifts all saved-tensor hooks until the block ends.

    A checkpoint counts the tensors that are saved inside it, and would otherwise count those of a trace.
    """
    hooks = []
    while top := _top_saved_tensors_default_hooks(True):
        hooks.append(top)
        _pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            _push_saved_tensors_default_hooks(*pair)


def saving_nothing() -> contextlib.AbstractContextManager[Any]:
    """Keeps autograd from saving tensors, for a run that has gradients on but will have no backward.

    Inside a transform of `torch.func` it has no effect.
    """
    if not _saved_tensors_hooks_is_enabled():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)


def has_saved_tensor_hooks() -> bool:
    """Tells whether saved-tensor hooks are active, as they are inside a checkpoint."""
    return _top_saved_tensors_default_hooks(True) is not None


def is_fully_sharding() -> bool:
    """Tells whether FSDP2 manages a module of this process."""
    return bool(getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", None))


def backward_names_its_inputs() -> bool:
    """Tells whether the running backward is `autograd.grad`, or was given `inputs`."""
    return not _is_checkpoint_valid()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_dispatch_mode() -> bool:
    return _len_torch_dispatch_stack() > 0


def in_func_transform() -> bool:
    return _are_functorch_transforms_active()


def in_transform() -> bool:
    """Tells whether this thread is inside a `torch.func` transform, or a dispatch mode that must see every op."""
    modes = _get_current_dispatch_mode_stack() if _len_torch_dispatch_stack() else ()
    return _are_functorch_transforms_active() or not all(mode.ignore_compile_internals() for mode in modes)


def starts_transform(target: Any) -> bool:
    """Tells whether a node's target enters a `torch.func` transform."""
    name = getattr(target, "__name__", "")
    return name.endswith("_increment_nesting") and "autocast" not in name


def ends_transform(target: Any) -> bool:
    """Tells whether a node's target leaves a `torch.func` transform."""
    name = getattr(target, "__name__", "")
    return name.endswith("_decrement_nesting") and "autocast" not in name


def vmap_depth_change(target: Any) -> int:
    """Returns 1 if a node's target enters a `vmap`, -1 if it leaves one, and else 0."""
    return {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}.get(getattr(target, "__name__", ""), 0)


def is_being_traced(arguments: Iterable[Any]) -> bool:
    """Tells whether `torch.jit.trace`, `torch.export`, `make_fx` or `torch.fx` is tracing, or a fake mode is on."""
    keys = _TorchDispatchModeKey
    modes = _get_dispatch_mode(keys.FAKE) or _get_dispatch_mode(keys.PROXY)
    return bool(modes or _is_tracing() or any([isinstance(item, torch.fx.Proxy) for item in arguments]))


@contextlib.contextmanager
def keeping_autocast() -> Iterator[None]:
    """Restores autocast's state when the block ends, even if a trace failed inside a region and never left it."""
    devices = {name: (torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name in AUTOCAST_DEVICES}
    caches, depth = torch.is_autocast_cache_enabled(), torch.autocast_increment_nesting()
    try:
        yield
    finally:
        while torch.autocast_decrement_nesting() >= depth:
            pass
        torch.set_autocast_cache_enabled(caches)
        for name, (enabled, dtype) in devices.items():
            torch.set_autocast_enabled(name, enabled)
            torch.set_autocast_dtype(name, dtype)


def in_backward() -> bool:
    return _current_graph_task_id() != -1


def backward_keeps_its_graph() -> bool:
    """Tells whether the running backward has `retain_graph` set."""
    return _get_current_graph_task_keep_graph()
