"""Reads the Python stack to learn which library is calling a model."""

import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Iterator

from ragged_compile import _compat

_MASKING_PIPELINES = {
    f"transformers.pipelines.{task}" for task in ("document_question_answering", "fill_mask", "token_classification")
}
_FREEING_WEIGHTS = "accelerate.hooks", "deepspeed.", "diffusers.hooks.group_offloading", "torch.distributed.fsdp."
_PASSING_ON = "ragged_compile.", "torch.", "peft.", "accelerate.hooks"


def callers(most: int | None = None) -> Iterator[tuple[str, types.FrameType]]:
    """Yields the module name and the frame of each running function, innermost first, up to `most` of them."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), most):
        yield frame.f_globals.get("__name__", ""), frame


def caller_masks_in_numpy() -> bool:
    """Returns whether the caller is a pipeline that copies all the output to NumPy, and then drops the padding."""
    if "transformers.pipelines" not in sys.modules:
        return False
    return next((home for home, _ in callers() if not home.startswith(_PASSING_ON)), "") in _MASKING_PIPELINES


def weights_may_be_freed() -> bool:
    """Returns whether the call is under a library that gathers or loads each layer's weights, and then frees them."""
    return _compat.is_fully_sharding() or any(home.startswith(_FREEING_WEIGHTS) for home, _ in callers())


def is_generating() -> bool:
    """Returns whether the call is under transformers' `generate`."""
    return any(home.startswith("transformers.") and "generation" in home for home, _ in callers())
