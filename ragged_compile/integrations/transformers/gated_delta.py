"""Support for transformers' Gated DeltaNet layers (Qwen3-Next, Qwen3.5 and their kin).

Their loop over chunks unrolls under Dynamo, and recompiles for every 64 tokens. So a compiled model's layers run a copy
of the library's own `forward`, in which the names of that loop and of the convolution refer to our ops.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile.core.stand_in import StandIn
from ragged_compile.integrations.accelerate import WithChildsWeights
from ragged_compile.ops import recurrent

_LOOP = "torch_chunk_gated_delta_rule"


def _is_traced_inference(*tensors: Tensor | None) -> bool:
    """Returns whether Dynamo is tracing without gradients. Our ops have no backward, so training keeps the loop."""
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return torch.compiler.is_dynamo_compiling() and not trains


def _delta_rule(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the library's delta rule, so that traced inference on a padded batch calls our op instead."""

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **settings: Any) -> Any:
        state, normalize = settings.get("initial_state"), settings.get("use_qk_l2norm_in_kernel", False)
        if not _is_traced_inference(query, key, value, g, beta, state) or settings.get("cu_seqlens") is not None:
            return original(query, key, value, g=g, beta=beta, **settings)
        out, state = recurrent.gated_delta(query, key, value, g, beta, state, normalize)
        return out.to(query.dtype), state if settings.get("output_final_state") else None

    return delta_rule


def _convolution(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the library's causal convolution, so that traced inference on a padded batch calls our op instead."""

    def convolution(
        hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **rest: Any
    ) -> Any:
        is_plain = activation in (None, "silu", "swish") and rest.get("dilation", 1) == 1
        is_padded = rest.get("cu_seq_lens_q") is None and rest.get("seq_idx") is None
        if not (is_plain and is_padded and _is_traced_inference(hidden_states, weight, bias)):
            return original(hidden_states, weight, bias, activation=activation, **rest)
        return recurrent.causal_conv(hidden_states, weight, bias, None, activation is not None)

    return convolution


_SUBSTITUTES = {_LOOP: _delta_rule, "torch_recurrent_gated_delta_rule": _delta_rule, "causal_conv1d_fn": _convolution}


def _rebound(function: Any, old: dict[str, Any], new: dict[str, Any], is_bare: bool = False) -> Any:
    """Returns a copy of `function`, and of the decorators around it, whose globals are `new` where they were `old`.

    With `is_bare`, the decorator that runs accelerate's hooks is left out.
    """
    inner, closure = getattr(function, "__wrapped__", None), function.__closure__
    if is_bare and function.__code__.co_qualname.startswith("force_accelerate_hooks"):
        return _rebound(inner, old, new)
    if inspect.isfunction(inner) and closure:
        inside = types.CellType(_rebound(inner, old, new, is_bare))
        closure = tuple(inside if c.cell_contents is inner else c for c in closure)
    names = new if function.__globals__ is old else function.__globals__
    clone = types.FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _function_behind(item: Any) -> Any:
    """Returns the Python function that `item` is or wraps, or None.

    With the `kernels` package installed, a function that a hub kernel could replace is wrapped in a module.
    """
    if isinstance(item, nn.Module):
        cells = type(item).forward.__closure__ or ()
        item = next((cell.cell_contents for cell in cells if inspect.isfunction(cell.cell_contents)), None)
    return item if inspect.isfunction(item) and inspect.isfunction(inspect.unwrap(item)) else None


@functools.cache
def _forward_of(kind: Any, is_bare: bool = False) -> Callable[..., Any] | None:
    """Returns a copy of the class's `forward` that calls our ops, or None if it isn't a Gated DeltaNet layer.

    With `is_bare`, the copy doesn't run accelerate's hook on the layer's convolution.
    """
    forward = inspect.unwrap(kind.forward)
    if not (inspect.isfunction(kind.forward) and inspect.isfunction(forward) and _LOOP in forward.__code__.co_names):
        return None
    old = forward.__globals__
    if not old["__name__"].startswith("transformers.models."):
        return None
    # With `__name__` among the globals, Dynamo would read them from the real module and not from this copy.
    new = {name: item for name, item in old.items() if name != "__name__"}
    new |= {name: substitute(old[name]) for name, substitute in _SUBSTITUTES.items() if name in old}
    for name in forward.__code__.co_names:
        helper = None if name in _SUBSTITUTES else _function_behind(old.get(name))
        if helper and not _SUBSTITUTES.keys().isdisjoint(inspect.unwrap(helper).__code__.co_names):
            new[name] = _rebound(helper, old, new)
    return _rebound(kind.forward, old, new, is_bare)


def override_forward(module: Any) -> list[StandIn]:
    """Makes a Gated DeltaNet layer run our copy of its `forward`, and returns the stand-ins that it installed.

    Where accelerate's hook has replaced `forward`, the hook calls the real one as `_old_forward`, so that is replaced
    instead.
    """
    kind: Any = type(module)
    if (forward := _forward_of(kind)) is None:
        return []
    if vars(module).get("_old_forward") != types.MethodType(kind.forward, module):
        return StandIn.override(module, "forward", forward)
    hooked, bare = (types.MethodType(each, module) for each in (forward, _forward_of(kind, True) or forward))
    own = WithChildsWeights(module.conv1d, hooked, bare) if hasattr(module, "conv1d") else hooked
    return [StandIn.install(module, "_old_forward", own)]
