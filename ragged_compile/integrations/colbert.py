"""ColBERT fills a query with [MASK] tokens that no token sees, and scores with them. They look just like padding."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ragged_compile.integrations.targets import Target, is_a


def is_model(module: nn.Module) -> bool:
    return any("colbert" in kind.__name__.lower() for kind in type(module).__mro__)


def always(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return True


def _token_ids(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    ids = kwargs.get("input_ids", args[0] if args else None)
    return ids if isinstance(ids, Tensor) and ids.ndim == 2 else None


def may_be_queries(query_width: int | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Queries are filled to a fixed width, so a wider batch holds documents."""
    ids = _token_ids(args, kwargs)
    return query_width is None or ids is None or ids.shape[1] <= query_width


def _masks_more_than_padding(encoder: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    ids, mask, pad_id = _token_ids(args, kwargs), kwargs.get("attention_mask"), encoder.config.pad_token_id
    if ids is None or mask is None or pad_id is None or mask.shape != ids.shape:
        return True
    return bool(((mask == 0) & (ids != pad_id)).any())


def targets(model: nn.Module) -> list[Target]:
    """Its `query` and `doc` methods call the encoder directly."""
    held = [part for part in model.modules() if is_a(part, "transformers", "PreTrainedModel") and not is_model(part)]
    encoders = [part for part in held if not any(other is not part and part in other.modules() for other in held)]
    if not type(model).__module__.startswith("colbert."):  # we can't tell its queries from its documents
        return [Target(encoder, always) for encoder in encoders or [model]]
    return [Target(encoder, functools.partial(_masks_more_than_padding, encoder)) for encoder in encoders]
