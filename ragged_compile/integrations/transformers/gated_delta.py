"""Support for transformers' Gated DeltaNet layers (Qwen3-Next, Qwen3.5 and their kin).

Their loop over chunks unrolls under Dynamo, and recompiles for every 64 tokens. So where a trace meets the library's
own loop or convolution, it takes our op in its place.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.ops import recurrent

_LOOP = "torch_chunk_gated_delta_rule"


def _trains(*tensors: Tensor | None) -> bool:
    """Returns whether a gradient is needed. Our ops have no backward, so training keeps the loop."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _delta_rule(original: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **rest: Any) -> Any:
    """Runs the delta rule as our op, for inference on a padded batch, and otherwise calls the library's."""
    state, normalize = rest.get("initial_state"), rest.get("use_qk_l2norm_in_kernel", False)
    if _trains(query, key, value, g, beta, state) or rest.get("cu_seqlens") is not None:
        return original(query, key, value, g=g, beta=beta, **rest)
    out, state = recurrent.gated_delta(query, key, value, g, beta, state, normalize)
    return out.to(query.dtype), state if rest.get("output_final_state") else None


def _convolution(
    original: Any, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None,
    **rest: Any,
) -> Any:  # fmt: skip
    """Runs the causal convolution as our op, for inference on a padded batch, and otherwise calls the library's."""
    is_plain = activation in (None, "silu", "swish") and rest.get("dilation", 1) == 1
    is_padded = rest.get("cu_seq_lens_q") is None and rest.get("seq_idx") is None
    if not (is_plain and is_padded) or _trains(hidden_states, weight, bias):
        return original(hidden_states, weight, bias, activation=activation, **rest)
    return recurrent.causal_conv(hidden_states, weight, bias, None, activation is not None)


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    _LOOP: _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "causal_conv1d_fn": _convolution,
}


def substitute_for(function: Any) -> Callable[..., Any] | None:
    """Returns our form of a function, if it is the library's own for a Gated DeltaNet model and not a user's patch."""
    ours = _SUBSTITUTES.get(getattr(function, "__name__", ""))
    if not (ours and inspect.isfunction(function) and _compat.is_from(function, "transformers")):
        return None
    is_unpatched = all(_compat.is_from(x, "transformers", "torch") for x in _compat.helpers_of(function).values())
    return ours if is_unpatched and _LOOP in inspect.unwrap(function).__globals__ else None
