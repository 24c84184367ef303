"""Finds the modules that a library's `encode`, `predict` or `generate` really calls."""

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.integrations import colbert, sentence_transformers
from ragged_compile.integrations.targets import Target, is_a

_MASKING_PIPELINES = {
    f"transformers.pipelines.{task}" for task in ("document_question_answering", "fill_mask", "token_classification")
}
_FREEING_WEIGHTS = "accelerate.hooks", "deepspeed.", "diffusers.hooks.group_offloading", "torch.distributed.fsdp."
_FARTHEST_CALLER = 40  # frames


def _unwrapped(model: Any) -> Any:
    """A pipeline only holds its model, and a PEFT model's `generate` passes its own `forward` by."""
    if is_a(model, "transformers", "Pipeline"):
        if not isinstance(model.model, nn.Module):
            raise TypeError(f"this pipeline runs a {type(model.model).__name__}; load it with a PyTorch model")
        return _unwrapped(model.model)
    if is_a(model, "peft", "PeftModel"):
        return _unwrapped(model.get_base_model())
    if is_a(model, "peft", "PeftMixedModel", "BaseTuner"):
        return _unwrapped(model.model if is_a(model, "peft", "BaseTuner") else model.base_model)
    return model


def targets_of(model: Any) -> list[Target]:
    """Empty for a function, and for an object that we don't know."""
    model = _unwrapped(model)
    if not isinstance(model, nn.Module):
        return []
    if sentence_transformers.is_model(model):
        targets = sentence_transformers.targets(model)
    else:
        targets = colbert.targets(model) if colbert.is_model(model) else [Target(model)]
    return [target._replace(module=_unwrapped(target.module)) for target in targets]


def candidates_in(model: Any) -> list[nn.Module]:
    """Every module that is, or once was, a target."""
    inner = _unwrapped(model)
    if not isinstance(inner, nn.Module):
        return []
    return list(inner.modules()) if sentence_transformers.is_model(inner) or colbert.is_model(inner) else [inner]


def usual_call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """What people call with these arguments: `encode` or `predict` for texts, else the model itself."""
    given = args[0] if args else kwargs.get("input")
    if sentence_transformers.is_model(model) and not isinstance(given, Mapping | Tensor):
        method = model.predict if hasattr(model, "predict") else model.encode
        return functools.partial(method, show_progress_bar=False)
    return model


def caller_masks_outputs(is_known_backbone: bool) -> bool:
    """Whether the running call comes from a library that reads no padding position of its outputs."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), _FARTHEST_CALLER):
        home = frame.f_globals.get("__name__", "")
        if home in _MASKING_PIPELINES or (is_known_backbone and home.startswith("sentence_transformers.")):
            return True
    return False


def weights_may_be_freed() -> bool:
    """Whether the running call is under a library that gathers or loads each layer's weights, and then drops them."""
    homes = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return _compat.is_fully_sharding() or any(home.startswith(_FREEING_WEIGHTS) for home in homes)


def is_generating() -> bool:
    homes = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(home.startswith("transformers.") and "generation" in home for home in homes)


def calls_the_backbone_itself(module: nn.Module) -> bool:
    """TRL's `forward` then gives every row to a custom backward, so only the backbone alone can pack."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")
