"""A piece whose weights are prepared once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from ragged_compile import _compat
from ragged_compile.passes.graph.nodes import outputs
from ragged_compile.runtime.pieces import Piece

# By the weight that they were made from, so they go when it does, and all of a model's graphs share them.
_prepared: WeakIdKeyDictionary = WeakIdKeyDictionary()


class FrozenPiece:
    """Called as the piece that it was made from. A weight that is replaced or updated in place is prepared again."""

    def __init__(self, piece: Piece, prepare: fx.GraphModule, is_weight: Sequence[bool]) -> None:
        self._piece, self._prepare = piece, prepare
        self._weights = [at for at, flag in enumerate(is_weight) if flag]
        self._others = [at for at, flag in enumerate(is_weight) if not flag]
        graph = prepare.graph
        inputs, results = graph.find_nodes(op="placeholder"), outputs(graph)
        self._passed = {
            place: self._weights[inputs.index(node)] for place, node in enumerate(results) if node in inputs
        }
        self._owner = max(
            zip(inputs, self._weights, strict=True), key=lambda pair: torch.Size(pair[0].meta["spec"].shape).numel()
        )[1]

    def __call__(self, size: int, *tensors: Tensor) -> Any:
        weights = [tensors[at] for at in self._weights]
        stamp = [(WeakIdRef(weight), weight.data_ptr(), _compat.version_of(weight)) for weight in weights]
        known = _prepared.get(tensors[self._owner]) or _prepared.setdefault(tensors[self._owner], {})
        stamped, prepared = known.get(key := (self._prepare.code, id(weights[0])), (None, []))
        if stamped != stamp:
            with torch.inference_mode(False), torch.no_grad():
                # A weight that is passed on as it is isn't kept, or its own entry would keep it alive.
                prepared = [None if at in self._passed else x.clone() for at, x in enumerate(self._prepare(*weights))]
            known[key] = stamp, prepared
        given = (tensors[self._passed[at]] if x is None else x for at, x in enumerate(prepared))
        return self._piece(size, *(tensors[at] for at in self._others), *given)
