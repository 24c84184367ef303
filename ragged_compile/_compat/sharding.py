"""Reads FSDP2's state, and the shards of a DTensor."""

import inspect
import operator
import sys
from typing import Any

import torch
from torch import nn

_MANAGED = "_is_fsdp_managed_module"


class ShardedUnit:
    """A module that `fully_shard` was called on, alone or in a list."""

    def __init__(self, module: Any, state: Any) -> None:
        self._module, policy = module, state._mp_policy
        handles = state._pre_forward_hook_handle, state._post_forward_hook_handle
        self.hook_keys = {each.id for handle in handles for each in getattr(handle, "handles", [handle])}
        self.input_dtype: torch.dtype | None = policy.param_dtype if policy.cast_forward_inputs else None
        self.output_dtype: torch.dtype | None = policy.output_dtype
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        self._weights = [weight for group in groups if group for weight in group.fsdp_params]

    def show_whole_weights(self) -> None:
        """Puts the unsharded parameters on the modules, so that a trace sees their whole shapes.

        FSDP gathers into the same parameters each time, and between times only frees their memory.
        """
        if not all(hasattr(weight, "_unsharded_param") for weight in self._weights):
            self._module.unshard()
            self._module.reshard()
        for weight in self._weights:
            weight._unsharded_param.requires_grad_(weight.sharded_param.requires_grad)
            weight._setattr_on_modules(weight._unsharded_param)

    def show_own_weights(self) -> None:
        """Puts back the sharded parameters, wherever FSDP's state says that a weight is sharded."""
        for weight in self._weights:
            if weight.sharded_state is type(weight.sharded_state).SHARDED:
                weight._setattr_on_modules(weight.sharded_param)
            elif weight.sharded_state is type(weight.sharded_state).SHARDED_POST_FORWARD:
                weight._setattr_on_modules(weight._sharded_post_forward_param)


def probe_sharding() -> None:
    """Raises if a private name that this file uses has gone. Running any of it would need the other ranks."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ShardedState
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.distributed.fsdp._fully_shard._fully_shard import FSDPModule, fully_shard
    from torch.distributed.tensor import DTensor

    operator.attrgetter("SHARDED", "SHARDED_POST_FORWARD")(ShardedState)
    operator.itemgetter("sharded_param", "_unsharded_param", "_sharded_post_forward_param")(FSDPParam.__annotations__)
    for owner, name in (FSDPParam, "_setattr_on_modules"), (FSDPModule, "_get_fsdp_state"), (DTensor, "_local_tensor"):
        getattr(owner, name)
    operator.itemgetter("_mp_policy", "_pre_forward_hook_handle")(dict.fromkeys(FSDPState.init.__code__.co_names))
    inspect.unwrap(fully_shard).__code__.co_names.index(_MANAGED)


def sharded_unit(module: nn.Module) -> ShardedUnit | None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not (fsdp and isinstance(module, fsdp.FSDPModule)):
        return None
    return ShardedUnit(module, module._get_fsdp_state())


def local_shape(weight: Any) -> torch.Size | None:
    """Returns the shape of this rank's shard of a DTensor, and None for any other weight."""
    tensors = sys.modules.get("torch.distributed.tensor")
    return weight._local_tensor.shape if tensors and isinstance(weight, tensors.DTensor) else None


def is_fully_sharded(module: nn.Module) -> bool:
    return getattr(module, _MANAGED, False)
