"""Calls an `autograd.Function` or a tensor hook of the model's, as Dynamo traced it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile.core.autocast import State, autocast_state


@dataclasses.dataclass(frozen=True, eq=False)
class OpaqueCall:
    __name__ = "opaque"

    op: str  # one of torch's higher-order ops
    slots: tuple[Any, ...]  # its arguments: Dynamo's subgraphs, constants, and the types of those given on each call
    kwargs: Mapping[str, Any]
    autocast: State

    def __call__(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        given, op = {Tensor: iter(tensors), torch.SymInt: iter(sizes)}, getattr(torch.ops.higher_order, self.op)
        with autocast_state(self.autocast):
            results = op(*(next(given[slot]) if isinstance(slot, type) else slot for slot in self.slots), **self.kwargs)
        return [result for result in _compat.tree_leaves(results) if isinstance(result, Tensor)]
