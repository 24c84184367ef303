"""Support for sentence-transformers, whose models are lists of modules, of which the first holds the backbone.

Only that transformers backbone is compiled, so that the later modules' Python can't break its graph. They get its
outputs as partial tensors.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ragged_compile.integrations.targets import is_a


def is_model(item: Any) -> bool:
    names = "BaseModel", "SentenceTransformer", "CrossEncoder"
    return isinstance(item, nn.Module) and is_a(item, "sentence_transformers", *names)


def _steps(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the model's modules in order, looking inside routers and containers."""
    for step in module.children():
        routes = is_a(step, "sentence_transformers", "Router") or type(step) in (nn.ModuleDict, nn.Sequential)
        yield from _steps(step) if routes else [step]


def _backbone(step: Any) -> Any:
    """Returns the transformers model that a step is or holds, or None."""
    if is_a(step, "transformers", "PreTrainedModel"):  # Before version 6, a CrossEncoder holds it directly.
        return step
    if not is_a(step, "sentence_transformers", "Transformer", "MLMTransformer"):
        return None
    return step.model if hasattr(step, "model") else step.auto_model


def _calls_forward(step: nn.Module) -> bool:
    """Returns whether the step always calls its backbone's `forward`. A step for images may call another method."""
    return all(settings["method"] == "forward" for settings in getattr(step, "modality_config", {}).values())


def targets(model: nn.Module) -> list[nn.Module]:
    """Returns the backbones to compile, or the whole model if it has none or calls another method of one."""
    backbones = {backbone: step for step in _steps(model) if (backbone := _backbone(step)) is not None}
    if foreign := [backbone for backbone in backbones if not isinstance(backbone, nn.Module)]:
        raise TypeError(f"this model runs a {type(foreign[0]).__name__}; load it with backend='torch'")
    return list(backbones) if backbones and all(map(_calls_forward, backbones.values())) else [model]
