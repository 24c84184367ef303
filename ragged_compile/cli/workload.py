"""A model together with its input batches, and a check that the uncompiled model runs on them."""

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
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Loading:
    """The flags that say how to load a model and cut its texts."""

    device: torch.device
    dtype: torch.dtype
    max_length: int
    trust_remote_code: bool


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, and either a way to tokenise texts for it or ready-made batches."""

    model: Any
    loading: Loading
    tokenize: Callable[[list[str]], Batch] | None = None
    given: Sequence[Batch] = ()  # The batches that a factory returned, which are used in place of texts.
    # Turns texts into the argument of a library's own method, such as `encode` or `predict`.
    takes_texts: Callable[[list[str]], Any] | None = None

    def batches(self, texts: list[str], size: int) -> list[Batch]:
        tokenize = self.tokenize
        made = [tokenize(texts[at : at + size]) for at in range(0, len(texts), size)] if tokenize else self.given
        return [_compat.tree_map_only(Tensor, lambda x: x.to(self.loading.device), batch) for batch in made]

    def by_length(self, texts: list[str]) -> list[str]:
        """Returns the texts sorted by their length in tokens."""
        tokenize = self.tokenize
        assert tokenize

        def length(text: str) -> int:
            return sum(x.numel() for x in _compat.tree_leaves(tokenize([text])) if isinstance(x, Tensor))

        return sorted(texts, key=length)


def working_batches(workload: Workload, texts: list[str], size: int) -> list[Batch]:
    """Returns the workload's batches, after checking that the uncompiled model runs on them.

    A model that fails on its own inputs is the user's to mend, so that is a `UsageError`. Of batches that were made
    from texts, only the widest is tried.
    """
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
    """Returns an uncompiled copy of the model that shares its weights. A factory's model may be compiled already."""
    model = _compat.original_module(model)
    if not isinstance(model, nn.Module):
        return uncompiled(model)
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    try:
        return ragged_compile.restore(copy.deepcopy(model, shared))
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UsageError(f"the model can't be copied for an uncompiled run ({first_line(error)})") from error
