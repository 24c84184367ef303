"""Support for accelerate's offloading of weights.

Its hooks would break the graph at each layer, so a traced call loads the weights itself, with an op in the graph.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.core.stand_in import StandIn
from ragged_compile.integrations.targets import is_a
from ragged_compile.ops.offloaded import OffloadedWeight, fetch_weight


class _LoadingForward:
    """Stands in for an offloaded module's `forward`. Under Dynamo, it loads the weights in place of the hook."""

    def __init__(self, module: Any, hook: Any) -> None:
        self.module, self.hooks, self.hooked = module, _chained(module._hf_hook), module.forward
        self.device = torch.device(hook.execution_device)
        self.weights = []
        for path, tensor in _offloaded(module, hook):
            owner, _, name = path.rpartition(".")
            place = module.get_submodule(owner), name, isinstance(tensor, nn.Parameter)
            self.weights.append((place, OffloadedWeight(hook, path), list(tensor.shape)))

    def _places(self) -> list[tuple[Any, str]]:
        return [(_compat.table_of(owner, is_parameter), name) for (owner, name, is_parameter), _, _ in self.weights]

    def can_load(self) -> bool:
        """Returns whether Dynamo is tracing, no weight needs a gradient, and no hook moves the outputs back."""
        if not torch.compiler.is_dynamo_compiling() or any(hook.io_same_device for hook in self.hooks):
            return False
        return not (torch.is_grad_enabled() and any(table[name].requires_grad for table, name in self._places()))

    def with_weights(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `function` with the loaded weights in place of the module's meta tensors."""
        places = self._places()
        empty = [table[name] for table, name in places]
        try:
            for (table, name), like, (_, weight, sizes) in zip(places, empty, self.weights, strict=True):
                table[name] = fetch_weight(weight.handle, sizes, like.dtype, self.device)
            return function(*args, **kwargs)
        finally:
            for (table, name), tensor in zip(places, empty, strict=True):
                table[name] = tensor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.can_load():
            return self.hooked(*args, **kwargs)
        args, kwargs = _compat.tree_map_only(Tensor, lambda given: given.to(self.device), (args, kwargs))
        return self.with_weights(self.module._old_forward, args, kwargs)


class _WithChildsWeights:
    """Stands in for a `forward` that reads an offloaded child's weights without calling the child.

    `hooked` is the version that runs the child's hook to load them. `bare` doesn't, and runs when the graph can load
    them instead.
    """

    def __init__(self, child: nn.Module, hooked: Callable[..., Any], bare: Callable[..., Any]) -> None:
        self.child, self.hooked, self.bare = child, hooked, bare

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loader = getattr(self.child.forward, "replacement", None)
        if isinstance(loader, _LoadingForward) and loader.can_load():
            return loader.with_weights(self.bare, args, kwargs)
        return self.hooked(*args, **kwargs)


def _offloaded(module: nn.Module, hook: Any) -> list[tuple[str, Tensor]]:
    """Returns the parameters and buffers that the hook loads, by path. They are meta tensors between calls."""
    named = (
        *module.named_parameters("", hook.place_submodules, False),
        *module.named_buffers("", hook.place_submodules, False),
    )
    return [(path, tensor) for path, tensor in named if tensor.is_meta]


def _chained(hook: Any) -> list[Any]:
    """Flattens accelerate's `SequentialHook` into a list of single hooks."""
    is_chain = is_a(hook, "accelerate", "SequentialHook")
    return [inner for each in hook.hooks for inner in _chained(each)] if is_chain else [hook]


def has_users_hook(module: nn.Module) -> bool:
    """Returns whether the module has an accelerate hook whose class isn't one of accelerate's own."""
    hook = vars(module).get("_hf_hook")
    return hook is not None and not all(type(each).__module__.startswith("accelerate.") for each in _chained(hook))


def _loading_hook(module: nn.Module) -> Any:
    """Returns the hook that loads the module's weights, if any others only move its inputs to the same device."""
    hooks = _chained(vars(module).get("_hf_hook"))
    if not all(is_a(hook, "accelerate", "ModelHook") and type(hook).__name__ == "AlignDevicesHook" for hook in hooks):
        return None
    loading = [hook for hook in hooks if hook.offload]
    is_plain = len({hook.execution_device for hook in hooks}) == 1 and not any(hook.no_grad for hook in hooks)
    return loading[0] if len(loading) == 1 and is_plain else None


def _runs_childs_hook(function: Any) -> bool:
    return function.__code__.co_qualname.startswith("force_accelerate_hooks")


def _with_childs_weights(module: nn.Module) -> _WithChildsWeights | None:
    """Returns a stand-in if transformers has decorated the module's `forward` to run the hook of one child."""
    hooked: Any = vars(module).get("_old_forward")
    # The package `kernels` adds a decorator that only chooses among equal forms of the layer's functions.
    if not (inspect.ismethod(hooked) and _compat.is_from(hooked, "transformers", "kernels")):
        return None
    if not _runs_childs_hook(wrapper := inspect.unwrap(hooked.__func__, stop=_runs_childs_hook)):
        return None
    names = inspect.getclosurevars(wrapper).nonlocals.get("child_module_names", ())
    bare = types.MethodType(wrapper.__wrapped__, module)
    return _WithChildsWeights(getattr(module, names[0]), hooked, bare) if len(names) == 1 else None


def load_weights_in_graph(model: nn.Module) -> list[StandIn]:
    """Makes the offloaded submodules load their weights in the graph, and returns the stand-ins that do so.

    Quantised weights, and hooks of other kinds, stay with accelerate.
    """
    added = []
    for module in model.modules():
        hook = None if module is model else _loading_hook(module)
        weights = _offloaded(module, hook) if hook else []
        if hook and all(type(x) in (Tensor, nn.Parameter) and x.dtype != torch.int8 for _, x in weights):
            added.append(StandIn.install(module, "forward", _LoadingForward(module, hook)))
        if own := _with_childs_weights(module):
            added.append(StandIn.install(module, "_old_forward", own))
    return added
