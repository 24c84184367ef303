"""sentence-transformers: a list of modules, of which the first holds a transformers model.

Where the later modules are known to mask what they read, only that backbone is compiled, so their Python can't
break its graph. Any other list is compiled whole, and the passes find out which rows it reads.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from ragged_compile.integrations import colbert
from ragged_compile.integrations.targets import Target, is_a

# Each works token by token, or reads only the rows that the mask shows.
_KEEP_TO_REAL_ROWS = {
    *("Pooling", "SpladePooling", "WeightedLayerPooling", "MultiVectorMask", "SparseAutoEncoder"),
    *("Dense", "Normalize", "LayerNorm", "Dropout", "StaticEmbedding", "SparseStaticEmbedding"),
}


def is_model(item: Any) -> bool:
    names = "BaseModel", "SentenceTransformer", "CrossEncoder"
    return isinstance(item, nn.Module) and is_a(item, "sentence_transformers", *names)


def _steps(module: nn.Module) -> Iterator[nn.Module]:
    for step in module.children():
        routes = is_a(step, "sentence_transformers", "Router") or type(step) in (nn.ModuleDict, nn.Sequential)
        yield from _steps(step) if routes else [step]


def _backbone(step: Any) -> Any:
    if is_a(step, "transformers", "PreTrainedModel"):  # a CrossEncoder before version 6 holds it directly
        return step
    if not is_a(step, "sentence_transformers", "Transformer", "MLMTransformer"):
        return None
    return step.model if hasattr(step, "model") else step.auto_model


def _is_known(step: nn.Module) -> bool:
    kind, backbone = type(step), _backbone(step)
    if backbone is step or kind.__module__.startswith("torch.nn.modules.activation") or kind is nn.Identity:
        return True
    if not kind.__module__.startswith(("sentence_transformers.", "pylate.")):
        return False
    if backbone is None:
        return kind.__name__ in _KEEP_TO_REAL_ROWS
    # Prompt tuning adds columns, and pooling then ignores the mask.
    adds_columns = getattr(getattr(backbone, "active_peft_config", None), "is_prompt_learning", False)
    methods = {settings["method"] for settings in getattr(step, "modality_config", {}).values()}
    return methods <= {"forward"} and not adds_columns


def _reads_pad_rows(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Asked on each call, as modules can be appended and query expansion switched on."""
    steps = list(_steps(model))
    if not all(map(_is_known, steps)):
        return True
    if colbert.is_model(model):
        return colbert.may_be_queries(getattr(model, "query_length", None), args, kwargs)
    expansions = filter(None, (getattr(step, "query_expansion", None) for step in steps))
    return any(colbert.may_be_queries(_widest_query(expansion), args, kwargs) for expansion in expansions)


def _widest_query(expansion: Mapping[str, Any]) -> int | None:
    return expansion["length"] if expansion["strategy"] == "fixed" else None


def targets(model: nn.Module) -> list[Target]:
    steps = list(_steps(model))
    backbones = [backbone for step in steps if (backbone := _backbone(step)) is not None]
    if foreign := [backbone for backbone in backbones if not isinstance(backbone, nn.Module)]:
        raise TypeError(f"this model runs a {type(foreign[0]).__name__}; load it with backend='torch'")
    expands = colbert.is_model(model) or is_a(model, "sentence_transformers", "MultiVectorEncoder")
    if backbones and (expands or all(map(_is_known, steps))):
        return [Target(backbone, functools.partial(_reads_pad_rows, model)) for backbone in dict.fromkeys(backbones)]
    return [Target(model, colbert.always if expands else None)]
