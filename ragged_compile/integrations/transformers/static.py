"""Leaves the padding out of a static cache inside `generate`.

A static cache is written in place, so that is safe only when `generate` vouches for who reads it. If `generate` then
hands the cache to the user, its layers become partial tensors, which compute their padding by running the prefill
again.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.core.autocast import ambient_state
from ragged_compile.core.rounding import tolerance_for
from ragged_compile.core.stand_in import Attachment, StandIn
from ragged_compile.core.stats import Ledger
from ragged_compile.integrations.targets import is_a
from ragged_compile.partial.granules import Geometry, Table
from ragged_compile.partial.habit import Habit, Label, Origin, PartialRun
from ragged_compile.partial.memory import Memory
from ragged_compile.partial.recipe import RecipeResult, copy_of
from ragged_compile.partial.source import Rerun, source_of
from ragged_compile.partial.tensor import Partial, wrap


def _parts(cache: Any) -> Iterator[tuple[Any, str]]:
    """Yields (layer, attribute name) for the keys and the values of each static layer of the cache."""
    for part in getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None):
        for layer in getattr(part, "layers", ()):
            yield from [(layer, "keys"), (layer, "values")] if is_a(layer, "transformers", "StaticLayer") else []


def take_static_drafts(cache: Any) -> None:
    """Replaces each partial tensor in a static cache with its draft, which holds only the real tokens.

    The layers are partial if the prefill itself created them. Afterwards, only calls under the prompt's mask may read
    them.
    """
    for layer, name in _parts(cache):
        if type(x := getattr(layer, name)) is Partial:
            setattr(layer, name, x.unchecked)


def can_prefill_again(model: nn.Module, cache: Any) -> bool:
    """Returns whether running the prefill again would give the same cache.

    It wouldn't with a sliding window, which moves its columns, or in training, where dropout would draw other masks.
    """
    layers = getattr(cache, "layers", None)
    return bool(layers) and not model.training and all(type(layer).__name__ == "StaticLayer" for layer in layers or ())


def _snapshot(module: nn.Module) -> nn.Module:
    """Returns an uncompiled copy of the module, on the same weights, which later hooks and `train()` don't reach."""
    own = {name: x for name, x in vars(module).items() if not isinstance(x, StandIn | Attachment)}
    twin = object.__new__(type(module))
    vars(twin).update({name: x.copy() if isinstance(x, dict) else x for name, x in own.items()})
    for name, child in _compat.children_of(twin).items():
        _compat.children_of(twin)[name] = None if child is None else _snapshot(child)
    return twin


class _Prefill(nn.Module):
    """A repeat of the prefill calls on the uncompiled model, into an empty cache.

    It is a module so that `functional_call` can give it the weights from before an optimiser's step.
    """

    def __init__(self, model: nn.Module, cache: Any, calls: Sequence[Mapping[str, Any]], cache_name: str) -> None:
        super().__init__()
        self.model, self._calls, self._cache_name = _snapshot(model), calls, cache_name
        self._empty = copy.copy(cache)
        self._empty.layers = [type(layer)(max_cache_len=layer.max_cache_len) for layer in cache.layers]

    def forward(self) -> list[Tensor]:
        cache = copy.deepcopy(self._empty)
        for call in self._calls:
            self.model.forward(**call, **{self._cache_name: cache})
        return [getattr(layer, name)[:, :, : int(layer.get_seq_length())] for layer, name in _parts(cache)]

    def weights(self) -> dict[str, Tensor]:
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def with_weights(self, names: Sequence[str], *weights: Tensor) -> list[Tensor]:
        own = self.weights()
        changed = {name: x for name, x in zip(names, weights, strict=True) if own.get(name) is not x}
        return torch.func.functional_call(self, changed)


@dataclasses.dataclass
class PrefillRecord:
    """The calls that filled a cache which `generate` will hand out."""

    model: nn.Module
    cache: Any
    cache_name: str
    ledger: Ledger
    calls: list[Mapping[str, Any]] = dataclasses.field(default_factory=list)
    width: int = 0  # The number of columns that the calls have filled.

    def add(self, kwargs: Mapping[str, Any]) -> None:
        given = {name: x for name, x in kwargs.items() if name != self.cache_name}
        self.calls.append(_compat.tree_map_only(Tensor, copy_of, given))
        self.width += next(x for name in ("inputs_embeds", "input_ids") if (x := kwargs.get(name)) is not None).shape[1]

    def hand_out(self) -> None:
        """Makes the cache's layers partial tensors, whose missing columns are computed if the user reads them.

        A column is taken to be missing if it is one of the prompt's and holds only zeros.
        """
        take_static_drafts(self.cache)
        parts, prefill = list(_parts(self.cache)), _Prefill(self.model, self.cache, self.calls, self.cache_name)
        if any(getattr(layer, name) is None for layer, name in parts):
            return
        weights = prefill.weights()
        rerun = Rerun(functools.partial(prefill.with_weights, list(weights)), ambient_state(), None)
        tolerance = tolerance_for({x.dtype for x in weights.values()} | {*ambient_state().values()})
        recipe = source_of(rerun, list(weights.values()), frozenset(range(len(weights))), 0, tolerance)
        origins = (Origin(PartialRun(Habit(), self.ledger, warns=False), Label("the static cache")),)
        for at, (layer, name) in enumerate(parts):
            prompt, rest = getattr(layer, name)[:, :, : self.width], getattr(layer, name)[:, :, self.width :]
            if (missing := prompt.eq(0).all((1, 3), keepdim=True).cpu()).any():
                draft = prompt.clone(memory_format=torch.contiguous_format)
                table, value = functools.partial(Table.of, draft, missing), RecipeResult(recipe, at, Geometry.of(draft))
                setattr(layer, name, torch.cat([wrap(draft, Memory(draft, table, value, origins, True)), rest], 2))
