"""transformers. Nothing here imports it."""

import types

from ragged_compile.passes import experts

experts.GROUPED_MATMULS.add("transformers::grouped_mm_fallback")

# They put a forward's results into containers, and read no tensor's values.
_FORWARD_DECORATORS = {"can_return_tuple", "capture_outputs", "deprecate_kwarg", "merge_with_config_defaults"}


def passes_result_through(frame: types.FrameType) -> bool:
    """Any graph break leaves these decorators' frames waiting: `output_hidden_states` always makes one."""
    in_library = frame.f_globals.get("__name__", "").startswith("transformers.utils.")
    return in_library and frame.f_code.co_qualname.partition(".")[0] in _FORWARD_DECORATORS
