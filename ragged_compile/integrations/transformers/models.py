"""transformers. Nothing here imports it."""

import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.core.stand_in import StandIn
from ragged_compile.integrations.targets import is_a
from ragged_compile.integrations.transformers import gated_delta
from ragged_compile.integrations.transformers.generate import watch_generate
from ragged_compile.passes.lower import experts

experts.GROUPED_MATMULS.add("transformers::grouped_mm_fallback")

# They put a forward's results into containers, and read no tensor's values.
_FORWARD_DECORATORS = {"can_return_tuple", "capture_outputs", "deprecate_kwarg", "merge_with_config_defaults"}
_TOKEN_INPUTS = "decoder_input_ids", "input_ids", "inputs_embeds"


def passes_result_through(frame: types.FrameType) -> bool:
    """Any graph break leaves these decorators' frames waiting: `output_hidden_states` always makes one."""
    in_library = frame.f_globals.get("__name__", "").startswith("transformers.utils.")
    return in_library and frame.f_code.co_qualname.partition(".")[0] in _FORWARD_DECORATORS


def is_handed_to_caller(store: _compat.StoredValues) -> bool:
    """Its caches and its collected hidden states are outputs, though they leave the graph by a write to an object."""
    is_cache = store.holder.__module__.startswith("transformers.") and not issubclass(store.holder, nn.Module)
    return is_cache or "output_capturing" in store.source


def _compiled_call(model: Any, config: Any) -> Callable[..., Any]:
    """For a static cache, `generate` compiles the model itself. Decode steps stay with that; prefill comes to us."""
    theirs = type(model).get_compiled_call(model, config)

    def call(*args: Any, **kwargs: Any) -> Any:
        tokens = next((kwargs[name] for name in _TOKEN_INPUTS if kwargs.get(name) is not None), None)
        if tokens is not None and tokens.shape[1] > 1:
            return model(*args, **kwargs)
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
            for state in vars(layer).values():  # it marks these itself only when an uncompiled call makes them
                if isinstance(state, Tensor):
                    _compat.keep_address(state)
        return theirs(*args, **kwargs)

    return call


def add_overrides(model: nn.Module) -> list[StandIn]:
    added = (
        StandIn.override(model, "get_compiled_call", _compiled_call) + watch_generate(model)
        if is_a(model, "transformers", "PreTrainedModel")
        else []
    )
    for module in model.modules():
        added += [] if module is model else gated_delta.override_forward(module)
    return added
