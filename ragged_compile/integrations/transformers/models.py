"""The methods that we override on a transformers model, and what we know of how its `forward` returns results."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.core.stand_in import StandIn
from ragged_compile.integrations.targets import is_a
from ragged_compile.integrations.transformers.generate import cache_in, watch_generate
from ragged_compile.passes.lower import experts

experts.GROUPED_MATMULS.add("transformers::grouped_mm_fallback")

# These decorators put a `forward`'s results into containers, and read no tensor's values.
_FORWARD_DECORATORS = {"can_return_tuple", "capture_outputs", "deprecate_kwarg", "merge_with_config_defaults"}
_TOKEN_INPUTS = "decoder_input_ids", "input_ids", "inputs_embeds"


def passes_result_through(frame: types.FrameType) -> bool:
    """Returns whether the frame is one of the library's decorators that only pass on a `forward`'s result.

    Any graph break leaves their frames waiting for that result, and `output_hidden_states` always makes a break.
    """
    in_library = frame.f_globals.get("__name__", "").startswith("transformers.utils.")
    return in_library and frame.f_code.co_qualname.partition(".")[0] in _FORWARD_DECORATORS


def is_handed_to_caller(store: _compat.StoredValues) -> bool:
    """Returns whether a graph's write to an object is really an output: a cache, or collected hidden states."""
    is_cache = store.holder.__module__.startswith("transformers.") and not issubclass(store.holder, nn.Module)
    return is_cache or "output_capturing" in store.source


def _compiled_call(model: Any, config: Any) -> Callable[..., Any]:
    """Replaces `get_compiled_call`, by which `generate` compiles the model itself for a static cache.

    Decode steps stay with that compile. Calls with several tokens a sequence are prefills, and come to ours.
    """
    theirs = type(model).get_compiled_call(model, config)

    def call(*args: Any, **kwargs: Any) -> Any:
        tokens = next((kwargs[name] for name in _TOKEN_INPUTS if kwargs.get(name) is not None), None)
        if tokens is not None and tokens.shape[1] > 1:
            return model(*args, **kwargs)
        cache = cache_in(kwargs)
        for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
            # transformers marks these addresses as static only when an uncompiled call creates the tensors.
            for state in vars(layer).values():
                if isinstance(state, Tensor):
                    _compat.keep_address(state)
        return theirs(*args, **kwargs)

    return call


def _grouped_experts(*unused: Any) -> str:
    return "grouped_mm"


@functools.cache
def _trace_experts_as_grouped(chooser: Callable[..., str]) -> None:
    """Keeps transformers from choosing a form of its experts by the batch's size, which would cost a second compile."""
    _compat.substitute_method(chooser, _grouped_experts)


def add_overrides(model: nn.Module) -> list[StandIn]:
    """Overrides the methods that a compiled model needs besides its `forward`, and returns their stand-ins."""
    added: list[StandIn] = []
    if is_a(model, "transformers", "PreTrainedModel"):
        added += StandIn.override(model, "get_compiled_call", _compiled_call) + watch_generate(model)
    if chooser := getattr(sys.modules.get("transformers.integrations.moe"), "get_best_experts_implementation", None):
        _trace_experts_as_grouped(chooser)
    return added
