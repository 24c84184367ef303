"""What the Python stack tells of the code that is calling a model."""

import inspect
import itertools
import traceback
import types
from collections.abc import Iterator

from torch import nn

from ragged_compile import _compat

_MASKING_PIPELINES = {
    f"transformers.pipelines.{task}" for task in ("document_question_answering", "fill_mask", "token_classification")
}
_FREEING_WEIGHTS = "accelerate.hooks", "deepspeed.", "diffusers.hooks.group_offloading", "torch.distributed.fsdp."
_FARTHEST_CALLER = 40  # frames


def callers(most: int | None = None) -> Iterator[tuple[str, types.FrameType]]:
    """Each running frame, the innermost first, with the name of its Python module."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), most):
        yield frame.f_globals.get("__name__", ""), frame


def caller_masks_outputs(is_known_backbone: bool) -> bool:
    """Whether the running call comes from a library that reads no padding position of its outputs."""
    return any(
        home in _MASKING_PIPELINES or (is_known_backbone and home.startswith("sentence_transformers."))
        for home, _ in callers(_FARTHEST_CALLER)
    )


def weights_may_be_freed() -> bool:
    """Whether the running call is under a library that gathers or loads each layer's weights, and then drops them."""
    return _compat.is_fully_sharding() or any(home.startswith(_FREEING_WEIGHTS) for home, _ in callers())


def is_generating() -> bool:
    return any(home.startswith("transformers.") and "generation" in home for home, _ in callers())


def method_around(backbone: nn.Module, whole: nn.Module) -> str | None:
    """Names the running method of `whole`, or of another model that shares its backbone. TRL's are known to mask."""
    for home, frame in callers(_FARTHEST_CALLER):
        if home.startswith("trl."):
            return None
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, nn.Module) and owner is not backbone:
            parts = set(owner.modules())
            if owner is whole or (backbone in parts and whole not in parts):
                return f"{type(owner).__name__}.{code.co_name}"
    return None
