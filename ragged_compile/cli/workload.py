"""A model with its batches, and their trial run."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ragged_compile
from ragged_compile import _compat
from ragged_compile.cli import UsageError
from ragged_compile.core.remarks import first_line
from ragged_compile.frontend.entry import uncompiled


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Loading:
    device: torch.device
    dtype: torch.dtype
    max_length: int
    trust_remote_code: bool


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Any
    loading: Loading
    tokenize: Callable[[list[str]], Batch] | None = None
    given: Sequence[Batch] = ()  # by a factory, in place of texts
    takes_texts: Callable[[list[str]], Any] | None = None  # makes the argument of a library's own way to call it

    def batches(self, texts: list[str], size: int) -> list[Batch]:
        tokenize = self.tokenize
        made = [tokenize(texts[at : at + size]) for at in range(0, len(texts), size)] if tokenize else self.given
        return [_compat.tree_map_only(Tensor, lambda x: x.to(self.loading.device), batch) for batch in made]

    def by_length(self, texts: list[str]) -> list[str]:
        tokenize = self.tokenize
        assert tokenize
        return sorted(
            texts, key=lambda x: sum(t.numel() for t in _compat.tree_leaves(tokenize([x])) if isinstance(t, Tensor))
        )


def working_batches(workload: Workload, texts: list[str], size: int) -> list[Batch]:
    """A model that fails on its own inputs is the user's to mend. Of texts, the widest batch tells."""
    try:
        batches = workload.batches(texts, size)
    except Exception as error:
        raise UsageError(f"the texts can't be tokenised into a padded batch ({first_line(error)})") from error
    model = uncompiled_twin(workload.model)
    for batch in [max(batches, key=_width)] if workload.tokenize else batches:
        try:
            args, kwargs = _compat.tree_map_only(Tensor, Tensor.clone, tuple(batch))
            model(*args, **kwargs)
        except Exception as error:
            raise UsageError(f"the model fails on these inputs even uncompiled ({first_line(error)})") from error
    return batches


def _width(batch: Batch) -> int:
    return max((x.shape[-1] for x in _compat.tree_leaves(batch) if isinstance(x, Tensor) and x.ndim > 1), default=0)


def uncompiled_twin(model: Any) -> Any:
    """An uncompiled copy that shares the weights. A factory's model may be compiled already."""
    model = _compat.original_module(model)
    if not isinstance(model, nn.Module):
        return uncompiled(model)
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    try:
        return ragged_compile.restore(copy.deepcopy(model, shared))
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UsageError(f"the model can't be copied for an uncompiled run ({first_line(error)})") from error
