"""Keeps the inputs of waiting work as they were when it should have run."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat


class Held(NamedTuple):
    given: Any
    alias: Any = None  # keeps its memory, were `data` to be replaced, and is where its gradient is taken
    version: int = 0
    is_learned: bool = False
    copy: Tensor | None = None  # NumPy's writes go unseen

    @staticmethod
    def of(given: Any, is_state: bool) -> "Held":
        if not isinstance(given, Tensor):
            return Held(given)
        with torch.inference_mode(given.is_inference()):  # leaving it also turns gradients on
            alias = given.view_as(given) if given.requires_grad else given.detach()
            copy = alias.clone() if given.is_cpu and not (is_state or given.requires_grad) else None
        return Held(given, alias, _compat.version_of(given), given.requires_grad, copy)

    @property
    def has_moved(self) -> bool:
        return self.alias is not None and self.given.data_ptr() != self.alias.data_ptr()

    def value(self, trains: bool) -> Any:
        if self.alias is None:
            return self.given
        if _compat.version_of(self.given) != self.version:
            raise RuntimeError("a tensor was changed in place before ragged_compile had run the layers that read it")
        is_shared_with_numpy = not self.alias.untyped_storage().resizable()
        if self.copy is not None and is_shared_with_numpy and not torch.equal(self.copy, self.alias):
            return self.copy
        is_as_given = not self.has_moved and self.given.requires_grad == self.is_learned
        return self.given if is_as_given and not (trains and self.is_learned) else self.alias
